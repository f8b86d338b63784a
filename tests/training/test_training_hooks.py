"""Loss terms, source masking, training-only images and a resized encoder output."""

import copy
from dataclasses import replace

import pytest
import torch

import reference
from helpers import (
    SPECIAL_TOKENS,
    START,
    UNKNOWN,
    create_small_model,
    generate_features,
    generate_sentences,
)
from mmtlab.models.hook_checks import check_hook_outputs
from mmtlab.models.plugins import load_plugins
from mmtlab.studies.scoring.loss_term import measure_loss_term
from mmtlab.training.batches import Examples
from mmtlab.training.objective import compute_objective
from mmtlab.training.process_group import SINGLE_PROCESS, ProcessGroup
from mmtlab.training.settings import TrainingSettings
from mmtlab.training.train_state import TrainState
from mmtlab.utils.errors import InputError

ROWS = list(range(8))
SETTINGS = TrainingSettings()
parametrize_architectures = pytest.mark.parametrize(
    "architecture", ["", " in an LSTM", " in a Transformer, norm before"]
)
RESIZING_METHODS = '''
    def __init__(self, sizes):
        super().__init__(sizes)
        self.project = torch.nn.Linear(sizes.image, sizes.context)

    def encoder_output(self, annotations, mask, image):
        """Prepend the image, and mask every second word."""
        is_kept = mask & (torch.arange(mask.shape[1]) % 2 == 0)
        extended = torch.cat([self.project(image)[:, None], annotations], 1)
        return extended, torch.nn.functional.pad(is_kept, (1, 0), value=True)
'''


@pytest.fixture
def load_variant(tmp_path, isolated_plugins):
    def load_plugin(methods, name="custom", arguments="features='pooled'"):
        (tmp_path / "custom.py").write_text(
            "import torch\nfrom mmtlab.plugin import Fusion, variant\n"
            f"@variant({name!r}, {arguments})\nclass Custom(Fusion):\n    {methods.strip()}\n"
        )
        load_plugins(tmp_path / "custom.py")

    return load_plugin


def create_examples(model):
    sources, targets = generate_sentences(8, 1), generate_sentences(8, 2)
    return Examples(sources, targets, generate_features(model, 8), SPECIAL_TOKENS)


def compute_gradients(model, examples, settings=SETTINGS, process_group=SINGLE_PROCESS):
    """Return the reported loss and the flat gradient of one training step."""
    model = copy.deepcopy(model)
    train_state = TrainState(model, settings, "float32", 1, process_group)
    loss = train_state.compute_gradients(examples, ROWS)
    return loss, torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad])


def compute_batch_objective(model, examples):
    batch = replace(
        examples.create_batch(ROWS, model.device),
        hook_inputs=examples.create_hook_inputs(ROWS, ROWS, model.device),
    )
    return compute_objective(model, batch, SETTINGS)[0]


def assert_gradient_equals_reference(gradient, model, examples, summed_loss):
    expected = torch.autograd.grad(
        summed_loss / examples.count_target_tokens(ROWS),
        [x for x in model.parameters() if x.requires_grad],
        materialize_grads=True,
    )
    expected = torch.cat([x.flatten() for x in expected])
    torch.testing.assert_close(gradient, expected, atol=1e-4, rtol=1e-3)


def create_imagination(architecture=""):
    """Return a model and examples, of which two share an image and one has none."""
    options = {"loss_weight": 0.7, "margin": 0.2}
    model = create_small_model(
        f"imagination{architecture}", 0, torch.float32, True, fusion=options, image_dropout=0.5
    )
    examples = create_examples(model)
    examples.features[5], examples.features[2] = examples.features[0], float("nan")
    model.fit_feature_statistics(examples.sample_image_features(100))
    return model, examples


@parametrize_architectures
def test_imagination_loss_and_gradients_equal_reference(architecture):
    model, examples = create_imagination(architecture)
    terms = reference.compute_imagination_terms(model, examples, 0.2)
    assert len(terms) == 7 * 6 - 2
    assert terms.min() < 0 < terms.max()
    cross_entropy = reference.compute_summed_loss(model, replace(examples, features=None), 0.1)
    expected = cross_entropy + 0.7 * terms.relu().sum()

    reported, gradient = compute_gradients(model, examples)
    torch.testing.assert_close(compute_batch_objective(model, examples), expected)
    torch.testing.assert_close(reported, cross_entropy)
    assert_gradient_equals_reference(gradient, model, examples, expected)


@pytest.mark.parametrize("worker_count", [2, 3, 9])
def test_contrastive_gradient_is_independent_of_worker_count(worker_count):
    model, examples = create_imagination()
    # The base class does not all-reduce, so each rank returns only its own gradient.
    groups = [ProcessGroup(rank, worker_count) for rank in range(worker_count)]
    summed = sum(compute_gradients(model, examples, process_group=x)[1] for x in groups)
    torch.testing.assert_close(summed, compute_gradients(model, examples)[1], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("recipe", [{"consistency": 1.0}, {"margin_weight": 1.0}])
def test_loss_term_ignores_the_copies_that_a_recipe_adds(recipe):
    model, examples = create_imagination()
    torch.testing.assert_close(
        compute_gradients(model, examples, TrainingSettings(**recipe)),
        compute_gradients(model, examples),
    )


def test_imagination_never_reads_a_value_from_the_device():
    model, examples = create_imagination()
    train_state = TrainState(model.to("meta"), SETTINGS, "bfloat16", 1, SINGLE_PROCESS)
    assert train_state.compute_gradients(examples, ROWS).device.type == "meta"


@parametrize_architectures
def test_resized_encoder_output_equals_reference(architecture, load_variant):
    load_variant(RESIZING_METHODS, "resizing")
    model = create_small_model(f"resizing{architecture}", dtype=torch.float32)
    check_hook_outputs(model.spec, SPECIAL_TOKENS)
    examples = create_examples(model)
    expected = reference.compute_summed_loss(model, examples, 0.1)
    loss, gradient = compute_gradients(model, examples)
    torch.testing.assert_close(loss, expected)
    assert_gradient_equals_reference(gradient, model, examples, expected)

    batch = examples.create_batch(ROWS, model.device)
    with torch.no_grad():
        state = model.encode_source(batch.source, batch.features)
        logits, _ = model.decode_step(state, batch.target[:, :1])
        for row, source in enumerate(examples.sources):
            expected = reference.compute_logits(model, source, batch.features[row], [START])
            torch.testing.assert_close(logits[row], expected, atol=1e-4, rtol=1e-4)


def test_masking_excludes_padding_and_the_shared_prefix_and_suffix(load_variant):
    load_variant("def select_masked_tokens(self, x): return torch.ones_like(x)")
    model = create_small_model("custom", dtype=torch.float32)
    examples = create_examples(model)
    masked = [[4, 5, *[UNKNOWN] * len(x), 6] for x in examples.sources]
    examples = replace(examples, sources=[[4, 5, *x, 6] for x in examples.sources])
    expected = reference.compute_summed_loss(model, replace(examples, sources=masked), 0.1)
    torch.testing.assert_close(compute_gradients(model, examples)[0], expected)


def test_training_only_image_reaches_hooks_only_through_the_loss_term(load_variant):
    methods = """
    widths = []
    def see(self, features): return features[:, :2]
    def readout(self, activation, image):
        self.widths.append(image.shape[1])
        return activation
    def compute_loss_term(self, batch):
        return (batch.compute_logits() - batch.compute_unmasked_logits()).sum((1, 2))
    """
    load_variant(methods, arguments="features='pooled', training_only=True")
    model = create_small_model("custom", dtype=torch.float32)
    compute_gradients(model, create_examples(model))
    assert model.fusion.widths == [0, 2]


@pytest.mark.parametrize(
    ("prediction", "target", "failure_reason"),
    [
        ("batch.annotations[:, 0, :7]", "batch.features", ""),
        ("batch.annotations[:, 0, :7]", "0 * batch.features", "not lower with true images"),
        ("batch.annotations[:, 0, :7].detach()", "batch.features", "no weight that translates"),
    ],
)
def test_selftest_fails_a_loss_term_that_ignores_the_image_or_the_translator(
    prediction, target, failure_reason, load_variant
):
    methods = f"""
    def __init__(self, sizes):
        super().__init__(sizes)
        self.offset = torch.nn.Parameter(torch.zeros(7))
    def compute_loss_term(self, batch):
        return ({prediction} + self.offset - {target}).square().sum(1)
    """
    load_variant(methods, arguments="features='pooled', training_only=True")
    model = create_small_model("custom", dtype=torch.float32)
    examples = create_examples(model)
    predictions = [reference.compute_annotations(model, x)[0, :7] for x in examples.sources]
    features = (torch.stack(predictions) + model.fusion.offset).detach().half().numpy()
    result = measure_loss_term(
        model, *(replace(examples, features=x) for x in (features, features[::-1].copy()))
    )
    assert result.failure_reason.endswith(failure_reason)
    assert bool(result.failure_reason) == bool(failure_reason)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("compute_loss_term(self, batch): return batch.features.sum()", "a loss for each sentence"),
        ("compute_loss_term(self, batch): batch.compute_base_logits()", "needs_pretrained=True"),
        ("select_masked_tokens(self, x): return x.float()", r"a boolean tensor of shape \(3, 7\)"),
        ("encoder_output(self, x, mask, image): return x[:, 1:], mask", "and a boolean mask"),
        ("encoder_output(self, x, mask, image): return x, mask & False", "a true value in each"),
    ],
)
def test_invalid_hook_is_refused_before_training(method, message, load_variant):
    load_variant(f"def {method}")
    with pytest.raises(InputError, match=message):
        check_hook_outputs(create_small_model("custom").spec, SPECIAL_TOKENS)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("see(self, x): ...", "features='pooled', training_only=True", "a compute_loss_term"),
        ("compute_loss_term(self, x): ...", "None, training_only=True", "pooled or spatial"),
        ("combine_logits(self, x, y): ...", "features='pooled'", "needs_pretrained=True"),
    ],
)
def test_inconsistent_declaration_is_refused(method, arguments, message, load_variant):
    with pytest.raises(InputError, match=message):
        load_variant(f"def {method}", arguments=arguments)
