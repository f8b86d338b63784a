import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import UNKNOWN
from mmtlab.corpus.demo import write_demo
from mmtlab.corpus.multi30k import read_multi30k
from mmtlab.corpus.parallel import Pair
from mmtlab.text.lines import read_lines
from mmtlab.text.normalise import clean_line, normalise_lines
from mmtlab.text.subwords import SentencePieceTokenizer, SubwordSettings
from mmtlab.utils.errors import InputError

EN_DE = Pair("en", "de")
FILES = {
    "raw/{}.en": 'A man\'s dog runs.\nTwo "big" cats, asleep.\n',
    "raw/{}.de": "Der Hund läuft.\nZwei große\tKatzen schlafen.\n",
    "image_splits/{}.txt": "1.jpg\nCOCO_2.jpg#657\n",
}
EXPECTED = [
    ("a man &apos;s dog runs .", "der hund läuft .", "1.jpg", 0),
    ("two &quot; big &quot; cats , asleep .", "zwei große katzen schlafen .", "COCO_2.jpg", 1),
]


def write_checkout(root, encode_text=str.encode, zipped=True):
    for split in ("train", "val", "test_a"):
        for name, text in FILES.items():
            path = root / "data" / "task1" / name.format(split)
            path.parent.mkdir(parents=True, exist_ok=True)
            if zipped and name.startswith("raw"):
                path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(encode_text(text)))
            else:
                path.write_bytes(encode_text(text))
    return root / "data" / "task1"


def read_rows(root, split="train"):
    return [tuple(vars(s).values())[:4] for s in read_multi30k(root, EN_DE).splits[split].sentences]


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "encode_text",
    [
        str.encode,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.rstrip().encode(),
        lambda text: (text + "\n \n").encode(),
        lambda text: text.replace("\n", " \n\n").encode(),
        lambda text: text.replace("Hund ", "Hund\u2028").replace("ä", "a\u0308").encode(),
    ],
)
def test_encodings_and_line_endings_give_the_same_corpus(tmp_path, encode_text, zipped):
    write_checkout(tmp_path, encode_text, zipped)
    assert read_rows(tmp_path) == EXPECTED


def test_tokenised_text_is_preferred_and_not_normalised(tmp_path):
    task = write_checkout(tmp_path)
    (task / "tok").mkdir()
    (task / "tok" / "train.lc.norm.tok.de").write_text("eins,\nzwei\n")
    assert [target for _, target, *_ in read_rows(tmp_path)] == ["eins,", "zwei"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("raw/val.de", b"eins\n", r"val\.en has 2, .*val\.de has 1"),
        ("raw/val.de", b"eins\n\n", r"val\.de has 1"),
        ("raw/val.de", b"Titel\neins\nzwei\n", r"val\.de has 3"),
        ("raw/val.de", "eins\nläuft\n".encode("latin-1"), r"val\.de, line 2: not UTF-8"),
        ("raw/val.de", "eins\nzwei\n".encode("utf-16"), "not UTF-8"),
        ("raw/val.de", "eins\nzwei\n".encode("utf-16-le"), "NUL"),
        ("raw/val.de", b"eins\n" + b"x" * 5001, "line 2: 5,001 characters"),
        ("raw/val.de.gz", b"not gzip", r"Cannot read .*val\.de\.gz"),
        ("image_splits/val.txt", b"\n2.jpg\n", r"val\.txt, line 1: blank"),
    ],
)
def test_bad_files_are_refused_with_their_cause(tmp_path, name, content, message):
    (write_checkout(tmp_path, zipped=False) / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_multi30k(tmp_path, EN_DE)


def test_untranslated_sentence_is_dropped_without_misalignment(tmp_path):
    (write_checkout(tmp_path, zipped=False) / "raw/train.de").write_text(
        "\nZwei große Katzen schlafen.\n"
    )
    assert read_rows(tmp_path) == EXPECTED[1:]


def test_test_split_without_target_is_skipped_unless_requested(tmp_path):
    (write_checkout(tmp_path) / "raw/test_a.de.gz").unlink()
    assert read_multi30k(tmp_path, EN_DE).skipped == {"test_a": "it has no de text"}
    with pytest.raises(InputError, match=r"test_a\.de\.gz"):
        read_multi30k(tmp_path, EN_DE, ["test_a"])


def test_only_the_demo_target_names_colours(tmp_path):
    write_demo(tmp_path, Pair("fr", "en"), {"train": 30, "val": 2})
    corpus = read_multi30k(tmp_path, Pair("fr", "en"))
    assert corpus.generated
    for sentence in corpus.splits["train"].sentences:
        assert {"red", "green", "blue", "yellow"} & set(sentence.target.split())
        assert not {"rouge", "vert", "bleu", "jaune"} & set(sentence.source.split())


WORDS = st.text("abcdeßéü&;'.9", min_size=1, max_size=8)
SENTENCES = st.lists(st.lists(WORDS, min_size=1, max_size=6).map(" ".join), min_size=1, max_size=8)


@given(sources=SENTENCES, targets=SENTENCES)
def test_tokenizer_round_trips_and_gives_target_pieces_the_lowest_ids(sources, targets):
    tokenizer = SentencePieceTokenizer.from_corpus(sources, targets, SubwordSettings(60))
    assert tokenizer.decode(tokenizer.encode(sources + targets)) == sources + targets
    used_ids = {piece for sentence in tokenizer.encode(targets) for piece in sentence}
    assert used_ids == set(range(4, 4 + len(used_ids)))


def test_real_multi30k_has_its_published_sizes(real_data):
    corpus = read_multi30k(real_data / "multi30k", Pair("de", "fr"))
    assert [len(split) for split in corpus.splits.values()] == [29000, 1014, 1000, 1000, 461]


@pytest.mark.parametrize("language", ["en", "de", "fr"])
@pytest.mark.parametrize(
    "split", ["val", "test_2016_flickr", "test_2017_flickr", "test_2017_mscoco"]
)
def test_normalisation_reproduces_multi30k_and_is_idempotent(real_data, split, language):
    task = real_data / "multi30k" / "data" / "task1"
    tokenised = [
        clean_line(line) for line in read_lines(task / "tok" / f"{split}.lc.norm.tok.{language}")
    ]
    assert normalise_lines(tokenised, language) == tokenised
    normalised = normalise_lines(read_lines(task / "raw" / f"{split}.{language}.gz"), language)
    assert sum(a != b for a, b in zip(normalised, tokenised, strict=True)) <= 2


def test_word_vocabulary_applies_min_count_and_decoding_drops_unknown_tokens():
    sources, targets = (
        ["a dog runs", "a cat runs"],
        ["ein hund läuft &apos;", "eine katze läuft &apos;"],
    )
    tokenizer = SentencePieceTokenizer(
        SentencePieceTokenizer.from_corpus(sources, targets, SubwordSettings(kind="words")).model
    )
    [ids] = tokenizer.encode(["a zebra horse läuft &apos; runs"])
    assert [token_id == UNKNOWN for token_id in ids] == [False, True, True, False, False, False]
    assert tokenizer.decode([ids]) == ["a läuft &apos; runs"]
    assert (len(tokenizer), max(map(max, tokenizer.encode(targets)))) == (8, 5)
