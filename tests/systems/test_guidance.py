import math
import random
from unittest.mock import Mock

import PIL.Image
import pytest
import torch

from bundles import write_image_bundle
from helpers import END, START, create_small_model, generate_features, generate_sentences
from image_text_scorers import save_tiny_scorer
from mmtlab.decoding.alternatives import Alternative, search_alternatives
from mmtlab.decoding.bundle import Bundle
from mmtlab.decoding.feature_extractor import ImageInputs
from mmtlab.decoding.translate import EnsembleMember, translate_tokens
from mmtlab.serving.batching import ServedModel
from mmtlab.studies.systems import resolve_system, resolve_systems
from mmtlab.systems.candidates import (
    MAX_REPLACEMENT_COUNT,
    select_replacements,
    shortlist_alternatives,
)
from mmtlab.systems.protocols import create_images
from mmtlab.systems.settings import SystemOptions
from mmtlab.utils.errors import InputError
from mmtlab.utils.hardware import has_onednn
from mmtlab.vision import siglip_text
from mmtlab.vision.image_text import ImageTextModel, resolve_image_text_spec
from mmtlab.vision.quantisation import QuantisedLinear, quantise_linear_layers
from tiny_translators import save_tiny_translator, transformers

SOURCES = ["A dog runs.", "Two cats", "Go on now please"]


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return save_tiny_scorer(tmp_path_factory.mktemp("scorer"))


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    directory = tmp_path_factory.mktemp("translator")
    return "hf:" + save_tiny_translator("marian", directory, max_new_tokens=12)


@pytest.fixture(scope="module")
def image_files(tmp_path_factory):
    directory, generator = tmp_path_factory.mktemp("images"), random.Random(0)
    for index in range(len(SOURCES)):
        PIL.Image.frombytes("RGB", (8, 8), generator.randbytes(192)).save(
            directory / f"{index}.png"
        )
    return sorted(directory.iterdir())


def load_system(argument, **options):
    return resolve_system(argument, SystemOptions.parse(**options)).spec.load_system()


def wrap_images(files):
    return create_images(ImageInputs(files))


def compute_library_logit(name, file, text, padding="max_length"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(text, padding=padding, truncation=True, max_length=96, return_tensors="pt")
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    pixels = processor(images=PIL.Image.open(file), return_tensors="pt")
    network = transformers.AutoModel.from_pretrained(name)
    return network(input_ids=tokens.input_ids, **pixels).logits_per_image.item()


@torch.no_grad()
def compute_next_log_probabilities(members, row, source, tokens):
    """Return (len(tokens) + 1, vocabulary) by teacher forcing, with no decoding state."""
    inputs = torch.tensor([source]), torch.tensor([[START, *tokens]])
    logits = [
        x.model.compute_logits(x.model(inputs[0], x.get_feature_batch([row]), inputs[1]))
        for x in members
    ]
    return torch.cat(logits).softmax(-1).mean(0).log()


@pytest.mark.parametrize(
    "variants", [["text", "hierattn"], ["img_d in an LSTM"], ["gated in a Transformer, norm after"]]
)
def test_alternatives_branch_for_one_or_two_tokens_and_continue_greedily(variants):
    models = [create_small_model(variant, seed).eval() for seed, variant in enumerate(variants)]
    for model in models:
        model.get_output_layer()[1].detach()[END] += 1
    sources = [*generate_sentences(2, seed=1, longest=4), []]
    members = [EnsembleMember(model, generate_features(model, len(sources))) for model in models]
    results = [
        [Alternative(list(map(int, text.split())), total) for text, total in row]
        for row in search_alternatives(
            members,
            sources,
            3,
            lambda rows: [" ".join(map(str, tokens)) for tokens in rows],
            lambda texts: [list(map(int, text.split())) for text in texts],
        )
    ]
    fork_count = 0
    assert results[-1] == []
    for row, best in enumerate(translate_tokens(members, sources[:-1], 3)):
        assert results[row][0].text == best
        assert len({tuple(x.text) for x in results[row]}) == len(results[row]) > 1
        for rank, (tokens, log_probability) in enumerate(results[row]):
            steps = compute_next_log_probabilities(members, row, sources[row], tokens)
            targets = [*tokens, END]
            expected = steps[range(len(targets)), targets].sum().item()
            assert log_probability == pytest.approx(expected, abs=1e-3)
            if rank:
                branch = next(i for i, x in enumerate([*best, END]) if x != targets[i])
                greedy = (steps[:, END:].argmax(1) + END).tolist()
                assert greedy[branch + 2 :] == targets[branch + 2 :]
                fork_count += greedy[branch + 1] != targets[branch + 1]
    assert fork_count or not any(row[0].text for row in results[:-1])


def test_selection_keeps_replaced_content_words():
    texts = [
        "Die Wand ist hoch.",
        "Die Wand ist hoch!",  # punctuation
        "Die Wand ist wirklich hoch.",  # an insertion
        "Die Wall ist hoch.",  # a copy from the source
        "Die Wand war hoch.",  # a function word, which is selected last
        "Die Mauer ist hoch.",
        "Die Mauern ist hoch.",  # an inflection of an earlier word
        "Die Fassade ist hoch.",
        "Le mur est haut.",  # another sentence
    ]
    alternatives = [Alternative(text, -0.5 * index) for index, text in enumerate(texts)]
    selected = select_replacements("The wall is high.", alternatives, "war".__eq__)
    assert [x.alternative.text for x in selected] == [texts[index] for index in (5, 7, 4)]
    assert (selected[0].new_words, selected[0].old_words) == (["mauer"], ["wand"])
    many = [Alternative(f"{index}word", -index) for index in range(100)]
    selected = select_replacements("", many, "".__eq__)
    assert [x.alternative for x in selected] == many[1 : MAX_REPLACEMENT_COUNT + 1]


class FixedWordScorer:
    """Has each word's logit, and its similarity to the source."""

    def __init__(self, **scores):
        self.scores = scores

    def is_function_word(self, word):
        return len(word) < 4

    def compute_logits(self, images, texts, approximate):
        return [self.scores[text][0] for text in texts]

    def compute_similarities(self, words, others):
        assert others == ["wall"]
        return [self.scores[word][1] for word in words]


def test_shortlist_prefers_depicted_words_that_resemble_the_source():
    scorer = FixedWordScorer(
        wand=(-8, 0.9), seite=(-9, 0.9), fassade=(-7, 0.8), wiese=(-4, 0.8), mauer=(-4, 0.9)
    )
    alternatives = [Alternative(f"Die {x}", -index) for index, x in enumerate(scorer.scores)]

    def shortlist_words(image, count):
        shortlist = shortlist_alternatives(scorer, "The wall", alternatives, image, count)
        return [x.text[4:] for x in shortlist]

    assert shortlist_words("image", 10) == ["wand", "mauer", "wiese", "fassade"]
    assert shortlist_words("image", 2) == ["wand", "mauer"]
    assert shortlist_words(None, 10) == ["wand"]


@pytest.mark.skipif(not has_onednn(torch.device("cpu"), torch.float32), reason="needs oneDNN")
@torch.no_grad()
def test_quantised_layers_match_float32_in_any_batch():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(256, 320), torch.nn.Linear(320, 8))
    layers[0].weight[0] = 1  # with a constant input row, the largest possible products
    inputs = torch.randn(2, 3, 256) * torch.tensor([0.0, 1.0, 1000.0])[:, None]
    inputs[0, 1] = 1
    expected = layers[0](inputs)
    quantise_linear_layers(layers)
    assert list(map(type, layers)) == [QuantisedLinear, torch.nn.Linear]
    result = layers[0](inputs)
    assert ((result - expected).norm(dim=-1) <= 0.02 * expected.norm(dim=-1)).all()
    assert torch.equal(layers[0](inputs[1, 1:2]), result[1, 1:2])


@pytest.mark.parametrize(("fraction", "texts"), [(1.0, ["hund", "a", "katzen"]), (0.125, ["hund"])])
@torch.no_grad()
def test_approximate_encoder_equals_the_library_if_no_constant_differs(
    fraction, texts, monkeypatch
):
    """Either every position is computed, or the only text is the calibration text."""
    monkeypatch.setattr(siglip_text, "_COMPUTED_PADDING_FRACTION", fraction)
    config = transformers.SiglipTextConfig(
        vocab_size=128, hidden_size=8, intermediate_size=8, num_attention_heads=2
    )
    config.num_hidden_layers = 3
    model = transformers.SiglipTextModel(config).eval()
    token_ids = [list(text.encode()) for text in texts]
    expected = model(torch.tensor([ids + [1] * (16 - len(ids)) for ids in token_ids]))
    encoder = siglip_text.ApproximateTextEncoder(model, 1, 16, token_ids[:1])
    torch.testing.assert_close(
        encoder.embed_texts(token_ids), expected.pooler_output, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("model_type", ["siglip", "clip"])
def test_logits_equal_the_library(model_type, image_files, tmp_path):
    name, texts = save_tiny_scorer(tmp_path, model_type), ["ein hund", "zwei katzen " * 9, "a"]
    padding = "max_length" if model_type == "siglip" else False
    expected = [
        compute_library_logit(name, *row, padding) for row in zip(image_files, texts, strict=True)
    ]
    logits = ImageTextModel(resolve_image_text_spec(name)).compute_logits(image_files, texts)
    assert logits == pytest.approx(expected, abs=0.05)  # image embeddings are float16


def test_only_image_files_are_cached(scorer, image_files, tmp_path, monkeypatch):
    monkeypatch.setenv("MMTLAB_CACHE", str(tmp_path))
    spec = resolve_image_text_spec(scorer)
    uploaded = ImageTextModel(spec).embed_images([file.read_bytes() for file in image_files])
    assert not list(tmp_path.iterdir())
    ImageTextModel(spec).embed_images(image_files)
    monkeypatch.delattr(ImageTextModel, "_embed_image")
    assert torch.equal(ImageTextModel(spec).embed_images(image_files[::-1]), uploaded.flip(0))


def test_score_is_the_ranking_rule(translator, scorer, image_files):
    base, guided = (
        load_system(translator),
        load_system(translator, guidance=scorer, guidance_weight=3),
    )
    [mean] = base.score(["A dog runs."], ["Ein Hund"], None)
    logit = compute_library_logit(scorer, image_files[0], "ein hund")
    token_count = len("▁Ein▁Hund") + 1
    [score] = guided.score(["A dog runs."], ["Ein Hund"], wrap_images(image_files[:1]))
    assert score == pytest.approx((mean * token_count + 3 * logit) / 3, abs=0.05)


@pytest.mark.slow
def test_guided_ensemble_ranks_by_its_score(scorer, image_files, tmp_path):
    bundles = [str(write_image_bundle(tmp_path))] * 2
    guided, images = load_system(bundles, guidance=scorer), wrap_images(image_files[:1])
    [n_best] = guided.search_n_best(["a circle"], images, 3)
    scores = guided.score(
        ["a circle"] * len(n_best), [x.text for x in n_best], images * len(n_best)
    )
    assert scores[0] == pytest.approx(n_best[0].score, abs=0.01)
    assert math.isnan(guided.score([""], ["kreis"], images)[0])


class FixedAlternatives:
    def search_alternatives(self, sources, images):
        words = ["hut", "kran", "mauer", "brille", "fell"]
        return [[Alternative(word, -0.1 * n) for n, word in enumerate(words)] for _ in sources]


def test_each_image_selects_its_best_candidate(translator, scorer, image_files):
    guided = load_system(translator, guidance=scorer)
    guided = type(guided)(FixedAlternatives(), guided.scorer, guided.weight)
    [alternatives] = FixedAlternatives().search_alternatives(["x"], None)
    expected = [
        max(alternatives, key=lambda x: x[1] + 2 * compute_library_logit(scorer, file, x[0])).text
        for file in image_files[:2]
    ]
    assert expected != ["hut", "hut"]
    images = wrap_images([*image_files[:2], None])
    assert guided.translate(SOURCES, images) == [*expected, "hut"]


def test_weight_zero_gives_the_unguided_translation(translator, scorer, image_files):
    guided = load_system(translator, guidance=scorer, guidance_weight=0)
    expected = load_system(translator).translate(SOURCES, None)
    assert guided.translate(SOURCES, wrap_images(image_files)) == expected


def test_key_covers_the_model_and_weight(translator, scorer, tmp_path):
    other = save_tiny_scorer(tmp_path, "clip")
    options = [(None, None), (scorer, None), (scorer, 1), (other, None)]
    specs = [
        resolve_system(translator, SystemOptions(guidance=name, guidance_weight=weight)).spec
        for name, weight in options
    ]
    assert len({spec.key for spec in specs}) == len(options)


def test_invalid_input_is_refused(translator, scorer, tmp_path):
    (file := tmp_path / "own.py").write_text(
        "class Own:\n def translate(self, sources, images): ..."
    )
    for argument, options, message in [
        (translator, {"guidance_weight": 1}, "--guidance-weight needs --guidance"),
        (translator, {"guidance": scorer, "guidance_weight": -1}, "guidance_weight"),
        (translator, {"guidance": scorer, "guidance_weight": math.nan}, "guidance_weight"),
        (translator, {"guidance": translator[3:]}, "needs an image-text model"),
        (translator, {"guidance": translator}, "has type marian"),
        (translator, {"guidance": ""}, "needs the name or directory"),
        (f"{file}:Own", {"guidance": scorer}, "does not apply"),
    ]:
        with pytest.raises(InputError, match=message):
            load_system(argument, **options)
    guided = load_system(translator, guidance=scorer)
    with pytest.raises(InputError, match="needs image files"):
        guided.translate(SOURCES, None)
    with pytest.raises(InputError, match="Cannot read the image"):
        guided.translate(["A dog"], wrap_images([b"text"]))


def test_guided_systems_have_their_unguided_baseline(translator, scorer):
    guided, unguided = resolve_systems(translator, SystemOptions(guidance=scorer))
    assert (guided.name, guided.baseline) == (f"{unguided.name}+guidance", unguided.name)
    assert (guided.spec.reads_images, unguided.spec.reads_images) == (True, False)


def test_commands_and_server_apply_guidance(mmtlab, translator, scorer, image_files, tmp_path):
    (tmp_path / "sources").write_text(SOURCES[0])
    (tmp_path / "names").write_text(image_files[0].name)
    options = SystemOptions(guidance=scorer)
    guided = resolve_system(translator, options).spec.load_system()
    [[expected]] = guided.search_n_best(SOURCES[:1], wrap_images(image_files[:1]), 1)
    arguments = ["translate", translator, "--guidance", scorer, "--input", tmp_path / "sources"]
    images = ["--images", image_files[0].parent, "--image-list", tmp_path / "names"]
    assert (
        mmtlab(*arguments, *images, "--n-best 1") == f"1\t{expected.score:.4f}\t{expected.text}\n"
    )
    for flag in ("", "--missing-images blank"):
        assert "--guidance needs images" in mmtlab(*arguments, flag, status=2)
    served = ServedModel.load([translator], options)
    assert served.requires_images
    assert served.translate_uploads(SOURCES[:1], [image_files[0].read_bytes()]) == [expected.text]


def test_server_loads_a_guided_bundles_backbone_at_start(scorer, tmp_path, monkeypatch):
    bundle = write_image_bundle(tmp_path)
    monkeypatch.setattr(Bundle, "load_backbones", load_backbones := Mock())
    ServedModel.load([str(bundle)], SystemOptions(guidance=scorer))
    load_backbones.assert_called_once_with()
