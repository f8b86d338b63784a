import statistics

import numpy as np
import pytest

from mmtlab.studies.scoring.ensembles import (
    count_final_runs,
    create_greedy_ensembles,
    create_thesis_ensembles,
    select_members_greedily,
)
from mmtlab.studies.search.sampling import propose_params
from mmtlab.training.progress import Epoch, Progress, RunState
from mmtlab.utils.search_space import Range

VARIANTS = ("text", "img_d", "img_e", "img_2w")


def create_progress(bleu, state=RunState.FINISHED):
    return Progress(state, (Epoch(1, bleu, 1, 1, 1, 1),))


def test_the_fourth_trial_already_depends_on_the_scores_so_far():
    def run_search(sign):
        history = [({"x": 0.5}, create_progress(sign * 0.5))]
        for _ in range(11):
            params = propose_params({"x": Range(0, 1)}, {"x": 0.5}, history)
            history.append((params, create_progress(sign * params["x"])))
        return [params["x"] for params, _ in history]

    rising, falling = run_search(+1), run_search(-1)
    assert rising[:3] == falling[:3]
    assert rising[3] > falling[3]
    assert statistics.mean(rising[3:]) > statistics.mean(falling[3:]) + 0.1  # equal if random


def test_a_search_repeats_no_settings_and_ends_when_its_space_is_exhausted():
    space, defaults = {"size": Range(1, 2), "kind": ("a", "b")}, {"size": 7, "kind": "z"}
    history, states = [(defaults, create_progress(1))], iter(RunState)
    while params := propose_params(space, defaults, history):
        history.append((params, create_progress(2, next(states))))
    proposals = sorted((params["size"], params["kind"]) for params, _ in history[1:])
    assert proposals == [(1, "a"), (1, "b"), (2, "a"), (2, "b")]


def test_greedy_selection_prefers_a_complement_to_a_near_copy():
    # Mixing the first with the third gives (0.5, 0.6); with the second, (0.895, 0.3).
    candidates = np.log([[0.9, 0.3], [0.89, 0.3], [0.1, 0.9], [0.01, 0.01]])
    assert select_members_greedily(list(candidates), 2, 2) == [0, 2]
    assert select_members_greedily(list(candidates), 2, 4) == [0, 2, 1]


def test_the_rows_of_table_3_3_have_controls_of_their_size():
    run_counts = count_final_runs(VARIANTS, seeds=1, controls=True)
    assert run_counts == {"text": 4, "img_d": 2, "img_e": 1, "img_2w": 1}
    final_runs = {
        variant: [f"{variant}{index}" for index in range(count)]
        for variant, count in run_counts.items()
    }
    systems = {system.name: system for system in create_thesis_ensembles(final_runs)}
    assert systems["ensemble"].members == ("img_d0", "img_e0", "img_2w0", "img_d1")
    for size, name in enumerate(["img_d+img_e", "img_d+img_e+img_2w", "ensemble"], 2):
        assert systems[systems[name].control].members == tuple(final_runs["text"][:size])


@pytest.mark.parametrize(
    ("variant_count", "seeds", "failed_text_runs", "expected_pool_size"),
    [(1, 3, 0, 3), (3, 3, 0, 9), (3, 3, 2, 7), (5, 3, 0, 12), (14, 3, 0, 14), (2, 15, 0, 15)],
)
def test_the_greedy_ensemble_and_its_control_have_equal_pools(
    variant_count, seeds, failed_text_runs, expected_pool_size
):
    variants = [f"variant{index}" for index in range(variant_count)]
    run_counts = count_final_runs(
        ["text", *variants, "variant0-wrong-images"], seeds, controls=True
    )
    run_counts["text"] -= failed_text_runs
    final_runs = {
        name: [(name, seed) for seed in range(run_counts[name])] for name in ["text", *variants]
    }
    pool = []

    def score_on_validation(runs):
        pool.extend(runs)
        return {run: np.full(4, run[1] - 20.0) for run in runs}  # later seeds are better

    ensemble, control = create_greedy_ensembles(final_runs, score_on_validation)
    names = [name for name, _ in pool]
    assert names.count("text") == len(names) - names.count("text") == expected_pool_size
    assert set(names) == {"text", *variants}
    assert len(ensemble.members) == len(control.members)


def test_no_extra_runs_are_trained_when_no_ensemble_needs_them():
    assert count_final_runs(("text", "img_d"), seeds=1, controls=True) == {"text": 1, "img_d": 1}
