"""Each script's scores, against sacreBLEU run with the options that the signature names."""

import json

import pytest
from sacrebleu.metrics import BLEU, CHRF, TER

from mmtlab.text.normalise import normalise_lines

# language: (hypothesis, reference) pairs
CAPTIONS = {
    "zh": [
        ("一个穿T恤的男人在街上骑车。", "一个穿T恤的女人在街上骑车。"),
        ("公园里有3只猫，都在睡觉。", "有3只猫在公园里睡觉。"),
    ],
    "ja": [
        ("Tシャツの男性が道を歩いています。", "Tシャツの女性が道を歩いています。"),
        ("公園で猫が寝ている。", "猫が公園で寝ている。"),
    ],
    "ko": [
        ("검은 개가 해변에서 공을 물고 달린다.", "갈색 개가 해변에서 공을 물고 달린다."),
        ("두 소년이 벤치에 앉아 있다.", "두 소녀가 공원 벤치에 앉아 있다."),
    ],
    "th": [
        ("สุนัขสีดำวิ่งบนชายหาด", "สุนัขสีน้ำตาลวิ่งบนชายหาด"),
        ("เด็กสองคนนั่งดู TV ที่บ้าน", "เด็กสามคนนั่งดู TV อยู่ที่บ้าน"),
    ],
    "ar": [
        ("كَلْبٌ أسود يجري على الشاطئ، بسرعة.", "كَلْبٌ بني يجري على الشاطئ، بسرعة."),
        ("ولدان يجلسان على مقعد.", "ولدان يجلسان على مقعد في الحديقة."),
    ],
    "tr": [
        ("İki kız Irmak kenarında yavaşça yürüyor.", "İki oğlan ırmak kenarında yavaşça yürüyor."),
        ("Bir kedi parkta uyuyor.", "Parkta bir kedi uyuyor."),
    ],
    "hi": [
        ("एक काला कुत्ता समुद्र तट पर दौड़ रहा है।", "एक भूरा कुत्ता समुद्र तट पर दौड़ रहा है।"),
        ("दो लड़के बेंच पर बैठे हैं।", "दो लड़के पार्क में बेंच पर बैठे हैं।"),
    ],
    "de": [
        ("Ein schwarzer Hund läuft am Strand, schnell.", "Ein Hund läuft am Strand, schnell."),
        ("Im Park sitzen zwei Jungen.", "Zwei Jungen sitzen im Park."),
    ],
}
UNSPACED_TOKENISERS = {"zh": "zh", "ja": "char", "th": "char"}


@pytest.fixture
def score_pairs(mmtlab, tmp_path):
    def run_score_command(pairs, *options):
        for name, lines in zip(("hyp", "ref"), zip(*pairs, strict=True), strict=True):
            (tmp_path / name).write_text("\n".join(lines) + "\n")
        files = ["--hyp", tmp_path / "hyp", "--ref", tmp_path / "ref"]
        return json.loads(mmtlab("score --json", *files, *options))

    return run_score_command


def parse_signature(signature):
    return dict(field.split(":") for field in signature.split("|"))


def compute_sacrebleu_score(name, options, pairs):
    sides = [list(lines) for lines in zip(*pairs, strict=True)]
    if ".tok." in options["text"]:
        sides = [normalise_lines(lines, options["text"].rpartition(".")[2]) for lines in sides]
    if options.get("split") == "char":
        sides = [list(map(" ".join, lines)) for lines in sides]
    lowercase = options["case"] == "lc"
    if name == "bleu":
        metric = BLEU(lowercase=lowercase, tokenize=options["tok"], smooth_method=options["smooth"])
    elif name == "chrf":
        metric = CHRF(int(options["nc"]), int(options["nw"]), lowercase=lowercase)
    else:
        metric = TER(
            normalized=options["norm"] == "yes",
            no_punct=options["punct"] == "no",
            asian_support=options["asian"] == "yes",
            case_sensitive=not lowercase,
        )
    return metric.corpus_score(sides[0], sides[1:]).score


@pytest.mark.parametrize("case", ["lower", "keep"])
@pytest.mark.parametrize("language", CAPTIONS)
def test_scores_equal_sacrebleu_with_the_signature_options(score_pairs, language, case):
    scores = score_pairs(CAPTIONS[language], "--lang", language, "--case", case)
    options = {name: parse_signature(score["signature"]) for name, score in scores.items()}
    assert list(scores) == ["bleu", "chrf", "ter"]
    for name, score in scores.items():
        expected = compute_sacrebleu_score(name, options[name], CAPTIONS[language])
        assert score["score"] == pytest.approx(expected, abs=1e-9)
    assert scores["bleu"]["score"] > 30
    assert 0 < scores["ter"]["score"] < 50
    default_tokeniser, expected_case = ("13a", "mixed") if case == "keep" else ("none", "lc")
    assert options["bleu"]["tok"] == UNSPACED_TOKENISERS.get(language, default_tokeniser)
    assert options["bleu"]["case"] == options["chrf"]["case"] == expected_case
    assert options["ter"]["asian"] == ("yes" if language in ("zh", "ja") else "no")


@pytest.mark.parametrize("case", ["lower", "keep"])
@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("zh", "一二三四五"),
        ("zho", "一二三四五"),
        ("und", "あいうえお"),
        ("th", "กขคงจ"),
        ("kxm", "กขคงจ"),
    ],
)
def test_unspaced_text_is_scored_by_characters(score_pairs, language, text, case):
    options = ["--lang", language, "--case", case, "--metric bleu ter meteor"]
    scores = score_pairs([(text[:4] + text[0], text)], *options)
    assert scores["bleu"]["score"] == pytest.approx(100 * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25)
    assert scores["ter"]["score"] == pytest.approx(100 / 5)
    # Meteor Universal: four matches of five in one chunk, with beta 1.4 and gamma 0.3.
    assert scores["meteor_derived"]["score"] == pytest.approx(100 * 4 / 5 * (1 - 0.3 / 4**1.4))


def test_three_letter_code_scores_as_its_two_letter_code(score_pairs):
    metrics = "--metric bleu chrf ter meteor"
    expected = score_pairs(CAPTIONS["de"], "--lang de", metrics)
    assert score_pairs(CAPTIONS["de"], "--lang deu", metrics) == expected


@pytest.mark.parametrize(
    ("tokenised_count", "detokenised_count", "case", "warning_count"),
    [(2, 1, "keep", 1), (100, 200, "keep", 1), (1, 2, "keep", 0), (2, 1, "lower", 0)],
)
def test_tokenised_output_gets_a_warning_in_cased_scores(
    score_pairs, caplog, tokenised_count, detokenised_count, case, warning_count
):
    pairs = [("ein hund .", "Ein Hund.")] * tokenised_count
    score_pairs(pairs + [("Ein Hund.", "Ein Hund.")] * detokenised_count, "--lang de --case", case)
    assert caplog.text.count("forgot to detokenize") == warning_count
    assert caplog.text.count(f"hyp has {tokenised_count} lines") == warning_count


@pytest.mark.parametrize("language", ["zh", "ja", "th", "tr"])
def test_compare_gives_the_scores_of_score(mmtlab, score_pairs, tmp_path, language):
    options = ["--lang", language, "--metric bleu chrf ter meteor"]
    expected = score_pairs(CAPTIONS[language], *options)
    (tmp_path / "perfect").write_bytes((tmp_path / "ref").read_bytes())
    files = [tmp_path / "hyp", tmp_path / "perfect", "--ref", tmp_path / "ref"]
    result = json.loads(mmtlab("compare", *files, *options, "--format json"))
    system, perfect = (system["metrics"] for system in result["systems"])
    for name, score in expected.items():
        assert system[name]["score"] == pytest.approx(score["score"])
        assert result["signatures"][name] == score["signature"]
    assert perfect["bleu"]["score"] == pytest.approx(100)


@pytest.mark.parametrize("language", ["zh", "und"])
def test_moses_escapes_in_unspaced_output_are_not_scored_as_text(language):
    assert normalise_lines(["他说&quot;你好&quot;，一只狗在草地上跑"], language) == [
        '他说"你好"，一只狗在草地上跑'
    ]
