import itertools
import random
import shutil

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from thot.common import NGramLanguageModel

from mmtlab.corpus.parallel import Pair, Sentence, Split
from mmtlab.evaluation.metrics import References
from mmtlab.phrase_based.decoder import INITIAL_WEIGHTS, Candidate
from mmtlab.phrase_based.language_model import write_language_model
from mmtlab.phrase_based.settings import PhraseSettings
from mmtlab.phrase_based.training import PhraseCorpus, PhraseTrainingJob
from mmtlab.phrase_based.tuning import tune_weights
from mmtlab.text.normalise import clean_line
from mmtlab.utils.errors import InputError

# A toy language whose verb comes last. Some of its words are reserved in Thot.
NOUNS = {"dog": "कुत्ता", "cat": "बिल्ली", "man": "|||", "NULL": "({", "<s>": "<unk>", "50%41": "})"}
VERBS = {"sees": "देखता", "bites": "काटता", "<phr_pair_annot>": "#", "feeds": "खिलाता"}
COLOURS = {"red": "लाल", "blue": "नीला", "white": "सफेद"}


def create_split(pairs):
    return Split([Sentence(*pair, "", row) for row, pair in enumerate(pairs)], len(pairs))


def train_model(directory, train, tuning, seed=1, **settings):
    text = PhraseCorpus.from_splits(Pair("en", "hi"), create_split(train), create_split(tuning))
    (job := PhraseTrainingJob(directory, text, PhraseSettings(**settings), seed)).write_outputs()
    return job.model


@pytest.fixture(scope="module")
def pairs():
    sentence_pairs = [
        (
            f"{subject} {verb} {colour} {patient} .",
            f"{NOUNS[subject]} ने {COLOURS[colour]} {NOUNS[patient]} {VERBS[verb]} ।",
        )
        for subject, verb, colour, patient in itertools.product(NOUNS, VERBS, COLOURS, NOUNS)
    ]
    random.Random(0).shuffle(sentence_pairs)
    return sentence_pairs


@pytest.fixture(scope="module")
def model(pairs, tmp_path_factory):
    return train_model(tmp_path_factory.mktemp("phrases"), pairs[:150], pairs[150:190])


def test_unseen_sentences_are_reordered(model, pairs):
    sources, targets = zip(*pairs[190:290], strict=True)
    assert sum(map(str.__eq__, model.translate_normalised(sources), targets, strict=True)) >= 90


def test_stored_weights_give_the_highest_tuning_score(model, pairs):
    sources, targets = zip(*pairs[150:190], strict=True)
    bleu = sacrebleu.corpus_bleu(
        model.translate_normalised(sources), [targets], tokenize="none"
    ).score
    assert bleu == pytest.approx(max(model.manifest.tuning))


def test_training_is_deterministic_for_a_seed(model, pairs, tmp_path):
    retrained = train_model(tmp_path, pairs[:150], pairs[150:190])
    assert (retrained.directory.name, retrained.manifest) == (model.directory.name, model.manifest)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0")).map(clean_line))
def test_unknown_words_pass_through(model, line):
    words = [f"q{word}" for word in line.split()]
    assert sorted(model.translate_normalised([" ".join(words)])[0].split()) == sorted(words)


def test_a_long_line_loses_no_word_and_a_blank_one_stays_blank(model):
    words = [f"w{number}" for number in range(230)]
    long, blank = model.translate_normalised([" ".join(words), ""])
    assert (sorted(long.split()), blank) == (sorted(words), "")


@pytest.mark.parametrize("tuning", [("a", "b"), ("never seen", "कभी नहीं")])
def test_training_succeeds_on_one_sentence(tmp_path, tuning):
    assert train_model(tmp_path, [("a", "b")], [tuning]).translate_normalised(["c"]) == ["c"]


def test_corpus_of_only_overlong_sentences_is_refused():
    long = create_split([("a " * 80 + "a", "b")])
    with pytest.raises(InputError, match="at most 80 words"):
        PhraseCorpus.from_splits(Pair("en", "hi"), long, long)


def test_the_command_translates_raw_text_and_names_a_damaged_model(model, mmtlab, tmp_path):
    (text := tmp_path / "in.txt").write_text("Dog sees red cat.\n\n")
    assert mmtlab("translate", model.directory, "--input", text) == "कुत्ता ने लाल बिल्ली देखता ।\n\n"
    assert "alone" in mmtlab("translate", model.directory, "--n-best 2 --input", text, status=2)
    copy = shutil.copytree(model.directory, tmp_path / "copy")
    (copy / "tables.zip").write_text("truncated")
    assert "is damaged" in mmtlab("translate", copy, "--input", text, status=2)


def test_thot_reads_the_language_model_as_interpolated_counts(tmp_path):
    write_language_model(tmp_path / "lm", [["a", "b"], ["a", "c"], ["a", "b"]], order=2)
    _, buckets, _, *weights = map(float, (tmp_path / "lm.weights").read_text().split())
    unigram, bigram = np.reshape(weights, (2, int(buckets)))
    (thot := NGramLanguageModel()).load(str(tmp_path / "lm"))

    def compute_probability(
        pair, history, word
    ):  # counts, among 12 tokens of 5 types and Thot's 3 own
        unigram_probability = unigram[12] * word / 12 + (1 - unigram[12]) / (5 + 3)
        return bigram[history] * pair / history + (1 - bigram[history]) * unigram_probability

    expected = (
        compute_probability(3, 3, 3) * compute_probability(1, 3, 1) * compute_probability(1, 1, 3)
    )
    assert 10 ** thot.get_sentence_log_probability(["a", "c"]) == pytest.approx(expected, rel=0.05)


def test_bigram_weight_is_high_only_for_predictive_histories(tmp_path):
    def fit_bigram_weight(sentences):
        write_language_model(tmp_path / "lm", sentences, order=2)
        return float((tmp_path / "lm.weights").read_text().split()[-1])

    rng = random.Random(0)
    counting = [[str((start + index) % 50) for index in range(30)] for start in range(200)]
    assert fit_bigram_weight(counting) > 0.9
    assert (
        fit_bigram_weight([[str(rng.randrange(50)) for _ in range(30)] for _ in range(200)]) < 0.2
    )


def test_tuning_finds_weights_that_rank_the_references_first():
    rng, true_weights = np.random.default_rng(0), np.array([2, 1, 0.1, 2, 0.1, 0.2, 3, 0.5])
    features = rng.normal(size=(200, 6, 8))
    texts = [
        [f"sentence {row} says {index} and {index} again" for index in range(6)]
        for row in range(200)
    ]
    references = [texts[row][best] for row, best in enumerate((features @ true_weights).argmax(1))]

    def search_n_best(weights):
        return [
            [
                Candidate(texts[row][index], (*features[row, index],))
                for index in np.argsort(-scores)
            ]
            for row, scores in enumerate(features @ weights)
        ]

    def count_correct(weights):
        return sum(
            candidates[0].text == line
            for candidates, line in zip(search_n_best(weights), references, strict=True)
        )

    weights, scores = tune_weights(search_n_best, References([references], "en"), rounds=5, seed=1)
    assert count_correct(INITIAL_WEIGHTS) < 100 < 180 < count_correct(weights)
    assert max(scores) > scores[0]
