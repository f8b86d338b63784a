"""The translation service. Images are accepted only as content, never as a path or a URL."""

import asyncio
import base64
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import resources

from starlette.applications import Starlette
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route
from starlette.types import Message

from mmtlab.serving.batching import Batcher
from mmtlab.utils.errors import InputError

PUBLIC_PATHS = ("/", "/health")
MAX_CHARACTERS = 1000
MAX_REQUEST_BYTES = 20 << 20
MAX_CONCURRENT_REQUESTS = 128  # with MAX_REQUEST_BYTES, this bounds memory
_UPLOAD_TIMEOUT_SECONDS = 60


def create_translation_app(batcher: Batcher, refresh_seconds: float) -> Starlette:
    page = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    request_slots = asyncio.Semaphore(MAX_CONCURRENT_REQUESTS)

    async def handle_translate(request: Request) -> Response:
        if request_slots.locked():
            raise HTTPException(503, "Too many requests are waiting.", {"Retry-After": "1"})
        async with request_slots:
            try:
                async with asyncio.timeout(_UPLOAD_TIMEOUT_SECONDS):
                    source, image = await _parse_request(_limit_body_size(request))
            except TimeoutError:
                raise HTTPException(408, "The request took too long to arrive.") from None
            if batcher.model.requires_images and not image:
                raise InputError("This model needs an image: send one as `image`.")
            return JSONResponse(await batcher.translate(source, image))

    async def describe_model(_: Request) -> Response:
        return JSONResponse(
            {
                "model": batcher.model.label,
                "pair": str(batcher.model.pair),
                "reads_images": batcher.model.reads_images,
                "sentences": batcher.sentence_count,
                "batches": batcher.batch_count,
            }
        )

    @asynccontextmanager
    async def run_background_tasks(_: Starlette) -> AsyncIterator[None]:
        tasks = [
            asyncio.create_task(batcher.process_queue()),
            asyncio.create_task(batcher.poll_registry(refresh_seconds)),
        ]
        yield
        for task in tasks:
            task.cancel()

    routes = [
        Route("/", lambda _: HTMLResponse(page)),
        Route("/health", lambda _: JSONResponse({"status": "ok"})),
        Route("/model", describe_model),
        Route("/translate", handle_translate, methods=["POST"]),
    ]
    handlers = {HTTPException: _create_error_response, InputError: _create_error_response}
    return Starlette(routes=routes, exception_handlers=handlers, lifespan=run_background_tasks)


def _create_error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    return JSONResponse({"error": str(error)}, 400)


def _limit_body_size(request: Request) -> Request:
    size_error = HTTPException(413, f"A request can have at most {MAX_REQUEST_BYTES >> 20} MB.")
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise size_error
    received_bytes = 0

    async def receive_message() -> Message:
        nonlocal received_bytes
        message = await request.receive()
        if (received_bytes := received_bytes + len(message.get("body", b""))) > MAX_REQUEST_BYTES:
            raise size_error
        return message

    return Request(request.scope, receive_message)


async def _parse_request(request: Request) -> tuple[str, bytes]:
    if request.headers.get("content-type", "").lower().startswith("application/json"):
        source, image = _parse_json_body(await request.body())
    else:
        async with request.form(max_files=1, max_fields=10) as form:
            source, upload = form.get("source"), form.get("image")
            if upload and not isinstance(upload, UploadFile):
                raise InputError("`image` must be an uploaded file, not a path or an address.")
            image = await upload.read() if upload else b""
    if not isinstance(source, str):
        raise InputError("Send the sentence as `source`, in a form or in JSON.")
    if len(source) > MAX_CHARACTERS:
        raise HTTPException(413, f"`source` can have at most {MAX_CHARACTERS:,} characters.")
    return " ".join(source.split()), image


def _parse_json_body(body: bytes) -> tuple[object, bytes]:
    try:
        fields = json.loads(body)
        json.dumps(fields.get("source"), ensure_ascii=False).encode()  # rejects lone surrogates
        encoded = "".join((fields.get("image") or "").rpartition(";base64,")[2].split())
        return fields.get("source"), base64.b64decode(encoded, validate=True)
    except ValueError, TypeError, AttributeError, RecursionError:
        raise InputError(
            'Send {"source": SENTENCE, "image": the file\'s bytes in base64}. '
            "An image cannot be a path or an address."
        ) from None
