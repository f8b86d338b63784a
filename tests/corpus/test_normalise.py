import html
import random
import unicodedata

import pytest
import regex

from helpers import UNKNOWN
from mmtlab.studies.config.loader import build_settings
from mmtlab.text.languages import is_unspaced, parse_language_code
from mmtlab.text.normalise import normalise_lines
from mmtlab.text.subwords import SentencePieceTokenizer, SubwordSettings
from mmtlab.utils.errors import InputError

LANGUAGES = ["zh", "ja", "ko", "th", "ar", "tr", "hi", "de", "en", "fr", "fa", "si", "yo", "und"]
BASES = "aeoßİIΣбκكیකරกนကកកकषকக한글漢かカሀ1٣.,'-&#%()|ʬǂ☃👩🇩🇪"
EXTENDERS = (
    "\u0301\u0307\u0323\u0300\u064e\u0651\u0dca\u0dcf\u0e34\u0e48\u0e33\u102d\u103a\u17d2\u17b6"
    "\u093f\u094d\u3099\u200c\u200d\ufe0f\u20e3\U0001f3fd\U000e0100"
)
SEQUENCES = ["👩\u200d👩\u200d👧", "🇹🇷", "#\ufe0f\u20e3", "\u1112\u119e\u11ab", "\u0600١", "क्ष"]


def split_clusters(text):
    return [cluster for token in text.split() for cluster in regex.findall(r"\X", token)]


def create_line(rng):
    def create_cluster():
        if rng.random() < 0.1:
            return rng.choice(SEQUENCES)
        return rng.choice(BASES) + "".join(rng.choices(EXTENDERS, k=rng.choice([0, 0, 1, 2])))

    word_count = rng.randint(1, 5)
    words = ("".join(create_cluster() for _ in range(rng.randint(1, 4))) for _ in range(word_count))
    return unicodedata.normalize("NFC", " ".join(words))


@pytest.mark.parametrize("language", LANGUAGES)
def test_normalisation_never_splits_a_grapheme_cluster(language):
    rng = random.Random(0)
    lines = [create_line(rng) for _ in range(400)]
    if language == "hi":  # Indic NLP deletes joiners in words, and rewrites | as a danda
        joiner_in_word = r"(?<=[\p{L}\p{Nd}][\p{M}\p{Sk}\u200c\u200d]*)[\u200c\u200d]"
        lines = [regex.sub(joiner_in_word, "", line.replace("|", "!")) for line in lines]
    for line, result in zip(lines, normalise_lines(lines, language), strict=True):
        if language == "tr":
            line = regex.sub("[İi]\u0307*", "i", line).replace("I", "ı")
            result = regex.sub("i\u0307+", "i", result)
        expected = unicodedata.normalize("NFC", line.lower())
        unescaped = regex.sub(r"&(amp|apos|quot|#124);", lambda m: html.unescape(m[0]), result)
        assert split_clusters(unescaped) == split_clusters(expected), ascii(line)


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        ("tr", "İki kız IRMAKTA yüzüyor.", "iki kız ırmakta yüzüyor ."),
        ("tur", "I\u0307ki kedi.", "iki kedi ."),
        ("az", "İki it.", "iki it ."),
        ("en", "I see İzmir's bay.", "i see i\u0307zmir &apos;s bay ."),
        ("fa", "بچه\u200cها می\u200cدوند.", "بچه\u200cها می\u200cدوند ."),
        ("ar", "كَلْبٌ يَجْرِي، بسرعة.", "كَلْبٌ يَجْرِي ، بسرعة ."),
        ("si", "ශ්\u200dරී ලංකාව.", "ශ්\u200dරී ලංකාව ."),
        ("yo", "Ọmọ ń ṣeré lẹ́gbẹ̀ẹ́ odò.", "ọmọ ń ṣeré lẹ́gbẹ̀ẹ́ odò ."),
        ("bn", "ꯀ\uabecꯂ\uabed.", "ꯀ\uabecꯂ\uabed ."),
        ("ko", "개가 달린다.", "개가 달린다 ."),
        ("und", "개가 달린다.", "개가 달린다 ."),
        ("th", "สุนัขวิ่งที่ชายหาด", "สุนัขวิ่งที่ชายหาด"),
        ("und", "สุนัขวิ่งที่ชายหาด", "สุนัขวิ่งที่ชายหาด"),
        ("my", "ခွေးပြေးနေသည်။", "ခွေးပြေးနေသည်။"),
        ("km", "ឆ្កែកំពុងរត់។", "ឆ្កែកំពុងរត់។"),
        ("zh", "穿T恤的男孩说“好”。", "穿t恤的男孩说“好”。"),
        ("ja", "コーヒーを飲む人々。", "コーヒーを飲む人々。"),
    ],
)
def test_words_are_not_split_at_marks_or_joiners(language, text, expected):
    assert normalise_lines([text, expected], language) == [expected, expected]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        *((code, code) for code in ("ja", "tr", "ar", "tl", "yue", "haw", "und")),
        *{"DE": "de", "deu": "de", "ger": "de", "cmn": "zh", "zh-TW": "zh", "pt_BR": "pt"}.items(),
    ],
)
def test_iso_639_codes_are_canonicalised(code, expected):
    assert parse_language_code(code) == expected


@pytest.mark.parametrize("code", ["cz", "jp", "german", "", "d"])
def test_invalid_language_code_is_refused(code):
    with pytest.raises(InputError, match="not an ISO 639 language code"):
        parse_language_code(code)


def test_script_detection_follows_the_majority():
    assert is_unspaced(["彼はiPhoneを使う", "OK", "犬が走る"], "und")
    assert not is_unspaced(["a sign that says 寿司 in red"], "und")
    assert not is_unspaced(["개가 달린다", "a dog"], "ko")


def test_default_subword_size_scales_with_a_large_alphabet():
    characters = [chr(0x4E00 + index) for index in range(4500)]
    targets = ["".join(characters[start : start + 9]) for start in range(0, 4500, 9)] * 2
    sources = ["a dog runs"] * len(targets)
    tokenizer = SentencePieceTokenizer.from_corpus(
        sources, targets, build_settings({"preset": "cpu"}).subwords
    )
    assert len(tokenizer) == 4000 + (4500 + len(set("a dog runs")) - 256)
    assert UNKNOWN not in {token for tokens in tokenizer.encode(targets) for token in tokens}
    assert tokenizer.decode(tokenizer.encode(targets)) == targets

    assert (
        len(
            SentencePieceTokenizer.from_corpus(
                sources, targets, build_settings({"subwords.size": 4600}).subwords
            )
        )
        == 4600
    )
    with pytest.raises(InputError, match="must be at least 4513"):
        SentencePieceTokenizer.from_corpus(
            sources, targets, build_settings({"subwords.size": 4000}).subwords
        )


def test_word_vocabulary_needs_segmented_text():
    settings, sources = SubwordSettings(kind="words"), ["a dog runs"] * 2
    with pytest.raises(InputError, match="needs spaces between words"):
        SentencePieceTokenizer.from_corpus(sources, ["一只棕色的狗在海滩上奔跑。"] * 2, settings)
    tokenizer = SentencePieceTokenizer.from_corpus(sources, ["一只 狗 在 奔跑 。"] * 2, settings)
    assert len(tokenizer.encode(["狗 奔跑"])[0]) == 2
