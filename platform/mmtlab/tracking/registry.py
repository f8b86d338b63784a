"""MLflow's model registry: the versions of a named model, and its `champion` alias."""

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts

from mmtlab.storage import compute_digest, get_host_cache, write_atomically
from mmtlab.tracking.error_handling import ignore_missing_resource, translate_tracking_errors
from mmtlab.tracking.location import list_tracking_uris, redact_credentials
from mmtlab.tracking.sqlite_store import open_store
from mmtlab.utils.errors import InputError

CHAMPION_ALIAS = "champion"
_MODEL_NAME_PATTERN = r"[\w.-]{1,100}"


@dataclass(frozen=True)
class ModelVersion:
    number: int
    source: str  # the artifact location of the logged model
    tags: Mapping[str, str]


class ModelRegistry:
    def __init__(self, uri: str, name: str) -> None:
        if not re.fullmatch(_MODEL_NAME_PATTERN, name, re.ASCII):
            raise InputError(f"Invalid model name {name!r}: use up to 100 letters, digits and ._-.")
        self.name, self._uri = name, uri
        open_store(uri)

    @classmethod
    def resolve_reference(cls, reference: str) -> tuple[Self, ModelVersion]:
        """Return the registry and version of `models:/NAME@ALIAS` or `models:/NAME/VERSION`."""
        if not (parts := re.fullmatch(r"models:/([^/@]+)(?:@([\w-]+)|/(\d+))", reference)):
            raise InputError(f"{reference} must be models:/NAME@ALIAS or models:/NAME/VERSION.")
        stores = list_tracking_uris()
        registries = [cls(uri, parts[1]) for uri in stores]
        matches = [registry for registry in registries if registry._get_aliases() is not None]
        if len(matches) > 1:
            raise InputError(
                f"Several stores have a model {parts[1]}. Set MLFLOW_TRACKING_URI to one of "
                f"{', '.join(registry._uri for registry in matches)}."
            )
        if matches and (version := matches[0].find_version(parts[2] or int(parts[3]))):
            return matches[0], version
        raise InputError(
            f"There is no {reference} in {', '.join(map(redact_credentials, stores))}. `mmtlab "
            "retrain` registers models, and MLFLOW_TRACKING_URI selects the store."
        )

    def find_version(self, key: str | int) -> ModelVersion | None:
        """Look up `key`, which is an alias or a version number."""
        number = (self._get_aliases() or {}).get(key) if isinstance(key, str) else key
        with self._translate_errors(), ignore_missing_resource():
            if number:
                return _convert_version(self._client.get_model_version(self.name, str(number)))
        return None

    def register_version(self, run_id: str) -> ModelVersion:
        """Return the version for the model that `run_id` logged, creating it if necessary."""
        with self._translate_errors():
            client = self._client
            for mlflow_version in client.search_model_versions(f"run_id = '{run_id}'"):
                if mlflow_version.name == self.name:
                    return _convert_version(mlflow_version)
            if self._get_aliases() is None:
                client.create_registered_model(self.name)
            model_id = client.get_run(run_id).data.tags["model_uri"].removeprefix("models:/")
            # Not the models:/ address, which a SQL registry would look up in the default store.
            source = client.get_logged_model(model_id).artifact_location
            mlflow_version = client.create_model_version(
                self.name, source, run_id, model_id=model_id
            )
            return _convert_version(mlflow_version)

    def set_version_tags(self, version: ModelVersion, tags: Mapping[str, object]) -> None:
        with self._translate_errors():
            for name, value in tags.items():
                self._client.set_model_version_tag(self.name, str(version.number), name, str(value))

    def set_champion_alias(self, version: ModelVersion) -> None:
        with self._translate_errors():
            self._client.set_registered_model_alias(self.name, CHAMPION_ALIAS, str(version.number))

    def download_bundle(self, version: ModelVersion) -> Path:
        """Return a cached local copy of the bundle of `version`, without the logged code."""
        directory = (
            get_host_cache()
            / "models"
            / compute_digest(redact_credentials(self._uri), version.source)
        )
        if not directory.exists():
            with self._translate_errors(), write_atomically(directory) as temp_directory:
                download_uri = self._client.get_model_version_download_uri(
                    self.name, str(version.number)
                )
                temp_directory.mkdir()
                download_artifacts(
                    f"{download_uri}/data", dst_path=str(temp_directory), tracking_uri=self._uri
                )
        manifests = list(directory.rglob("bundle.json"))
        if not manifests:
            raise InputError(f"Version {version.number} of {self.name} is not an mmtlab model.")
        return manifests[0].parent

    def _get_aliases(self) -> Mapping[str, int] | None:
        """Return the version number of each alias, or None if the model is not registered."""
        with self._translate_errors(), ignore_missing_resource():
            return dict(self._client.get_registered_model(self.name).aliases)
        return None

    def _translate_errors(self) -> AbstractContextManager[None]:
        return translate_tracking_errors(self._uri, f"the registered model {self.name!r}")

    @property
    def _client(self) -> MlflowClient:
        return MlflowClient(self._uri, self._uri)


def _convert_version(mlflow_version: Any) -> ModelVersion:
    return ModelVersion(int(mlflow_version.version), mlflow_version.source, mlflow_version.tags)
