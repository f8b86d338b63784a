"""Dynamic batching: the requests that arrive while one batch is translated form the next batch."""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from mmtlab.corpus.parallel import Pair
from mmtlab.decoding.feature_extractor import ImageInputs
from mmtlab.decoding.manifest import Manifest
from mmtlab.serving.memory import HeapTrimmer
from mmtlab.studies.systems import ModelLocation, locate_model, resolve_system
from mmtlab.systems.checks import load_checked_system
from mmtlab.systems.protocols import TranslationSystem, create_images
from mmtlab.systems.resolution import REGISTRY_SCHEME
from mmtlab.systems.settings import SystemOptions
from mmtlab.utils.errors import InputError, StudyError

_MAX_BATCH_SIZE = 32
_logger = logging.getLogger(__name__)


class TranslationRequest(NamedTuple):
    source: str
    image: bytes
    response: asyncio.Future[dict[str, str]]


class ServedModel(NamedTuple):
    system: TranslationSystem
    label: str  # safe to show to a client
    pair: Pair
    reads_images: bool
    requires_images: bool  # an external system decides for itself whether it needs one

    @classmethod
    def load(cls, arguments: Sequence[str], options: SystemOptions) -> ServedModel:
        resolved = resolve_system(arguments, options)
        stored_model, reads_images = resolved.stored_model, resolved.spec.reads_images
        manifest = stored_model and stored_model.manifest
        members = manifest.members if isinstance(manifest, Manifest) else ()
        if any(member.blueprint.image_shape and not member.recipe for member in members):
            raise InputError(
                "This model was trained on precomputed features or annotations, so it cannot "
                "read an uploaded image. Use `mmtlab translate` with --features or --categories."
            )
        system = load_checked_system(resolved.spec)
        if stored_model and (load_backbones := getattr(system, "load_backbones", None)):
            load_backbones()
        requires_images = reads_images and bool(stored_model or options.guidance)
        return cls(system, resolved.label, resolved.pair, reads_images, requires_images)

    def translate_uploads(self, sources: Sequence[str], images: Sequence[bytes]) -> list[str]:
        inputs = ImageInputs([image or None for image in images] if any(images) else None)
        return self.system.translate(sources, create_images(inputs))


class Batcher:
    def __init__(self, arguments: Sequence[str], options: SystemOptions) -> None:
        self._arguments, self._options = arguments, options
        self._versions = self._locate_registered_models()
        self.model = ServedModel.load(arguments, options)
        self.batch_count = self.sentence_count = 0
        self._queue: asyncio.Queue[TranslationRequest] = asyncio.Queue()
        self._executor = ThreadPoolExecutor(1)
        self._heap_trimmer = HeapTrimmer()

    async def translate(self, source: str, image: bytes) -> dict[str, str]:
        request = TranslationRequest(source, image, asyncio.get_running_loop().create_future())
        self._queue.put_nowait(request)
        return await request.response

    async def process_queue(self) -> None:
        while True:
            requests = [await self._queue.get()]
            while len(requests) < _MAX_BATCH_SIZE and not self._queue.empty():
                requests.append(self._queue.get_nowait())
            await self._translate_batch(requests)
            await asyncio.wrap_future(self._executor.submit(self._heap_trimmer.trim_if_grown))

    async def poll_registry(self, interval_seconds: float) -> None:
        """Reload the model whenever its alias moves. An `interval_seconds` of 0 disables this."""
        while interval_seconds:
            await asyncio.sleep(interval_seconds)
            try:
                versions = await asyncio.to_thread(self._locate_registered_models)
                if versions != self._versions:
                    model = await asyncio.to_thread(
                        ServedModel.load, self._arguments, self._options
                    )
                    self.model, self._versions = model, versions
                    _logger.info("Now serving %s", self.model.label)
            except Exception as error:  # the next poll retries
                reason = (
                    error if isinstance(error, InputError | StudyError) else type(error).__name__
                )
                _logger.warning("Still serving %s: %s", self.model.label, reason)

    def _locate_registered_models(self) -> list[ModelLocation]:
        return [locate_model(x) for x in self._arguments if x.startswith(REGISTRY_SCHEME)]

    async def _translate_batch(self, requests: list[TranslationRequest]) -> None:
        model = self.model
        sources, images = (
            [request.source for request in requests],
            [request.image for request in requests],
        )
        try:
            translations = await asyncio.wrap_future(
                self._executor.submit(model.translate_uploads, sources, images)
            )
        except Exception as error:
            if len(requests) > 1:  # bisect, so that only the invalid request fails
                await self._translate_batch(requests[: len(requests) // 2])
                await self._translate_batch(requests[len(requests) // 2 :])
            else:
                # A new InputError has no traceback, whose frames would hold the decoded image.
                failure = InputError(str(error)) if isinstance(error, InputError) else error
                with suppress(asyncio.InvalidStateError):  # its request was cancelled
                    requests[0].response.set_exception(failure)
            return
        self.batch_count += 1
        self.sentence_count += len(requests)
        for request, translation in zip(requests, translations, strict=True):
            with suppress(asyncio.InvalidStateError):
                request.response.set_result({"translation": translation, "model": model.label})
