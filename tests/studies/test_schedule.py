import random

import pytest

from mmtlab.studies.config.loader import build_settings
from mmtlab.studies.config.variant_settings import (
    BASELINE_SPEC,
    resolve_pretraining,
    resolve_variant,
)
from mmtlab.studies.data.preparation import prepare_study
from mmtlab.studies.data.reading import read_inputs
from mmtlab.studies.execution import create_study_executor
from mmtlab.studies.search.pretraining import PretrainingRuns
from mmtlab.studies.search.schedule import SweepSchedule
from mmtlab.studies.search.variant_search import VariantSearch
from mmtlab.training.progress import Epoch, Progress, RunState


def simulate_search(corpus, output_directory, max_concurrent_runs, timing_seed, sign=1):
    """Return each trial's params, when runs end in random order and dropout sets the score."""
    settings = build_settings(
        {"data": corpus, "out": output_directory, "variants": "text", "trials": 6}
    )
    prepared = prepare_study(
        settings,
        read_inputs(settings),
        create_study_executor(settings, output_directory / "log"),
        print,
    )
    search = VariantSearch(
        resolve_variant(settings, BASELINE_SPEC),
        prepared,
        PretrainingRuns(resolve_pretraining(settings), prepared),
        range(1, 3),
    )
    schedule, running, rng = SweepSchedule([search]), [], random.Random(timing_seed)
    while not schedule.is_done:
        while len(running) < max_concurrent_runs and (
            run := schedule.get_next_run(max_concurrent_runs)
        ):
            running.append(run)
        run = running.pop(rng.randrange(len(running)))
        bleu = 50 + sign * run.spec.blueprint.settings.dropout
        Progress(RunState.FINISHED, (Epoch(1, bleu, 1, 1, 1, 1),)).write(run.directory)
        schedule.on_run_ended(run)
    best = max(sign * trial.params["model.dropout"] for trial in search.trials)
    assert [
        (run.spec.seed, sign * run.spec.blueprint.settings.dropout) for run in search.final_runs
    ] == [
        (1, best),
        (2, best),
    ]
    return [trial.params for trial in search.trials]


@pytest.mark.parametrize("max_concurrent_runs", [1, 2, 64])
def test_proposals_depend_on_scores_and_not_on_completion_order(
    corpus, tmp_path, max_concurrent_runs
):
    first, *others = (
        simulate_search(corpus, tmp_path / str(n), max_concurrent_runs, n) for n in range(3)
    )
    assert others == [first, first]
    assert (
        simulate_search(corpus, tmp_path / "opposite", max_concurrent_runs, 0, sign=-1)[3]
        != first[3]
    )
