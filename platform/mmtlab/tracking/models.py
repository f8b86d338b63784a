"""Logs a bundle as an MLflow model."""

import re
import shutil
import tempfile
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any

import mlflow.pyfunc
from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, LoggedModelStatus
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema
from mlflow.types.schema import AnyType

import mmtlab
from mmtlab.decoding.manifest import Manifest, StoredBundle
from mmtlab.storage import StoragePath, copy_file, list_relative_paths

# The model carries mmtlab's code with it, so that its environment needs only these.
_REQUIREMENTS = (
    *("boto3", "filelock", "huggingface-hub", "indic-nlp-library", "mlflow", "numpy", "pandas"),
    *("pillow", "protobuf", "pyarrow", "pydantic", "sacremoses", "safetensors"),
    *("sentencepiece", "timm", "torch", "torchvision"),
    *("langcodes", "openpyxl", "regex", "tenacity"),
)
# An image is a path, bytes or a PIL image, and the rank of the features depends on the variant.
_SIGNATURE = ModelSignature(
    inputs=Schema(
        [
            ColSpec("string", "source"),
            ColSpec(AnyType(), "image", required=False),
            ColSpec(AnyType(), "features", required=False),
        ]
    ),
    outputs=Schema([ColSpec("string")]),
)


def list_requirements(manifest: Manifest) -> list[str]:
    """Return the distributions that translating with the bundle of `manifest` imports."""
    names = set(_REQUIREMENTS)
    for member in manifest.members:
        if member.blueprint.base_model:
            names.add("transformers")
            if member.blueprint.settings.tuning == "lora":
                names.add("peft")
        if member.alignment:
            names |= {"spacy", "transformers"}
        if member.recipe and member.recipe.uses_transformers:
            names.add("transformers")
    return sorted(names)


def pin_requirement(name: str) -> str:
    """Pin `name` to its installed version. A host may lack one that its studies never import."""
    try:
        return f"{name}=={metadata.version(name)}"
    except metadata.PackageNotFoundError:
        return name


def log_bundle(client: MlflowClient, run: Any, name: str, bundle: StoragePath) -> str:
    """Log `bundle` as the model of `run`, and return its URI for `mlflow.pyfunc.load_model`."""
    experiment_id, run_id = run.info.experiment_id, run.info.run_id
    name = re.sub(r"[.:]", "-", name)  # MLflow forbids these characters of backbone names
    existing_models = client.search_logged_models([experiment_id], f"source_run_id = '{run_id}'")
    model = (
        existing_models[0]
        if existing_models
        else client.create_logged_model(experiment_id, name, run_id)
    )
    with tempfile.TemporaryDirectory() as temp_directory, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*An input example was not provided")
        code_directory = Path(temp_directory, "mmtlab")
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(Path(mmtlab.__file__).parent, code_directory, ignore=ignored)
        data_directory = Path(temp_directory, "bundle")
        for relative_path in list_relative_paths(bundle):
            copy_file(bundle / relative_path, data_directory / relative_path)
        requirements = list_requirements(StoredBundle.read_directory(data_directory).manifest)
        mlflow.pyfunc.save_model(
            Path(temp_directory, "model"),
            loader_module="mmtlab.tracking.pyfunc",
            signature=_SIGNATURE,
            data_path=data_directory,
            code_paths=[str(code_directory)],
            pip_requirements=list(map(pin_requirement, requirements)),
        )
        client.log_model_artifacts(model.model_id, str(Path(temp_directory, "model")))
    client.finalize_logged_model(model.model_id, LoggedModelStatus.READY)
    if not (run.outputs and run.outputs.model_outputs):
        client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step=0)])
    return str(model.model_uri)
