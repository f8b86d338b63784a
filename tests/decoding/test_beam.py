import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reference
from helpers import (
    END,
    PAD,
    SPECIAL_TOKENS,
    START,
    UNKNOWN,
    VOCABULARY_SIZE,
    create_small_model,
    generate_features,
    generate_sentences,
)
from mmtlab.decoding.beam import _select_top_continuations, beam_search
from mmtlab.decoding.translate import (
    _TOKENS_PER_BATCH,
    EnsembleMember,
    compute_forced_log_probabilities,
    translate_tokens,
)


class Bigrams:
    """A bigram translator, defined by `table`: {previous token: {next token: probability}}."""

    def __init__(self, table, writes_unknown=False):
        self.spec = SimpleNamespace(writes_unknown=writes_unknown)
        self.special_tokens = SPECIAL_TOKENS
        self.logits = torch.full((8, 8), -30.0)
        for previous, next_tokens in table.items():
            for token, probability in next_tokens.items():
                self.logits[previous, token] = math.log(probability)

    def encode_source(self, source, features):
        return self

    def decode_step(self, state, previous, rows):
        return self.logits[previous if rows is None else previous.flatten()[rows, None]], self

    reorder_hypotheses = select_sentences = lambda self, _: self


def search_bigrams(tables, beam):
    return beam_search(
        [Bigrams(t) for t in tables], torch.tensor([[4]]), [None] * len(tables), beam
    )[0][0].tokens


def test_beam_search_outscores_greedy_search():
    # "4 6" has probability 0.6 × 0.5 = 0.3, and "5 7" has 0.4.
    table = {
        START: {4: 0.6, 5: 0.4},
        4: {6: 0.5, 7: 0.3, 5: 0.2},
        5: {7: 1},
        6: {END: 1},
        7: {END: 1},
    }
    assert search_bigrams([table], beam=1) == [4, 6]
    assert search_bigrams([table], beam=2) == [5, 7]


@pytest.mark.parametrize(("whole_words", "expected"), [(True, [UNKNOWN]), (False, [4])])
def test_only_word_level_model_outputs_unknown_token(whole_words, expected):
    model = Bigrams({START: {UNKNOWN: 0.9, 4: 0.1}, UNKNOWN: {END: 1}, 4: {END: 1}}, whole_words)
    assert beam_search([model], torch.tensor([[4]]), [None], 1)[0][0].tokens == expected


def test_lookahead_keeps_lower_scoring_hypothesis_active():
    # "4" has the mean log 0.6 / 2 = -0.26. "5 6" trails with log 0.4 / 2, and ends at -0.23.
    table = {START: {4: 0.6, 5: 0.4}, 4: {END: 1}, 5: {6: 1}, 6: {7: 1}, 7: {END: 1}}
    assert search_bigrams([table], beam=2) == [5, 6, 7]


@pytest.mark.parametrize(("probability", "expected"), [(0.05, [5, 7]), (0.04, [4, 6])])
def test_hypothesis_over_three_nats_below_the_best_is_pruned(probability, expected):
    # log(0.95 / 0.05) = 2.94, and log(0.96 / 0.04) = 3.18. "4 6" has a probability below 0.01.
    table = {START: {4: 1 - probability, 5: probability}, 5: {7: 1}, 6: {END: 1}, 7: {END: 1}}
    table[4] = {6: 0.01, UNKNOWN: 0.99}
    assert search_bigrams([table], beam=2) == expected


def test_n_best_list_has_mean_log_probabilities():
    table = {START: {4: 0.6, 5: 0.4}, 4: {6: 0.7, END: 0.3}, 5: {END: 1}, 6: {END: 1}}
    [result] = beam_search([Bigrams(table)], torch.tensor([[4]]), [None], beam_width=3, n_best=3)
    assert [hypothesis.tokens for hypothesis in result] == [[4, 6], [5], [4]]
    expected = [math.log(0.42) / 3, math.log(0.4) / 2, math.log(0.18) / 2]
    assert [hypothesis.score for hypothesis in result] == pytest.approx(expected, abs=1e-5)


def test_ensemble_uses_arithmetic_mean_of_probabilities():
    # Arithmetic means: 0.45, 0.30, 0.25. The geometric mean would choose word 5.
    ends = {token: {END: 1} for token in (4, 5, 6)}
    confident = {START: {4: 0.899, 5: 0.1, 6: 0.001}, **ends}
    uncertain = {START: {4: 0.001, 5: 0.5, 6: 0.499}, **ends}
    assert search_bigrams([confident, uncertain], beam=3) == [4]


def test_output_is_truncated_at_length_limit():
    assert search_bigrams([{START: {4: 1}, 4: {4: 1}}], beam=1) == [4] * 12


def run_reference_beam_search(members, row, source, beam):
    def log_probabilities(prefix):
        member_logits = [
            reference.compute_logits(
                m.model, source, None if m.features is None else m.features[row], prefix
            )
            for m in members
        ]
        return (
            torch.stack([logits[-1].softmax(0) for logits in member_logits]).mean(0).log().tolist()
        )

    active, best, limit = [(0.0, [START])], (-math.inf, None), 2 * len(source) + 10
    for length in range(1, limit + 2):
        active = [(score, prefix) for score, prefix in active if score >= active[0][0] - 3]
        scored = [(score, prefix, log_probabilities(prefix)) for score, prefix in active]
        extended = [
            (s + p[w], [*prefix, w]) for s, prefix, p in scored for w in range(4, VOCABULARY_SIZE)
        ]
        active = sorted(extended, reverse=True)[:beam]
        end_score, prefix = max((s + p[END], prefix) for s, prefix, p in scored)
        if end_score >= active[-1][0] or length > limit:
            best = max(best, (end_score / length, prefix[1:]))
        if best[0] >= active[0][0] / (length + 4 if beam > 1 else length):
            break
    return best[1]


@pytest.mark.parametrize(
    "variants",
    [
        ["text"],
        ["img_2w", "doubly_attentive", "text"],
        ["text", "gated in a Transformer, norm after"],
    ],
)
@pytest.mark.parametrize("beam", [1, 3])
def test_batched_search_equals_reference_search(variants, beam):
    models = [create_small_model(variant, seed) for seed, variant in enumerate(variants)]
    for model in models:
        model.output.bias.data[END] += 1
    members = [EnsembleMember(model, generate_features(model, 6)) for model in models]
    sources = generate_sentences(6, seed=1, longest=3)
    with torch.no_grad():
        expected = [
            run_reference_beam_search(members, row, s, beam) for row, s in enumerate(sources)
        ]
    assert translate_tokens(members, sources, beam) == expected


@given(seed=st.integers(0, 999), beam=st.integers(1, 20))
def test_translation_is_independent_of_batch(seed, beam):
    member, sources = (
        EnsembleMember(create_small_model("text", seed), None),
        [*generate_sentences(3, seed), []],
    )
    together = translate_tokens([member], sources, beam)
    assert together == [translate_tokens([member], [source], beam)[0] for source in sources]
    assert together[-1] == []


@given(vocabulary=st.integers(250, 700), beam=st.integers(1, 100), seed=st.integers(0, 99))
def test_top_continuations_equal_exhaustive_sort(vocabulary, beam, seed):
    torch.manual_seed(seed)
    scores, log_probabilities = torch.randn(3, 2), torch.randn(3, 2, vocabulary)
    log_probabilities[0, 0, 5::128] += 9  # the best share a column
    log_probabilities[1, 1, -3:] += 9  # or come last
    log_probabilities[..., : END + 1] = -torch.inf
    totals = log_probabilities + scores[..., None]
    order = torch.randperm(6)  # of the hypotheses' rows
    rows, row_indices = log_probabilities.flatten(0, 1)[order], order.argsort().view(3, 2)
    result, parents, tokens = _select_top_continuations(scores, rows, row_indices, beam, PAD)
    assert torch.equal(result, totals.flatten(1).sort(descending=True).values[:, :beam])
    assert torch.equal(result, totals[torch.arange(3)[:, None], parents, tokens])


@pytest.mark.parametrize("variant", ["img_d", "gated in a Transformer, norm before"])
def test_threaded_float32_batches_equal_reference_search(variant, monkeypatch, request):
    monkeypatch.setitem(_TOKENS_PER_BATCH, "cpu", 48)  # two sentences
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    model = create_small_model(variant, dtype=torch.float32)
    model.output.bias.data[END] += 1
    members, sources = (
        [EnsembleMember(model, generate_features(model, 6))],
        generate_sentences(6, 1, 3),
    )
    expected = [run_reference_beam_search(members, row, s, 3) for row, s in enumerate(sources)]
    assert translate_tokens(members, sources, 3) == expected
    assert torch.get_num_threads() == 2


def test_forced_scores_equal_the_reference_in_input_order():
    model = create_small_model("img_d")
    features, sources, targets = (
        generate_features(model, 4),
        generate_sentences(4, 1),
        generate_sentences(4, 2),
    )
    expected = [
        reference.compute_logits(model, source, image, [START, *target])
        .log_softmax(1)[step, token]
        .item()
        for source, image, target in zip(sources, features, targets, strict=True)
        for step, token in enumerate([*target, END])
    ]
    result = compute_forced_log_probabilities(EnsembleMember(model, features), sources, targets)
    np.testing.assert_allclose(result, expected, rtol=1e-5)
