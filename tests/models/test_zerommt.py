"""`zerommt`, against its equations on the library's own networks."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import reference
from mmtlab.corpus.parallel import Pair
from mmtlab.models.architectures.factory import build_translator, check_buildable
from mmtlab.models.base_model import load_base_tokenizer, resolve_base_model
from mmtlab.models.spec import ModelSettings, ModelSpec
from mmtlab.training.batches import Examples
from mmtlab.training.objective import compute_objective
from mmtlab.training.process_group import SINGLE_PROCESS
from mmtlab.training.settings import TrainingSettings
from mmtlab.training.train_state import TrainState
from mmtlab.utils.errors import InputError
from tiny_translators import save_tiny_translator, transformers

SOURCES = ["A dog runs.", "Two men", "One girl is on a swing"]
TARGETS = ["Ein Hund rennt.", "Zwei Leute sitzen da", "Ein Kind."]
ROWS = [0, 1, 2]


@pytest.fixture(scope="module", params=["t5", "marian"])
def base_name(request, tmp_path_factory):
    return save_tiny_translator(request.param, tmp_path_factory.mktemp(request.param))


def create_zerommt(name, **options):
    """Return a model with random adapters, its examples, and a separately loaded base network."""
    settings = ModelSettings(
        architecture="pretrained", pretrained=name, dropout=0, image_dropout=0, fusion=options
    )
    base_model = resolve_base_model(settings, Pair("en", "de"))
    tokenizer = load_base_tokenizer(base_model)
    spec = ModelSpec("zerommt", settings, *[len(tokenizer)] * 2, (7,), base_model=base_model)
    torch.manual_seed(0)
    model = build_translator(spec, tokenizer.special_tokens)
    for weight in filter(lambda x: x.requires_grad, model.parameters()):
        torch.nn.init.normal_(weight, std=0.3)
    features = np.random.default_rng(0).normal(size=(3, 7)).astype(np.float16)
    sources, targets = tokenizer.encode(SOURCES), tokenizer.encode_targets(TARGETS)
    examples = Examples(sources, targets, features, tokenizer.special_tokens)
    return model.eval(), examples, transformers.AutoModelForSeq2SeqLM.from_pretrained(name)


def test_loss_and_gradients_equal_reference(base_name):
    model, examples, frozen_network = create_zerommt(base_name, mask_rate=0.4, kl_weight=0.7)
    torch.manual_seed(1)
    is_drawn = torch.rand(3, max(map(len, examples.sources))) < 0.4
    prefix_length = len("▁to▁German:▁" if model.spec.base_model.prefix else "▁")
    masked_sources = [
        [
            examples.special_tokens.unknown_id
            if is_drawn[row, index] and prefix_length <= index < len(source) - 1
            else token
            for index, token in enumerate(source)
        ]
        for row, source in enumerate(examples.sources)
    ]
    assert masked_sources != examples.sources
    expected = reference.compute_zerommt_loss(
        model, frozen_network, examples, masked_sources, 0.7, 0.1
    )
    weights = [x for x in model.parameters() if x.requires_grad]
    gradients = torch.autograd.grad(expected / examples.count_target_tokens(ROWS), weights)

    batch = replace(
        examples.create_batch(ROWS, model.device),
        hook_inputs=examples.create_hook_inputs(ROWS, ROWS, model.device),
    )
    torch.manual_seed(1)
    loss, _ = compute_objective(model, batch, TrainingSettings())
    torch.testing.assert_close(loss, expected)
    train_state = TrainState(model, TrainingSettings(), "float32", 1, SINGLE_PROCESS)
    torch.manual_seed(1)
    train_state.compute_gradients(examples, ROWS)
    torch.testing.assert_close([x.grad for x in weights], list(gradients), atol=1e-4, rtol=1e-3)
    assert all(x.grad.any() for x in model.fusion.parameters())


@pytest.mark.parametrize("scale", [0.0, 1.25])
@torch.no_grad()
def test_decoding_and_scoring_apply_classifier_free_guidance(base_name, scale):
    model, examples, frozen_network = create_zerommt(base_name, guidance_scale=scale)
    start_id, source = examples.special_tokens.start_id, examples.sources[1]

    def compute_expected_logits(previous):
        text = reference.compute_frozen_logits(frozen_network, source, previous)
        image = reference.compute_zerommt_logits(model, source, examples.features[1], previous)
        assert not torch.allclose(text, image, atol=0.01)
        return text + scale * (image - text)

    batch = examples.create_batch(ROWS, model.device)
    state = model.encode_source(batch.source, batch.features)
    _, state = model.decode_step(state, batch.target[:, :1])
    state = state.reorder_hypotheses(torch.zeros(3, 2, dtype=torch.long))
    _, state = model.decode_step(state, torch.tensor([[4, 5], [6, 7], [8, 9]]))
    state = state.reorder_hypotheses(torch.tensor([[1, 0]] * 3)).select_sentences(torch.tensor([1]))
    logits, _ = model.decode_step(state, torch.tensor([[10, 11]]))
    expected = [compute_expected_logits([start_id, *x])[-1] for x in ([7, 10], [6, 11])]
    torch.testing.assert_close(logits[0], torch.stack(expected), atol=1e-4, rtol=1e-4)

    target = batch.target[1]  # the longest
    scores = model.compute_log_probabilities(batch.source, batch.features, batch.target)[1]
    expected = compute_expected_logits(target[:-1].tolist()).log_softmax(-1)
    expected = expected.gather(1, target[1:, None])[:, 0]
    torch.testing.assert_close(scores, expected, atol=1e-4, rtol=1e-4)


def test_a_translator_that_is_not_frozen_is_refused():
    with pytest.raises(InputError, match=r"adapts a frozen pretrained translator.*=pretrained\."):
        check_buildable("zerommt", ModelSettings(architecture="transformer"))
    settings = ModelSettings(architecture="pretrained", pretrained="name", tuning="full")
    with pytest.raises(InputError, match="needs a frozen translator"):
        check_buildable("zerommt", settings)
