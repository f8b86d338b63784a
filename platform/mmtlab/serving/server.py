"""Runs an ASGI application. Any address other than loopback requires a bearer token."""

import hmac
import ipaddress
import os
import socket
from collections.abc import Container

import uvicorn
from starlette.datastructures import URL, Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from mmtlab.utils.errors import InputError

_MIN_TOKEN_LENGTH = 16


def create_server_socket(host: str, port: int) -> socket.socket:
    token = os.environ.get("MMTLAB_TOKEN", "")
    if (token or not _is_loopback(host)) and len(token) < _MIN_TOKEN_LENGTH:
        raise InputError(
            f"Set MMTLAB_TOKEN to a secret of at least {_MIN_TOKEN_LENGTH} characters. Beyond "
            "loopback, clients must send it as `Authorization: Bearer TOKEN`."
        )
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}.") from None


def get_server_url(server_socket: socket.socket) -> str:
    host, port, *_ = server_socket.getsockname()
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def run_server(app: ASGIApp, server_socket: socket.socket, public_paths: Container[str]) -> None:
    """Serve `app` until interrupted. Requests for `public_paths` need no token."""
    token = os.environ.get("MMTLAB_TOKEN", "")

    async def authorise_request(scope: Scope, receive: Receive, send: Send) -> None:
        handler = app
        if scope["type"] == "http" and token and scope["path"] not in public_paths:
            authorization = Headers(scope=scope).get("authorization", "")
            if not hmac.compare_digest(authorization.encode(), f"Bearer {token}".encode()):
                error = {"error": "Send the token as `Authorization: Bearer TOKEN`."}
                handler = JSONResponse(error, 401, {"WWW-Authenticate": "Bearer"})
        elif scope["type"] == "http" and not token and not _is_loopback(URL(scope=scope).hostname):
            # Rejecting other Host headers prevents DNS rebinding.
            handler = JSONResponse({"error": "Use localhost, or set MMTLAB_TOKEN."}, 403)
        await handler(scope, receive, send)

    config = uvicorn.Config(
        authorise_request, log_level="warning", ws="none", timeout_graceful_shutdown=20
    )
    uvicorn.Server(config).run([server_socket])


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False
