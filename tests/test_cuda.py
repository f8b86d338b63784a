"""The CUDA path, against the CPU's. Needs neither Ray nor MLflow: run it with --noconftest."""

import copy
import gc
from dataclasses import replace

import numpy as np
import pytest
import torch

import reference
from helpers import (
    ALL_MODELS,
    SPECIAL_TOKENS,
    create_small_model,
    generate_features,
    generate_sentences,
)
from mmtlab.corpus.demo import write_demo
from mmtlab.corpus.multi30k import read_multi30k
from mmtlab.corpus.parallel import Pair
from mmtlab.decoding.translate import EnsembleMember, translate_tokens
from mmtlab.models.spec import ModelSettings, ModelSpec
from mmtlab.text.subwords import SubwordSettings
from mmtlab.training import trainer
from mmtlab.training.batches import Examples
from mmtlab.training.cuda_graphs import CudaGraphRunner
from mmtlab.training.data import PreparedData, SplitFiles
from mmtlab.training.loop import train_run
from mmtlab.training.process_group import SINGLE_PROCESS
from mmtlab.training.run import Run, RunSpec
from mmtlab.training.settings import TrainingSettings
from mmtlab.training.train_state import TrainState
from mmtlab.utils.hardware import get_dtype
from mmtlab.vision.backbone import Backbone, load_network
from mmtlab.vision.feature_spec import Features, FeatureSettings, resolve_feature_spec

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def create_examples(model, count=27):
    sentences = generate_sentences(count, 1), generate_sentences(count, 2)
    return Examples(*sentences, generate_features(model, count), SPECIAL_TOKENS)


def flatten_tensors(tensors):
    return torch.cat([tensor.flatten().cpu() for tensor in tensors])


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 2e-3), ("bfloat16", 0.1)])
@pytest.mark.parametrize("variant", ALL_MODELS)
def test_eager_captured_and_replayed_gradients_match_the_reference(variant, precision, tolerance):
    reference_model = create_small_model(variant, dtype=torch.float32, hidden=32, embedding=16)
    reference_model.initialise_weights()
    reference_model.to(
        get_dtype(precision)
    ).float()  # the same weights: rounding them can flip a ReLU
    model, examples = copy.deepcopy(reference_model).cuda(), create_examples(reference_model)
    train_state = TrainState(model, TrainingSettings(), precision, 1, SINGLE_PROCESS)
    for start in (0, 9, 18):
        rows, part = list(range(start, start + 9)), slice(start, start + 9)
        features = None if examples.features is None else examples.features[part]
        subset = Examples(examples.sources[part], examples.targets[part], features, SPECIAL_TOKENS)
        loss = reference.compute_summed_loss(
            reference_model, subset, 0.1
        ) / examples.count_target_tokens(rows)
        expected = flatten_tensors(
            torch.autograd.grad(loss, [*reference_model.parameters()], materialize_grads=True)
        )
        train_state.compute_gradients(examples, rows)
        result = flatten_tensors(weight.grad for weight in model.parameters())
        assert (result - expected).norm() < tolerance * expected.norm()
    assert train_state._graph_runner._graphs


@pytest.mark.parametrize("optimiser", ["adamw", "muon", "adadelta"])
def test_replayed_steps_resample_dropout_never_synchronise_and_free_memory(optimiser):
    def measure_retained_memory():
        model = create_small_model("trgmul", dtype=torch.float32, dropout=0.3).cuda()
        settings = TrainingSettings(optimiser=optimiser, consistency=1, margin_weight=1)
        train_state = TrainState(model, settings, "bfloat16", 10, SINGLE_PROCESS)
        examples, rows = (
            create_examples(model).cache_features_on(model.device, 10**6),
            list(range(9)),
        )
        assert len({float(train_state.compute_gradients(examples, rows)) for _ in range(5)}) == 5
        train_state.train_step(examples, rows)
        torch.cuda.set_sync_debug_mode("error")
        try:
            train_state.train_step(examples, rows)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        del model, train_state, examples
        gc.collect()
        return torch.cuda.memory_allocated()

    assert measure_retained_memory() == measure_retained_memory()


def test_replays_of_many_shapes_are_correct_and_use_bounded_memory():
    graph_runner, before = CudaGraphRunner(), torch.cuda.memory_allocated()
    for iteration in range(3):
        for rows in range(1, 300):  # more shapes than are captured
            values = torch.full((rows, 1024), float(iteration), device="cuda")
            assert graph_runner(torch.sum, values) == iteration * rows * 1024
    assert torch.cuda.memory_allocated() - before < 6 * values.nbytes


def test_graph_is_not_captured_when_memory_is_low():
    graph_runner, ones = CudaGraphRunner(), torch.ones(3, device="cuda")
    byte_count = int(0.6 * torch.cuda.mem_get_info()[0])

    def allocate_and_sum(values):
        return torch.empty(byte_count, dtype=torch.uint8, device="cuda")[:3].copy_(values).sum()

    assert [graph_runner(allocate_and_sum, ones * index) for index in range(3)] == [0, 3, 6]
    torch.cuda.empty_cache()


@pytest.mark.parametrize("variant", ALL_MODELS)
def test_beam_search_matches_the_cpu(variant):
    model = create_small_model(variant)
    examples = create_examples(model, 6)
    expected = translate_tokens([EnsembleMember(model, examples.features)], examples.sources, 3)
    assert (
        translate_tokens([EnsembleMember(model.cuda(), examples.features)], examples.sources, 3)
        == expected
    )


@pytest.mark.parametrize("architecture", ["gru", "lstm", "transformer"])
def test_interrupted_run_ends_with_identical_weights(architecture, tmp_path, monkeypatch):
    write_demo(tmp_path / "corpus", pair := Pair("en", "de"), {"train": 160, "val": 20})
    splits, data = read_multi30k(tmp_path / "corpus", pair).splits, PreparedData(tmp_path / "data")
    subwords = data.add_subwords(splits["train"], SubwordSettings(200))
    size, model = len(data.load_tokenizer(subwords)), ModelSettings(24, 32, dropout=0.1, layers=1)
    spec = RunSpec(
        ModelSpec("text", replace(model, architecture=architecture), size, size),
        TrainingSettings(epochs=6, patience=6, batch_size=8, learning_rate=0.02),
        subwords,
        *(SplitFiles(data.add_text(splits[name]), None) for name in ("train", "val")),
        precision="bfloat16",
        workers=1,
        code="whole",
    )
    uninterrupted, interrupted = (
        Run(tmp_path / "runs", data.directory, spec),
        Run(tmp_path / "runs", data.directory, replace(spec, code="broken")),
    )
    train_run(uninterrupted)
    reserved_bytes = torch.cuda.memory_reserved()
    with monkeypatch.context() as patch:
        save = trainer.save_checkpoint
        patch.setattr(trainer, "save_checkpoint", lambda *arguments: [save(*arguments), 1 / 0])
        train_run(interrupted)
    assert len(interrupted.read_progress().epochs) <= 1
    train_run(interrupted)
    assert torch.cuda.memory_reserved() <= reserved_bytes
    assert uninterrupted.read_progress().get_best_bleu() > 30
    assert interrupted.weights_file.read_bytes() == uninterrupted.weights_file.read_bytes()


def test_features_match_the_reference_network_on_the_cpu(tmp_path):
    from timm.data import create_transform, resolve_model_data_config

    from mmtlab.vision.images import open_image

    write_demo(tmp_path, Pair("en", "de"), {"train": 3})
    images = sorted((tmp_path / "images").iterdir())
    feature_spec = resolve_feature_spec(
        FeatureSettings("resnet18", weights="random"), Features.POOLED, "bfloat16"
    )
    network = load_network(feature_spec)
    transform = create_transform(**resolve_model_data_config(network))
    pixels = torch.stack([transform(open_image(image)) for image in images])
    expected = network.forward_head(network.forward_features(pixels), pre_logits=True)
    result = torch.from_numpy(Backbone(feature_spec).embed_images(images).astype(np.float32))
    assert (result - expected).norm() < 0.02 * expected.norm()
