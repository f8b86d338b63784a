"""Times near-empty trials, beside Ray Tune around Ray Train as Ray documents it.

The timer starts once Ray runs, and covers starting the workers. A trial's cost is the time for
which it holds one of the cores. mmtlab's trials are real runs of one step, with their validation,
checkpoint and weights. The peer's only report a number.
"""

import sys
import time
from argparse import Namespace
from pathlib import Path

from harness import Rows, main, measure_command

from mmtlab.cluster.capacity import ClusterSettings
from mmtlab.cluster.executor import Executor, Workload
from mmtlab.cluster.ray_executor import RayExecutor
from mmtlab.corpus.parallel import Sentence, Split
from mmtlab.models.spec import ModelSettings, ModelSpec
from mmtlab.text.subwords import SubwordSettings
from mmtlab.training.data import PreparedData, SplitFiles
from mmtlab.training.progress import RunState
from mmtlab.training.run import Run, RunSpec
from mmtlab.training.settings import TrainingSettings
from mmtlab.utils.hardware import count_usable_cores

TRIALS_PER_CORE = 4


def run_benchmark(_: Namespace, scratch_directory: Path) -> Rows:
    costs = []
    for system in SYSTEMS:
        peak = measure_command([sys.executable, __file__, "--run", system, scratch_directory])[
            "peak MB"
        ]
        costs.append(float((scratch_directory / "seconds").read_text()) / TRIALS_PER_CORE)
        yield system, {"seconds a trial": costs[-1], "peak MB": peak, "ratio": costs[0] / costs[-1]}


def run_tune_around_train(_: Executor, directory: Path, trial_count: int) -> None:
    import ray.train
    from ray import tune
    from ray.train.torch import TorchTrainer
    from ray.tune.integration.ray_train import TuneReportCallback

    def run_trial(_: dict) -> None:
        name = f"train-{tune.get_context().get_trial_id()}"
        TorchTrainer(
            lambda: ray.train.report({"score": 0}),
            scaling_config=ray.train.ScalingConfig(num_workers=1),
            run_config=ray.train.RunConfig(name, str(directory), callbacks=[TuneReportCallback()]),
        ).fit()

    results = tune.Tuner(
        tune.with_resources(run_trial, {"cpu": 0, "memory": 1}),  # a core would starve its worker
        tune_config=tune.TuneConfig(
            num_samples=trial_count, max_concurrent_trials=count_usable_cores()
        ),
        run_config=tune.RunConfig(storage_path=str(directory)),
    ).fit()
    if results.errors:
        raise results.errors[0]


class StaticSchedule:
    """A schedule with a fixed list of runs."""

    def __init__(self, runs: list[Run]) -> None:
        self._pending_runs, self._unfinished_count = iter(runs), len(runs)

    def get_next_run(self, max_concurrent_runs: int) -> Run | None:
        if run := next(self._pending_runs, None):
            run.enqueue()
        return run

    def get_hyperparameters(self, run: Run) -> dict[str, int]:
        return {"seed": run.spec.seed}

    def on_run_ended(self, run: Run) -> None:
        if run.read_progress().state is not RunState.FINISHED:
            sys.exit(run.read_progress().cause)
        self._unfinished_count -= 1

    @property
    def is_done(self) -> bool:
        return not self._unfinished_count


def run_mmtlab_trials(executor: Executor, directory: Path, trial_count: int) -> None:
    data, split = (
        PreparedData(directory / "data"),
        Split([Sentence("a dog", "ein hund", "dog.jpg", 0)], 1),
    )
    subwords_key, text = data.add_subwords(split, SubwordSettings(20)), data.add_text(split)
    model_spec, files = ModelSpec("text", ModelSettings(4, 4), 20, 20), SplitFiles(text, None)
    spec_arguments = (
        model_spec,
        TrainingSettings(epochs=1),
        subwords_key,
        files,
        files,
        "float32",
        1,
        "",
    )
    executor.run_schedule(
        StaticSchedule(
            [
                Run(directory / "runs", data.directory, RunSpec(*spec_arguments, seed))
                for seed in range(trial_count)
            ]
        )
    )


SYSTEMS = {"Tune around Train": run_tune_around_train, "mmtlab": run_mmtlab_trials}

if __name__ == "__main__" and sys.argv[1:2] == ["--run"]:
    directory = Path(sys.argv[3])
    with RayExecutor(ClusterSettings(), Workload(), directory / "ray.log") as executor:
        list(executor.map_jobs(lambda _: None, [0]))  # starts Ray
        start_time = time.perf_counter()
        SYSTEMS[sys.argv[2]](executor, directory, TRIALS_PER_CORE * count_usable_cores())
        (directory / "seconds").write_text(str(time.perf_counter() - start_time))
elif __name__ == "__main__":
    main(__doc__, trials=run_benchmark)
