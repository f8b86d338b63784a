import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmtlab.probes.adversaries import ADVERSARY_KINDS, AdversaryGenerator
from mmtlab.text import english
from mmtlab.text.masking import mask_sentences
from mmtlab.text.wordnet import WordNetNouns
from mmtlab.utils.errors import InputError


def generate_edits(kind, *sentences, seed_count=40, **options):
    adversaries = AdversaryGenerator(sentences, **options)
    return {adversaries.generate_sentences(kind, seed)[0] for seed in range(seed_count)}


@pytest.mark.parametrize(
    ("sentence", "pattern"),
    [
        (
            "a woman is smiling .",
            r"(two|three|four|five|six|seven|eight|nine|ten) women are smiling \.",
        ),
        (
            "two children are running .",
            r"one child is running \.|(?!one|two)\w+ children are running \.",
        ),
        ("there is an ox outside .", r"there are \w+ oxen outside \."),
        (
            "3 people carry water .",
            r"one person carries water \.|(?!one|three)\w+ people carry water \.",
        ),
        ("the dog drinks water .", r"the dog drinks water \."),
    ],
)
def test_a_new_numeral_changes_its_noun_and_verb(parser, sentence, pattern):
    assert all(re.fullmatch(pattern, result) for result in generate_edits("num", sentence))


def test_swapped_phrases_keep_verb_agreement(parser):
    assert generate_edits("np", "two people are walking on the beach .") == {
        "the beach is walking on two people ."
    }
    assert generate_edits("np", "a man and a woman .") == {"a man and a woman ."}


def test_replacement_preposition_is_not_a_synonym(parser):
    result = {edit.split()[3] for edit in generate_edits("prep", "a cat sits under a table .")}
    assert len(result) > 4
    assert not result & {"under", "below", "beneath"}
    assert generate_edits("prep", "a cat sits in front of it .") == {"a cat sits in front of it ."}


def test_a_new_noun_is_concrete_unrelated_and_has_its_article(parser, tmp_path):
    others = [
        "an animal sleeps .",
        "a puppy sleeps .",
        "he has an idea .",
        "he holds an umbrella .",
    ]
    assert generate_edits("noun", "a dog is running .", *others) == {"an umbrella is running ."}
    assert generate_edits("noun", "two dogs are running .", *others) == {
        "two umbrellas are running ."
    }
    ratings = tmp_path / "ratings.csv"
    ratings.write_text(
        "Ratings\r\nWORD;Conc.M\r\ndog;4,8\r\numbrella;3,3\r\n\r\nbox;4,9", "utf-8-sig"
    )
    result = generate_edits(
        "noun", "a dog is running .", "he holds a box .", *others, concreteness=ratings
    )
    assert result == {"a box is running ."}
    ratings.write_text("word,conc.m\ndog,0.9\n")
    with pytest.raises(InputError, match=r"line 2: '0\.9' is not a rating"):
        AdversaryGenerator([], ratings)


def test_wordnet_finds_related_and_physical_nouns(parser):
    nouns = WordNetNouns(english.require_resource(english.WORDNET))
    assert [nouns.are_related("park", noun) for noun in ("tract", "commons", "chestnut")] == [
        True,
        True,
        False,
    ]
    assert [nouns.is_physical(noun) for noun in ("canoe", "idea", "xyzzy")] == [True, False, False]


EDGE_CASE_TOKENS = [
    "a",
    "two",
    "10",
    "0",
    "²",
    "dog",
    "men",
    "is",
    "on",
    "of",
    "and",
    "&apos;s",
    "■",
    "the",
    "<b>",
]


@given(
    st.lists(
        st.lists(st.sampled_from(EDGE_CASE_TOKENS), max_size=9).map(" ".join),
        min_size=1,
        max_size=3,
    )
)
def test_edits_are_deterministic_and_preserve_word_counts(parser, sentences):
    adversaries = AdversaryGenerator(sentences)
    for kind in ADVERSARY_KINDS:
        result = adversaries.generate_sentences(kind, 1)
        assert result == adversaries.generate_sentences(kind, 1)
        assert [len(line.split()) for line in result] == [len(line.split()) for line in sentences]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("colours", "a man in a ■ hat holds a tennis ball ."),
        ("people", "a ■ in a red hat holds a tennis ball ."),
        ("entities", "a ■ in a red ■ holds a tennis ■ ."),
        ("after_4", "a man in a ■ ■ ■ ■ ■ ■ ■"),
    ],
)
def test_mask_replaces_the_expected_words(parser, kind, expected):
    assert mask_sentences(["a man in a red hat holds a tennis ball .", ""], kind) == [expected, ""]


@pytest.mark.parametrize(("kind", "name"), [("colours", "color"), ("people", "people")])
def test_mask_positions_equal_the_published_ones(real_data, kind, name):
    text = (real_data / "multi30k/data/task1/tok/train.lc.norm.tok.en").read_text().splitlines()
    lines = (real_data / f"probes/masking/multi30k.{name}.position").read_text().splitlines()
    result = [
        [index for index, word in enumerate(line.split()) if word == "■"]
        for line in mask_sentences(text, kind)
    ]
    assert [indices or [-1] for indices in result] == [
        list(map(int, line.split())) for line in lines[:29_000]
    ]


def test_missing_extra_raises_an_installation_hint(mmtlab, monkeypatch, tmp_path):
    monkeypatch.setenv("MMTLAB_CACHE", str(tmp_path))
    for options in ("adversarial", "sweep --mask Entities", "train --variant explicit"):
        assert "make probes" in mmtlab(options, "--dry-run", status=2)
    assert "needs English" in mmtlab("sweep --mask colors --pair de-en --dry-run", status=2)
    assert "does nothing" in mmtlab("sweep --set training.negatives=noun --dry-run", status=2)
    assert "use colours, people" in mmtlab("sweep --mask nouns --dry-run", status=2)
