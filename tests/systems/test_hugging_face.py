import json
import math
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from helpers import skip_or_fail
from mmtlab.corpus.parallel import Pair
from mmtlab.models.translator import pad_sequences
from mmtlab.systems.hugging_face import HuggingFaceSpec
from mmtlab.systems.settings import SystemOptions
from mmtlab.text.hugging_face import find_language_token
from mmtlab.utils.errors import InputError
from tiny_translators import save_tiny_translator, transformers

T5, EN_DE = "google-t5/t5-small", Pair("en", "de")
SOURCES = ["A dog.", "Two cats sit", "a", "The man runs.", "Hi <pad> you", "Go on"]
TARGETS = ["Ein Hund.", "Zwei", "", "Der Mann rennt.", "Hallo du", "Weiter so"]
# What each family's documentation has a user pass: a prefix, and the tokenizer's language codes.
LIBRARY_USAGE = {
    "t5": ("to German: ", None),
    "mt5": ("to German: ", None),
    "marian": ("", None),
    "marian_multilingual": (">>deu<< ", None),
    "nllb": ("", ("eng_Latn", "deu_Latn")),
    "m2m100": ("", ("en", "de")),
    "mbart50": ("", ("en_XX", "de_DE")),
    "mbart25": ("", ("en_XX", "de_DE")),
    "bart": ("", None),
    "umt5": ("to German: ", None),  # has no cached step
    "fsmt": ("", None),  # has no translator
}


class PlainTransformers:
    """The library alone, one sentence at a time."""

    def __init__(self, name, prefix, codes=None):
        self.network = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
        self.tokenizer = tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.prefix, self.options = prefix, {}
        if codes:
            tokenizer.src_lang, tokenizer.tgt_lang = codes
            get_id = getattr(tokenizer, "get_lang_id", tokenizer.convert_tokens_to_ids)
            is_mbart25 = type(tokenizer) is transformers.MBartTokenizer
            option = "decoder_start_token_id" if is_mbart25 else "forced_bos_token_id"
            self.options[option] = get_id(codes[1])

    def generate(self, source, beam, **options):
        inputs = self.tokenizer(self.prefix + source, return_tensors="pt")
        config = self.network.generation_config
        if not (config.max_length or config.max_new_tokens):
            options["max_new_tokens"] = 3 * inputs.input_ids.shape[1] + 10
        return self.network.generate(
            **inputs, num_beams=beam, return_dict_in_generate=True, **self.options, **options
        )

    def decode(self, output):
        texts = self.tokenizer.decode(output.sequences, skip_special_tokens=True)
        return [text.removeprefix("__de__").lstrip() for text in texts]  # M2M-100's language

    def translate(self, sources, beam):
        return [self.decode(self.generate(source, beam))[0] for source in sources]

    def score(self, sources, targets):
        return [-self.compute_loss(*pair) for pair in zip(sources, targets, strict=True)]

    @torch.no_grad()
    def compute_loss(self, source, target):
        inputs = self.tokenizer(self.prefix + source, text_target=target, return_tensors="pt")
        if self.network.config.model_type == "fsmt":  # which does not shift its labels
            inputs["decoder_input_ids"] = inputs.labels.roll(1)
            inputs["use_cache"] = False
        return self.network(**inputs).loss.item()


def load_system(name, pair=EN_DE, **options):
    return HuggingFaceSpec.from_name(name, pair, SystemOptions(**options)).load_system()


@pytest.fixture(scope="module")
def get_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")

    def save_once(family):
        if not (directory / family).exists():
            save_tiny_translator(family, directory / family, max_length=9, no_repeat_ngram_size=2)
        return str(directory / family)

    return save_once


MAIN_FAMILIES = ("t5", "marian", "nllb", "m2m100", "mbart50")
FAMILIES = [
    pytest.param(family, marks=() if family in MAIN_FAMILIES else pytest.mark.slow)
    for family in LIBRARY_USAGE
]


@pytest.mark.parametrize("family", FAMILIES)
def test_translations_and_scores_equal_the_library(family, get_model):
    system = load_system(name := get_model(family), beam=3)
    plain = PlainTransformers(name, *LIBRARY_USAGE[family])
    assert (system.translator is None) == (family == "fsmt")
    n_best_lists = system.search_n_best(SOURCES, None, 3)
    for source, n_best in zip(SOURCES, n_best_lists, strict=True):
        output = plain.generate(source, 3, num_return_sequences=3, output_scores=True)
        assert [x.text.lstrip() for x in n_best] == plain.decode(output)
        assert [x.score for x in n_best] == pytest.approx(output.sequences_scores, abs=1e-4)
    assert len({x.text for n_best in n_best_lists for x in n_best}) > 3
    assert system.translate(["", *SOURCES], None) == ["", *(x[0].text for x in n_best_lists)]
    expected = plain.score(SOURCES, TARGETS)
    assert system.score(SOURCES, TARGETS, None) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_teacher_forcing_equals_the_library_loss(family, get_model):
    system = load_system(get_model(family))
    tokenizer, special_tokens = system.tokenizer, system.tokenizer.special_tokens
    targets = list(map(special_tokens.wrap_target, tokenizer.encode_targets(TARGETS)))
    source, target = (
        pad_sequences(ids, special_tokens.pad_id) for ids in (tokenizer.encode(SOURCES), targets)
    )
    rows = system.translator.compute_log_probabilities(source, None, target)
    means = [row[: len(ids) - 1].mean().item() for row, ids in zip(rows, targets, strict=True)]
    assert means == pytest.approx(system.score(SOURCES, TARGETS, None), abs=1e-4)


GENERATION_OPTIONS = {
    "length_penalty": [0.0, 0.6, 1.0, 2.0],
    "early_stopping": [False, True, "never"],
    "max_length": [3, 8, 14],
    "min_length": [0, 0, 3],
    "no_repeat_ngram_size": [0, 2],
    "repetition_penalty": [1.0, 1.5],
    "forced_eos_token_id": [None, 0],
    "renormalize_logits": [False, True],
    "bad_words_ids": [None, [[57], [5, 6]]],
}


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 24))]
)
def test_search_follows_the_generation_config(seed, tmp_path):
    generator, beam = random.Random(seed), (1, 2, 4, 5)[seed % 4]
    options = {key: generator.choice(values) for key, values in GENERATION_OPTIONS.items()}
    name = save_tiny_translator("marian", tmp_path, seed, num_beams=4, **options)
    plain = PlainTransformers(name, "")
    n_best_lists = load_system(name, beam=beam).search_n_best(SOURCES, None, 1)
    for source, [result] in zip(SOURCES, n_best_lists, strict=True):
        output = plain.generate(source, beam, output_scores=True)
        assert [result.text] == plain.decode(output)
        if beam > 1:
            assert [result.score] == pytest.approx(output.sequences_scores, abs=1e-4)


def test_default_length_limit_depends_on_the_sentence_alone(tmp_path):
    name = save_tiny_translator("marian", tmp_path, suppress_tokens=[0, 1, 2])
    short, long = load_system(name, beam=2).translate(sources := ["a", "Go on"], None)
    assert [short, long] == PlainTransformers(name, "").translate(sources, 2)
    assert len(short) < len(long)


def test_concurrent_batches_give_each_sentence_its_own_translation(get_model, monkeypatch):
    system = load_system(get_model("marian"))
    alone = [system.translate([source], None)[0] for source in SOURCES]
    monkeypatch.setattr("mmtlab.decoding.translate._TOKENS_PER_BATCH", {"cpu": 400})
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    assert system.translate(["", *SOURCES], None) == ["", *alone]


def test_score_is_bitwise_independent_of_the_batch(get_model):
    system = load_system(get_model("t5"))
    alone = [system.score([s], [t], None)[0] for s, t in zip(SOURCES, TARGETS, strict=True)]
    scores = system.score([" ", *SOURCES[::-1] * 2], ["Ja", *TARGETS[::-1] * 2], None)
    assert math.isnan(scores[0])
    assert scores[1:] == alone[::-1] * 2


@pytest.mark.parametrize(
    ("code", "token"),
    [
        *{"de": "deu_Latn", "deu": "deu_Latn", "ger": "deu_Latn", "hi": "hin_Deva"}.items(),
        *{"ar": "arb_Arab", "ne": "npi_Deva", "sw": "swh_Latn", "tl": "tgl_Latn"}.items(),
        *{"no": "nob_Latn", "lv": "lvs_Latn", "yue": "yue_Hant", "zho_Hant": "zho_Hant"}.items(),
    ],
)
def test_iso_code_maps_to_the_nllb_code(code, token):
    tokens = transformers.models.nllb.tokenization_nllb.FAIRSEQ_LANGUAGE_CODES
    assert find_language_token("nllb", code, tokens) == token


@pytest.mark.parametrize(
    ("family", "pair", "message"),
    [
        ("t5", "en-hi", "lists no task for en-hi, only en-de"),
        ("marian", "de-en", "translates en-de. This needs de-en"),
        ("marian_multilingual", "en-fr", "has no language fr"),
        ("nllb", "en-zh", "several codes for the language zh: zho_Hans, zho_Hant"),
        *((family, "tlh-de", "has no language tlh") for family in ("nllb", "m2m100", "mbart50")),
    ],
)
def test_unsupported_language_is_refused(family, pair, message, get_model):
    with pytest.raises(InputError, match=message):
        HuggingFaceSpec.from_name(get_model(family), Pair.parse(pair), SystemOptions())


def test_prefix_and_codes_override_the_pair_and_change_the_key(get_model):
    def create_spec(family, **options):
        return HuggingFaceSpec.from_name(get_model(family), EN_DE, SystemOptions(**options))

    specs = [
        create_spec("nllb", codes=("eng_Latn", "zho_Hant")),
        create_spec("t5", prefix="Say:"),
        *(create_spec(family, beam=beam) for family in ("nllb", "t5") for beam in (1, 2)),
    ]
    assert specs[0].prompt.language_tokens == ("eng_Latn", "zho_Hant")
    assert specs[1].prompt.prefix == "Say: "
    assert len({spec.key for spec in specs}) == len(specs)


def test_reversed_language_pair_is_refused_before_download():
    with pytest.raises(InputError, match="translates hi-en"):
        HuggingFaceSpec.from_name("Helsinki-NLP/opus-mt-hi-en", Pair("en", "hi"), SystemOptions())


def test_too_long_text_is_refused(get_model):
    system = load_system(get_model("marian"))
    with pytest.raises(InputError, match=r"A source has 202 tokens, and the limit .* is 128"):
        system.translate(["a" * 200], None)
    with pytest.raises(InputError, match="A target has 202 tokens"):
        system.score(["a"], ["a" * 200], None)


@pytest.fixture
def t5_copy(get_model, tmp_path):
    return shutil.copytree(get_model("t5"), tmp_path / "model")


def edit_config(directory, **values):
    file = directory / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def remove_decoder_weights(directory):
    weights = load_file(file := directory / "model.safetensors")
    save_file({k: v.clone() for k, v in weights.items() if not k.startswith("decoder")}, file)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: (x / "model.safetensors").unlink(), "needs config.json, and model.safetensors"),
        (lambda x: (x / "tokenizer.json").unlink(), "lacks its tokenizer's files"),
        (remove_decoder_weights, r"lacks \d+ of a translation model's weights"),
        (
            lambda x: edit_config(x, model_type="gpt2", is_encoder_decoder=False),
            "gpt2, is not an encoder-decoder",
        ),
    ],
)
def test_unusable_model_is_refused(damage, message, t5_copy):
    damage(t5_copy)
    with pytest.raises(InputError, match=message):
        load_system(str(t5_copy))


def test_remote_code_never_runs(t5_copy):
    (t5_copy / "custom.py").write_text(f"open({str(t5_copy / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModelForSeq2SeqLM": "custom.Model"}
    edit_config(t5_copy, model_type="custom", auto_map=classes)
    with pytest.raises(InputError, match="custom code"):
        load_system(str(t5_copy))
    assert not (t5_copy / "ran").exists()


def test_pytorch_weights_file_loads(t5_copy, get_model):
    torch.save(load_file(t5_copy / "model.safetensors"), t5_copy / "pytorch_model.bin")
    (t5_copy / "model.safetensors").unlink()
    expected = load_system(get_model("t5")).translate(SOURCES, None)
    assert load_system(str(t5_copy)).translate(SOURCES, None) == expected


@pytest.mark.slow
def test_t5_small_equals_the_library():
    try:
        system = load_system(T5)
    except InputError as error:
        skip_or_fail(str(error))
    plain = PlainTransformers(T5, "translate English to German: ")
    sources = ["The woman is in a big house.", "A dog.", "Two men in hats play chess in a park."]
    long, short, _ = translations = system.translate(sources, None)
    assert ("Frau" in long, "Haus" in long, "Hund" in short) == (True, True, True)
    assert translations == plain.translate(sources, 4)
    scores = system.score(sources, translations, None)
    assert scores == pytest.approx(plain.score(sources, translations), abs=1e-5)
    assert system.score(sources[1:2], [short], None) == scores[1:2]
    with pytest.raises(InputError, match="lists no task for en-hi"):
        HuggingFaceSpec.from_name(T5, Pair("en", "hi"), SystemOptions())
