"""Runs one retraining or one rollback. Each step is idempotent, so a crash is recoverable."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import Field

from mmtlab.decoding.manifest import StoredBundle
from mmtlab.outputs.directory import lock_output_directory
from mmtlab.outputs.status import ProgressListener, Status
from mmtlab.retraining.fingerprint import compute_fingerprint
from mmtlab.retraining.gate import GATE_TAG, Gate
from mmtlab.retraining.history import Outcome, RetrainingEvent, RetrainingHistory
from mmtlab.retraining.margin import REPLACED_TAG, BestChampion, find_best_champion
from mmtlab.retraining.scoring import score_on_gate
from mmtlab.storage import S3Path, StoragePath, compute_digest
from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.data.reading import read_inputs
from mmtlab.studies.execution import open_executor
from mmtlab.studies.runner import run_stages
from mmtlab.studies.study_types import RETRAIN
from mmtlab.tracking.error_handling import retry_tracking_call
from mmtlab.tracking.location import get_tracking_uri
from mmtlab.tracking.registry import CHAMPION_ALIAS, ModelRegistry
from mmtlab.utils.errors import InputError, StorageError, StudyError
from mmtlab.utils.settings import validated_dataclass

_DIRECTORY_ID_TAG = "mmtlab.folder"  # on a model version: the id of its output directory
_logger = logging.getLogger(__name__)


@validated_dataclass
class PromotionPolicy:
    name: str
    gate: str | None = None  # None: the frozen one, or the corpus's only test split
    margin: Annotated[float, Field(ge=0, le=100)] = 0.5  # BLEU


def run_retraining(
    settings: StudySettings, policy: PromotionPolicy, listener: ProgressListener
) -> RetrainingEvent:
    output_directory = settings.output_directory
    registry = _open_registry(output_directory, policy.name)
    with (
        lock_output_directory(output_directory, RETRAIN.command) as directory_id,
        _record_failure(output_directory),
    ):
        history = RetrainingHistory.read(output_directory)
        champion = retry_tracking_call(partial(registry.find_version, CHAMPION_ALIAS))
        if champion and champion.tags.get(_DIRECTORY_ID_TAG, directory_id) != directory_id:
            raise InputError(
                f"The champion of {policy.name} was scored on the gate of another output "
                "directory. Use that --out or another --name, or delete the alias in MLflow."
            )
        listener.show_status(Status("checking the data"))
        inputs = read_inputs(settings)
        gate = Gate.read_or_create(output_directory, inputs, policy.gate)
        if "" in gate.image_digests and settings.missing_images != "blank":
            raise InputError("The gate has sentences with no image. Give --missing-images blank.")
        inputs, overlap_count = gate.exclude_from(inputs)
        fingerprint = compute_digest(
            compute_fingerprint(settings, inputs), policy.name, policy.margin, gate.targets
        )
        if champion and fingerprint == history.fingerprint:
            event = RetrainingEvent(Outcome.UNCHANGED, "The data, settings and code are unchanged.")
        else:
            if champion:  # report a missing plugin before training
                StoredBundle.read_directory(
                    retry_tracking_call(partial(registry.download_bundle, champion))
                ).check_plugins()
            if overlap_count:
                _logger.warning(
                    f"Leaving out {overlap_count:,} sentences whose text or image is in the gate."
                )
            study_type = replace(RETRAIN, tags={GATE_TAG: str(gate.directory)})
            with open_executor(settings) as executor:
                results = run_stages(settings, study_type, inputs, directory_id, executor, listener)
                if results.failures:
                    raise StudyError(" ".join(["Nothing was registered.", *results.failures]))
                listener.show_status(Status("scoring on the gate"))
                run_id = next(x.run for x in results.systems if x.seed is None)
                score_bundles = partial(score_on_gate, gate, executor, settings.cache)
                event = retry_tracking_call(
                    partial(
                        _decide_promotion,
                        registry,
                        run_id,
                        gate,
                        score_bundles,
                        policy.margin,
                        fingerprint,
                        directory_id,
                    )
                )
        history.append_event(event, output_directory)
    return event


def roll_back_champion(
    output_directory: StoragePath, name: str, version: int | None
) -> RetrainingEvent:
    """Move the champion alias to `version`, or else to the version that the champion replaced."""
    if not RetrainingHistory.read(output_directory).decisions:
        raise InputError(
            f"{output_directory} has no retraining to roll back. Check --name and --out."
        )
    registry = _open_registry(output_directory, name)
    with lock_output_directory(output_directory, RETRAIN.command):
        champion = registry.find_version(CHAMPION_ALIAS)
        number = version or int(champion.tags.get(REPLACED_TAG, 0) if champion else 0)
        if not number:
            raise InputError(f"{name} has no earlier champion. Name a version: --rollback N.")
        if not (restored_version := registry.find_version(number)):
            raise InputError(f"{name} has no version {number}.")
        if champion and champion.number > restored_version.number:
            registry.set_version_tags(champion, {"outcome": Outcome.ROLLED_BACK})
        registry.set_champion_alias(restored_version)
        message = f"Version {number} of {name} is the champion again."
        RetrainingHistory.read(output_directory).append_event(
            event := RetrainingEvent(Outcome.ROLLED_BACK, message, champion=number),
            output_directory,
        )
    return event


def _open_registry(output_directory: StoragePath, name: str) -> ModelRegistry:
    if isinstance(output_directory, S3Path) and not os.environ.get("MLFLOW_TRACKING_URI"):
        raise InputError(
            "With --out on S3, set MLFLOW_TRACKING_URI. A registry kept on this host would be "
            "lost with it, and the next model promoted unchecked."
        )
    return ModelRegistry(get_tracking_uri(output_directory), name)


def _decide_promotion(
    registry: ModelRegistry,
    run_id: str,
    gate: Gate,
    score_bundles: Callable[[Mapping[str, Path]], dict[str, float]],
    margin: float,
    fingerprint: str,
    directory_id: str,
) -> RetrainingEvent:
    candidate, champion = registry.register_version(run_id), registry.find_version(CHAMPION_ALIAS)
    version_label = f"Version {candidate.number} of {registry.name}"
    if champion and champion.number == candidate.number:
        return RetrainingEvent(
            Outcome.UNCHANGED,
            f"{version_label} is already the champion.",
            fingerprint,
            champion.number,
        )
    if champion and candidate.tags.get("outcome") == Outcome.ROLLED_BACK:
        message = (
            f"{version_label} was refused: it was rolled back. "
            f"`--rollback {candidate.number}` restores it."
        )
        return RetrainingEvent(Outcome.REFUSED, message, fingerprint, champion.number)

    # Both come from the registry, so the scored bundles are those that would be served.
    versions = {"candidate": candidate, "champion": champion}
    bleu = score_bundles({role: registry.download_bundle(x) for role, x in versions.items() if x})
    score_text = f"{bleu['candidate']:.2f} BLEU on the gate"
    best, is_accepted = BestChampion(candidate.number), True
    if champion:
        best = find_best_champion(champion, registry.find_version)
        best_bleu = bleu["champion"] + best.bleu_difference
        is_accepted = bleu["candidate"] >= best_bleu - margin
        score_text += f", against {bleu['champion']:.2f} for version {champion.number}"
        if best.bleu_difference:
            score_text += (
                f" and {best_bleu:.2f} for version {best.number}, the best champion so far"
            )
    outcome = Outcome.PROMOTED if is_accepted else Outcome.REFUSED
    tags: dict[str, object] = {f"gate_bleu.{role}": value for role, value in bleu.items()}
    tags[_DIRECTORY_ID_TAG] = directory_id
    registry.set_version_tags(
        candidate, {"outcome": outcome, "gate": gate.split, "margin": margin} | tags
    )
    if champion and not is_accepted:
        message = f"{version_label} was refused: {score_text}, and the margin is {margin:g}."
        return RetrainingEvent(outcome, message, fingerprint, champion.number, bleu)
    if champion:
        best = best.apply_promotion(candidate.number, bleu["candidate"] - bleu["champion"])
        registry.set_version_tags(candidate, {REPLACED_TAG: champion.number})
    registry.set_version_tags(candidate, best.to_tags())
    registry.set_champion_alias(candidate)
    return RetrainingEvent(
        outcome,
        f"{version_label} is the champion: {score_text}.",
        fingerprint,
        candidate.number,
        bleu,
    )


@contextmanager
def _record_failure(output_directory: StoragePath) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, StorageError):
            is_expected = isinstance(error, InputError | StudyError)
            failure = RetrainingEvent(
                Outcome.FAILED, str(error) if is_expected else type(error).__name__
            )
            with suppress(InputError, StorageError):
                RetrainingHistory.read(output_directory).append_event(failure, output_directory)
        raise
