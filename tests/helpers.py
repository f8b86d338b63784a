import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from mmtlab.models.architectures.factory import build_translator, describe_incompatibility
from mmtlab.models.fusion.registry import find_variant, list_variant_names
from mmtlab.models.spec import ModelSettings, ModelSpec
from mmtlab.text.tokenizer import SpecialTokens
from processes import ForkedCommand
from testbed import servers

TINY_ARGUMENTS = ["--preset", "demo", "--epochs", "6", "--set", "training.batch_size=8"]
EXAMPLE_PLUGIN = Path(__file__).parents[1] / "examples" / "film.py"
VOCABULARY_SIZE = 12
COMMAND_TIMEOUT_SECONDS = 600
FULL_STUDY_TIMEOUT_SECONDS = 3600  # at its default size, on the serial executor's one core
STARTUP_VARIABLES = {"LD_LIBRARY_PATH", "TMPDIR"}  # these take effect only in a new interpreter
SPECIAL_TOKENS = SpecialTokens(pad_id=0, unknown_id=1, start_id=2, end_id=3)
PAD, UNKNOWN, START, END = SPECIAL_TOKENS
# training/test_training_hooks.py tests the other variants.
CROSS_ENTROPY_VARIANTS = [x for x in list_variant_names() if not find_variant(x).changes_objective]
ALL_MODELS = [
    *CROSS_ENTROPY_VARIANTS,
    *(
        f"{name} in an LSTM"
        for name in CROSS_ENTROPY_VARIANTS
        if not describe_incompatibility(name, "lstm")
    ),
    *(
        f"{name} in a Transformer, norm {'before' if len(name) > 5 else 'after'}"
        for name in CROSS_ENTROPY_VARIANTS
        if not describe_incompatibility(name, "transformer")
    ),
]
IMAGE_SHAPES = {None: (), "pooled": (7,), "spatial": (3, 7), "categories": (2, 2 + 7)}


def split_arguments(*arguments):
    """Return an argument list, in which strings are split at spaces but paths are not."""
    return [word for a in arguments for word in (a.split() if isinstance(a, str) else [str(a)])]


def build_mmtlab_command(*arguments):
    return [sys.executable, "-m", "mmtlab", *split_arguments(*arguments)]


def start_mmtlab(*arguments, env=None):
    """Return the command, running in a forked process that the end of a `with` block kills."""
    return ForkedCommand(split_arguments(*arguments), os.environ | (env or {}))


def run_mmtlab(*arguments, status=0, env=None, timeout=COMMAND_TIMEOUT_SECONDS):
    """Run the command in a child process, check its exit status, and return its output."""
    if STARTUP_VARIABLES.isdisjoint(env or {}):
        with start_mmtlab(*arguments, env=env) as command:
            process = command.wait(timeout)
    else:
        process = subprocess.run(
            build_mmtlab_command(*arguments),
            capture_output=True,
            text=True,
            env=os.environ | env,
            timeout=timeout,
        )
    assert process.returncode == status, process.stdout + process.stderr
    return process


def read_results(output_directory):
    return json.loads((output_directory / "results.json").read_bytes())


def skip_or_fail(reason):
    (pytest.fail if os.environ.get("MMTLAB_TEST_STRICT") else pytest.skip)(reason)


def require_programs(*programs):
    if missing_programs := servers.find_missing_programs(*programs):
        skip_or_fail(f"{', '.join(missing_programs)} not installed; see docs/architecture.md")


@contextmanager
def start_service(*arguments, env=None):
    """Run `mmtlab serve` or `mmtlab metrics` on a free port, and yield its URL."""
    command = build_mmtlab_command(*arguments, "--port 0")
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | (env or {})
    ) as process:
        try:
            yield re.search(r"http://[\d.:]+", process.stdout.readline())[0]
        finally:
            process.terminate()
    assert process.returncode == 0


def wait_until(condition, timeout=240):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.1)
    return result


def read_mlflow_runs(output_directory):
    import mmtlab.tracking  # noqa: F401 (turns telemetry off)

    # isort: split
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{output_directory}/mlflow.db")
    return client, client.search_runs([e.experiment_id for e in client.search_experiments()])


def get_modification_times(output_directory):
    return {
        path.parent.name: path.stat().st_mtime_ns
        for path in output_directory.glob("runs/*/progress.json")
    }


def create_small_model(variant, seed=0, dtype=torch.float64, blank=False, **settings):
    """Return a model with random weights and biases, and by default no dropout."""
    sizes = {"embedding": 6, "hidden": 5, "image_hidden": 4, "dropout": 0, "image_dropout": 0}
    variant, _, norm = variant.partition(" in a Transformer, norm ")
    if norm:
        sizes |= {"architecture": "transformer", "norm": norm, "layers": 2, "heads": 2}
    if variant.endswith(" in an LSTM"):
        variant, sizes = variant.split()[0], sizes | {"architecture": "lstm", "hidden": 8}
    shape = IMAGE_SHAPES[find_variant(variant).features]
    training_only = find_variant(variant).training_only
    torch.manual_seed(seed)
    model = build_translator(
        ModelSpec(
            variant,
            ModelSettings(**sizes | settings),
            VOCABULARY_SIZE,
            VOCABULARY_SIZE,
            () if training_only else shape,
            blank,
            training_image_shape=shape if training_only else (),
        ),
        SPECIAL_TOKENS,
    )
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.6)
    return model.to(dtype).eval()


def generate_sentences(count, seed, longest=6):
    rng = np.random.default_rng(seed)
    return [
        rng.integers(4, VOCABULARY_SIZE, rng.integers(1, longest + 1)).tolist()
        for _ in range(count)
    ]


def generate_features(model, count, seed=0):
    if not (shape := model.spec.image_shape or model.spec.training_image_shape):
        return None
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(count, *shape)).astype(np.float16)
    if (
        model.has_token_features
    ):  # two words of up to two tokens each, which may lie past the sentence's end
        features[..., 0] = rng.integers(2, size=(count, 2)) + np.array([0, 3])
        features[..., 1] = features[..., 0] + rng.integers(3, size=(count, 2))
    return features
