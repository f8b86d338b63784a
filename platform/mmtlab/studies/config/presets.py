"""Named presets: default settings, and a search space around them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mmtlab.utils.search_space import Range, SearchSpace

DEMO_BACKBONE = "resnet18.a1_in1k"
TRANSFORMER_VARIANTS = ("text", "img_2w", "gated")
SHEFFIELD_VARIANTS = (
    "text",
    *(f"{name}@{x}" for x in ("pooled", "posteriors") for name in ("proj", "init_enc", "init_dec")),
)


class Preset(NamedTuple):
    settings: dict[str, Any]  # those that differ from the defaults
    space: SearchSpace


def create_cpu_preset() -> Preset:
    """GRU 128/256 on ResNet-50 features, sized for a laptop. The defaults are this preset."""
    space: SearchSpace = {
        "training.learning_rate": Range(0.002, 0.01, log=True),
        "training.weight_decay": Range(0.03, 0.4, log=True),
        "model.dropout": Range(0.2, 0.45),
    }
    return Preset({}, space)


def create_demo_preset() -> Preset:
    """Just large enough for the generated corpus."""
    settings = {
        "trials": 4,
        "subwords.size": 300,
        "backbone.pooled": f"{DEMO_BACKBONE}:pooled",
        "backbone.spatial": DEMO_BACKBONE,
        "model.embedding": 32,
        "model.hidden": 64,
        "model.image_hidden": 64,
        "model.dropout": 0.1,
        "model.image_dropout": 0.1,
        "training.epochs": 24,
        "training.patience": 10,
        "training.batch_size": 32,
        "training.learning_rate": 0.01,
    }
    space: SearchSpace = {
        "training.learning_rate": Range(0.003, 0.03, log=True),
        "model.dropout": Range(0.0, 0.3),
    }
    return Preset(settings, space)


def create_thesis_preset() -> Preset:
    """Dutta Chowdhury (2019), §3.3.3, with 10,000 subwords for its larger vocabularies."""
    settings = {
        "subwords.size": 10_000,
        "backbone.pooled": "vgg19:fc7",
        "model.embedding": 620,
        "model.hidden": 1024,
        "model.image_hidden": None,
        "model.tied_output": False,
        "model.recurrent_dropout": 0.3,
        "model.dropout_masks": "per_sentence",
        "model.initialisation": "gaussian",
        "training.epochs": 25,
        "training.patience": 10,
        "training.batch_size": 40,
        "training.learning_rate": 0.002,
        "training.schedule": "constant",
        "training.warmup": 0.04,  # at the full rate, Adam's first steps can saturate the readout
        "training.weight_decay": 0.0,
        "training.label_smoothing": 0.0,
        "training.average_epochs": 0.0,
    }
    space: SearchSpace = {
        "training.learning_rate": Range(0.0002, 0.003, log=True),
        "model.dropout": Range(0.2, 0.5),
    }
    return Preset(settings, space)


def create_sheffield_preset() -> Preset:
    """Madhyastha et al. (2017), §3.2 and §4.3, at a rate at which Adadelta learns."""
    settings = {
        "variants": SHEFFIELD_VARIANTS,
        "trials": 0,
        "subwords.kind": "words",
        "subwords.size": 50_000,
        "backbone.pooled": "resnet152",
        "model.architecture": "lstm",
        "model.tied_output": False,
        "model.dropout": 0.2,
        "model.image_dropout": 0.2,
        "training.epochs": 50,
        "training.patience": 5,
        "training.batch_size": 20,
        "training.optimiser": "adadelta",
        "training.learning_rate": 6.0,
        "training.schedule": "constant",
        "training.warmup": 0.0,
        "training.weight_decay": 0.0,
        "training.label_smoothing": 0.0,
        "training.average_epochs": 0.0,
        "decoding.beam": 1,
    }
    space: SearchSpace = {
        "training.learning_rate": Range(2.0, 12.0, log=True),
        "model.dropout": Range(0.1, 0.4),
    }
    return Preset(settings, space)


def create_tiny_preset() -> Preset:
    """Transformer-Tiny, with the recipe of Wu et al. (2021)."""
    settings = {
        "subwords.size": 10_000,
        "model.architecture": "transformer",
        "training.epochs": 150,  # about their 8,000 steps, on Multi30k
        "training.patience": 10,
        "training.batch_size": 8192,
        "training.batch_unit": "tokens",
        "training.learning_rate": 0.005,
        "training.schedule": "inverse_sqrt",
        "training.warmup": 0.25,
        "training.beta2": 0.98,
        "training.weight_decay": 0.0,
        "training.average_checkpoints": 10,
    }
    space: SearchSpace = {
        "training.learning_rate": Range(0.002, 0.008, log=True),
        "model.dropout": Range(0.15, 0.4),
    }
    return Preset(settings, space)


def create_best_preset() -> Preset:
    """Transformer-Tiny, with the recipe that did best on Multi30k's en-de validation split."""
    settings = {
        "subwords.size": 10_000,
        "model.architecture": "transformer",
        "model.norm": "before",
        "model.dropout": 0.125,
        "training.epochs": 26,
        "training.patience": 26,  # its last epochs, at a low rate, are its best
        "training.batch_size": 1536,
        "training.batch_unit": "tokens",
        "training.optimiser": "muon",
        "training.learning_rate": 0.008,
        "training.warmup": 0.03,
        "training.beta2": 0.98,
        "training.weight_decay": 0.3,
        "training.consistency": 2.0,
        "training.subword_sampling": 0.03,
    }
    space: SearchSpace = {
        "training.learning_rate": Range(0.004, 0.012, log=True),
        "training.weight_decay": Range(0.15, 0.5, log=True),
        "model.dropout": Range(0.08, 0.25),
    }
    return Preset(settings, space)


def create_pretrained_preset(tuning: str = "adapters") -> Preset:
    """T5-small, frozen, with adapters. Full fine-tuning takes a lower learning rate."""
    learning_rate = 0.0001 if tuning == "full" else 0.002
    settings = {
        "trials": 4,
        "model.architecture": "pretrained",
        "model.pretrained": "google-t5/t5-small",
        "model.dropout": 0.0,
        "model.image_dropout": 0.1,
        "training.epochs": 1,
        "training.batch_size": 512,
        "training.batch_unit": "tokens",
        "training.max_length": 100,
        "training.learning_rate": learning_rate,
        "training.warmup": 0.05,
        "training.beta2": 0.98,
        "training.weight_decay": 0.0,
        "training.label_smoothing": 0.0,
        "training.average_epochs": 0.0,
    }
    space: SearchSpace = {
        "training.learning_rate": Range(learning_rate / 4, learning_rate * 3, log=True),
        "model.dropout": Range(0.0, 0.2),
    }
    return Preset(settings, space)


PRESETS: dict[str, Callable[[], Preset]] = {
    "demo": create_demo_preset,
    "cpu": create_cpu_preset,
    "thesis": create_thesis_preset,
    "sheffield": create_sheffield_preset,
    "tiny": create_tiny_preset,
    "best": create_best_preset,
    "pretrained": create_pretrained_preset,
}
