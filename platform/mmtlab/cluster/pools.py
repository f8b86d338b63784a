"""Ray Data's pools of actors, each of which loads a model once and then works on shards."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import ray.data

from mmtlab.cluster.worker import initialise_worker
from mmtlab.models.plugins import Plugin, get_loaded_plugins
from mmtlab.utils.errors import InputError, StorageError
from mmtlab.utils.hardware import configure_memory_management

_Batch = dict[str, Any]  # by column; its one row is a pickled index and value
_MAX_DRIVER_READERS = 2


class _ShardActor:
    def __init__(
        self, plugins: Sequence[Plugin], create_processor: Callable[[], Callable[[Any], Any]]
    ) -> None:
        configure_memory_management()
        self._plugins, self._create_processor = plugins, create_processor
        self._process_shard: Callable[[Any], Any] | None = None

    def __call__(self, batch: _Batch) -> _Batch:
        return _apply_to_row(self._initialise_and_process, batch)

    def _initialise_and_process(self, shard: object) -> object:
        if self._process_shard is None:
            initialise_worker(self._plugins)
            self._process_shard = self._create_processor()
        return self._process_shard(shard)


def map_shards[T, R](
    shards: Sequence[T],
    create_processor: Callable[[], Callable[[T], R]],
    actor_count: int,
    gpu: bool,
    read_on_driver: Callable[[T], T] | None = None,
) -> Iterator[tuple[int, R]]:
    """Yield each result with the index of its shard, in no fixed order.

    `read_on_driver` is applied to a shard on this host, shortly before an actor needs it.
    """
    # The rows are made in the driver, so no reading task has to compete with the actors.
    rows = [{"pickled": pickle.dumps(indexed)} for indexed in enumerate(shards)]
    dataset: ray.data.Dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
    if read_on_driver:
        dataset = dataset.map_batches(
            partial(_apply_to_row, read_on_driver),
            batch_size=1,
            compute=ray.data.TaskPoolStrategy(size=_MAX_DRIVER_READERS),
            num_cpus=0,
            label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
        )
    actor_count = min(actor_count, len(rows))
    dataset = dataset.map_batches(
        _ShardActor,
        fn_constructor_args=(get_loaded_plugins(), create_processor),
        batch_size=1,  # Ray Data refuses None with a GPU, and a larger size would merge shards
        compute=ray.data.ActorPoolStrategy(
            min_size=1,
            initial_size=actor_count,
            max_size=actor_count,
            max_tasks_in_flight_per_actor=2,
        ),
        num_cpus=1,
        num_gpus=int(gpu),
    )
    for row in dataset.iter_rows():
        index, result = pickle.loads(row["pickled"])
        if isinstance(result, Exception):
            raise result
        yield index, result


def _apply_to_row(function: Callable[[Any], object], batch: _Batch) -> _Batch:
    [(index, value)] = map(pickle.loads, batch["pickled"])
    try:
        result = value if isinstance(value, Exception) else function(value)
    except (InputError, StorageError) as error:  # as data: Ray would bury it in a traceback
        result = error
    return {"pickled": np.array([pickle.dumps((index, result))], dtype=object)}
