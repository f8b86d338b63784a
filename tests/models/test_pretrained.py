"""The architecture `pretrained`, against plain `transformers` and PEFT."""

import copy
import itertools

import pytest
import torch
from torch import nn

from mmtlab.corpus.parallel import Pair
from mmtlab.decoding.translate import EnsembleMember, translate_tokens
from mmtlab.models.architectures.factory import build_translator, describe_incompatibility
from mmtlab.models.base_model import load_base_tokenizer, resolve_base_model
from mmtlab.models.fusion.registry import find_variant, list_variant_names
from mmtlab.models.ops import frozen_loss, interleaved_attention, sparse_feed_forward
from mmtlab.models.spec import ModelSettings, ModelSpec
from mmtlab.models.translator import pad_sequences
from mmtlab.models.weights import load_translator, read_weights, save_weights
from mmtlab.training.batches import Examples
from mmtlab.training.objective import compute_objective
from mmtlab.training.settings import TrainingSettings
from mmtlab.utils.errors import InputError
from mmtlab.vision.feature_spec import Features
from tiny_translators import save_tiny_translator, transformers

peft = pytest.importorskip("peft")

SOURCES = ["A dog runs.", "Two men", "A girl is on a swing."]
TARGETS = ["Ein Hund rennt.", "Zwei Leute sitzen da", "Ein Kind."]
TUNINGS = ("adapters", "lora", "full")
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    directory = tmp_path_factory.mktemp("translators")
    # Without the last two, a random T5 writes nothing, or repeats one token.
    options = {"max_new_tokens": 12, "suppress_tokens": [0, 1, 2], "no_repeat_ngram_size": 1}
    return {
        family: save_tiny_translator(family, directory / family, **options)
        for family in ("t5", "marian", "nllb")
    }


def create_model(name, tuning, variant="text", image_shape=(), dropout=0.0):
    settings = ModelSettings(
        architecture="pretrained", pretrained=name, tuning=tuning, lora_rank=4, dropout=dropout
    )
    base_model = resolve_base_model(settings, Pair("en", "de"))
    tokenizer = load_base_tokenizer(base_model)
    size = len(tokenizer)
    spec = ModelSpec(variant, settings, size, size, image_shape, base_model=base_model)
    torch.manual_seed(0)
    model = build_translator(spec, tokenizer.special_tokens)
    model.initialise_weights()
    return model, tokenizer


def perturb_trained_weights(model):
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(0.05 * torch.randn_like(weight))


def create_batch(tokenizer, features=None):
    sources, targets = tokenizer.encode(SOURCES), tokenizer.encode_targets(TARGETS)
    examples = Examples(sources, targets, features, tokenizer.special_tokens)
    return examples.create_batch([0, 1, 2], CPU)


def translate_sources(model, tokenizer, features=None):
    member = EnsembleMember(model.eval(), features)
    return tokenizer.decode(translate_tokens([member], tokenizer.encode(SOURCES), 3))


def load_plain_model(name):
    """Return the library's network, and its inputs with labels."""
    codes = {"src_lang": "eng_Latn", "tgt_lang": "deu_Latn"} if name.endswith("nllb") else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **codes)
    sources = [("to German: " if name.endswith("t5") else "") + source for source in SOURCES]
    inputs = tokenizer(sources, text_target=TARGETS, padding=True, return_tensors="pt")
    inputs["labels"][inputs["labels"] == tokenizer.pad_token_id] = -100
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(name), tokenizer, inputs


def add_plain_adapters(network):
    """Attach an adapter to each block's last projection by a hook, and return their count."""
    network.requires_grad_(False)
    names = (".o", ".wo", ".out_proj", ".fc2")
    layers = [module for name, module in network.named_modules() if name.endswith(names)]
    for layer in layers:
        layer.down, layer.up = nn.Linear(16, 2), nn.Linear(2, 16)
        layer.register_forward_hook(lambda x, _, h: h + x.up(x.down(h).relu()))
    return len(layers)


@pytest.mark.parametrize("family", ["t5", "marian", "nllb"])
def test_an_untrained_model_translates_as_its_base_model(names, family):
    network, plain_tokenizer, inputs = load_plain_model(names[family])
    options = {"forced_bos_token_id": int(inputs["labels"][0, 0])} if family == "nllb" else {}
    tokens = network.generate(
        inputs["input_ids"], attention_mask=inputs["attention_mask"], num_beams=3, **options
    )
    expected = plain_tokenizer.batch_decode(tokens, skip_special_tokens=True)
    assert any(expected)
    for tuning in TUNINGS:
        assert translate_sources(*create_model(names[family], tuning, dropout=0.3)) == expected


@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("family", ["t5", "marian", "nllb"])
def test_loss_and_gradients_equal_those_of_the_libraries(names, family, tuning):
    model, tokenizer = create_model(names[family], tuning)
    perturb_trained_weights(model)
    trained = {name: x for name, x in model.network.named_parameters() if x.requires_grad}
    network, _, inputs = load_plain_model(names[family])
    if tuning == "adapters":
        assert add_plain_adapters(network) == 2 * 2 + 2 * 3
    elif tuning == "lora":
        config = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear")
        network = peft.get_peft_model(network, config).base_model.model
    expected_trained = {name: x for name, x in network.named_parameters() if x.requires_grad}
    assert trained.keys() == expected_trained.keys()
    network.load_state_dict(trained, strict=False)
    expected = network.eval()(**inputs).loss * (inputs["labels"] != -100).sum()
    expected.backward()

    settings = TrainingSettings(label_smoothing=0.0)
    loss, _ = compute_objective(model.train(), create_batch(tokenizer), settings)
    loss.backward()
    torch.testing.assert_close(loss, expected)
    for name, weight in expected_trained.items():
        torch.testing.assert_close(trained[name].grad, weight.grad, rtol=1e-3, atol=1e-3)


def assert_training_matches_library(model, tokenizer):
    """Compare with the library's own forward pass through the same modules."""
    batch, network = create_batch(tokenizer), model.network
    labels = batch.target[:, 1:].masked_fill(batch.target[:, 1:] == 0, -100)
    expected = network(batch.source, batch.source != 0, labels=labels, use_cache=False).loss
    expected = expected * (labels != -100).sum()
    loss, _ = compute_objective(model, batch, TrainingSettings(label_smoothing=0.0))
    assert len(model._fused_stacks) == 2
    torch.testing.assert_close(loss, expected)
    trained = [x for x in network.parameters() if x.requires_grad]
    gradients, expected_gradients = (torch.autograd.grad(x, trained) for x in (loss, expected))
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("max_density", [0.0, 1.0], ids=["dense", "sparse"])
@pytest.mark.parametrize("is_training", [False, True])
def test_fused_t5_equals_the_library_with_dropout(names, monkeypatch, max_density, is_training):
    def create_mask(reference, shape, rate):  # constant, so that it suits any layout
        return reference.new_full(tuple(shape), 1 - rate)

    monkeypatch.setattr(sparse_feed_forward, "_MAX_DENSITY", max_density)
    monkeypatch.setattr(frozen_loss, "_MAX_BLOCK_CLASSES", 7)
    monkeypatch.setattr("mmtlab.models.ops.dropout.create_dropout_mask", create_mask)
    monkeypatch.setattr(interleaved_attention, "create_dropout_mask", create_mask)
    monkeypatch.setattr(nn.functional, "dropout", lambda x, p, training: x * (1 - p * training))
    model, tokenizer = create_model(names["t5"], "adapters", dropout=0.25)
    for stack in (model.network, model.network.encoder, model.network.decoder):
        stack.set_attn_implementation("eager")  # SDPA does not call `dropout`
    perturb_trained_weights(model)
    assert_training_matches_library(model.train(is_training), tokenizer)


def test_fused_t5_follows_a_replaced_frozen_weight(names):
    model, tokenizer = create_model(names["t5"], "adapters")
    model = copy.deepcopy(model)  # other tests share the frozen weights
    assert_training_matches_library(model, tokenizer)
    model.network.encoder.block[0].layer[1].layer_norm.weight.mul_(2)
    assert_training_matches_library(model, tokenizer)


@pytest.mark.parametrize("tuning", TUNINGS)
def test_a_weights_file_has_each_trained_weight_once(names, tuning, tmp_path):
    model, tokenizer = create_model(names["marian"], tuning)
    untrained = translate_sources(model, tokenizer)
    perturb_trained_weights(model)
    save_weights(model, file := tmp_path / "weights")
    trained = {name for name, x in model.named_parameters() if x.requires_grad}
    assert read_weights(file).keys() == trained | {"image_mean", "image_scale"}
    loaded = load_translator(model.spec, tokenizer.special_tokens, file)
    assert translate_sources(loaded, tokenizer) == translate_sources(model, tokenizer) != untrained
    assert translate_sources(*create_model(names["marian"], tuning)) == untrained


@pytest.mark.parametrize("tuning", ["adapters", "lora"])
def test_the_base_translator_has_no_adapters_and_shares_the_frozen_weights(names, tuning):
    model, tokenizer = create_model(names["t5"], tuning, dropout=0.5)
    expected = translate_sources(model, tokenizer)
    perturb_trained_weights(model)
    base = model.train().get_base_translator()
    assert not any(module.training for module in base.modules())
    assert all(module.training for module in model.modules())
    assert set(base.parameters()) == {x for x in model.parameters() if not x.requires_grad}
    assert translate_sources(base, tokenizer) == expected != translate_sources(model, tokenizer)
    copied = copy.deepcopy(model).to(torch.bfloat16)
    assert {x.dtype for x in copied.get_base_translator().parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("family", ["t5", "marian"])
def test_dropout_applies_in_training_only(names, family):
    model, tokenizer = create_model(names[family], "adapters", dropout=0.3)
    source = pad_sequences(tokenizer.encode(SOURCES), tokenizer.special_tokens.pad_id)
    assert not torch.equal(*(model.train()(source, None, source) for _ in range(2)))
    assert torch.equal(*(model.eval()(source, None, source) for _ in range(2)))


@pytest.mark.parametrize(
    "variant",
    [
        name
        for name in list_variant_names()
        if find_variant(name).is_built_in
        and find_variant(name).features
        and not find_variant(name).changes_objective
        and not describe_incompatibility(name, "transformer")
    ],
)
def test_each_transformer_fusion_gets_gradients_and_decodes_as_it_trains(names, variant):
    kind = find_variant(variant).features
    features = torch.rand(3, *(() if kind is Features.POOLED else (2,)), 6).half()
    if kind is Features.CATEGORIES:
        features[..., :2] = torch.tensor([[0, 2], [3, 4]])
    model, tokenizer = create_model(names["t5"], "adapters", variant, tuple(features.shape[1:]))
    batch = create_batch(tokenizer, features.numpy())
    compute_objective(model.eval(), batch, TrainingSettings())[0].backward()
    fusion_weights = [*model.fusion.parameters(), *model.narrow.parameters()]
    assert fusion_weights
    assert all(weight.grad.any() for weight in fusion_weights)
    with torch.no_grad():
        expected = model.compute_logits(model(batch.source, features, batch.target[:, :3]))
        state = model.encode_source(batch.source, features)
        for position in range(3):
            logits, state = model.decode_step(state, batch.target[:, position, None])
            torch.testing.assert_close(logits[:, 0], expected[:, position], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("family", ["t5", "marian", "nllb"])
def test_word_spans_skip_the_source_prefix(names, family):
    _, tokenizer = create_model(names[family], "adapters")
    [ids], words = tokenizer.encode(["Two dogs run."]), ["Two", "dogs", "run."]
    counts = tokenizer.count_word_tokens(words)
    bounds = itertools.accumulate(counts, initial=tokenizer.source_prefix_length)
    spans = [ids[start:stop] for start, stop in itertools.pairwise(bounds)]
    assert [text.strip() for text in tokenizer.decode(spans)] == words


@pytest.mark.parametrize(("family", "limit"), [("marian", 126), ("t5", 512)])
def test_a_source_past_the_last_position_is_refused(names, family, limit):
    model, tokenizer = create_model(names[family], "adapters")
    with pytest.raises(InputError, match=f"tokens, and the pretrained model's limit is {limit}"):
        translate_tokens([EnsembleMember(model, None)], tokenizer.encode(["a" * limit]), 1)


def test_a_changed_or_missing_base_model_is_refused(tmp_path):
    name = save_tiny_translator("t5", tmp_path / "base")
    model, tokenizer = create_model(name, "adapters")
    save_weights(model, file := tmp_path / "weights")
    save_tiny_translator("t5", tmp_path / "base", seed=1)
    with pytest.raises(InputError, match="has other weights than those"):
        load_translator(model.spec, tokenizer.special_tokens, file)
    (tmp_path / "base" / "generation_config.json").write_text("{}")
    with pytest.raises(InputError, match="has another config or tokenizer"):
        load_translator(model.spec, tokenizer.special_tokens, file)
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(InputError, match="restore the base model at that path"):
        load_translator(model.spec, tokenizer.special_tokens, file)
