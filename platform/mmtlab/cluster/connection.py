"""Starts a local Ray or joins a cluster, with Ray's output redirected to a log file."""

import atexit
import logging
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import ray

import mmtlab
from mmtlab.cluster import IS_LOCAL
from mmtlab.utils.errors import InputError
from mmtlab.utils.gpus import get_usable_gpus
from mmtlab.utils.hardware import count_usable_cores
from mmtlab.utils.proxies import LOOPBACK_HOSTS, exempt_loopback_from_proxy
from mmtlab.utils.retry import get_retry_timeout

_OBJECT_STORE_BYTES = 256 << 20  # only names and scores pass through it
_FORWARDED_VARIABLES = (
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
)
_MAX_TEMP_DIRECTORY_BYTES = 36  # a socket's path has at most 107, and Ray adds about 70
# Without it, Ray shows all of a host's GPUs to work that was given none.
HIDE_GPUS_VARIABLE = "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"


def connect_to_ray(log_file: Path) -> None:
    exempt_loopback_from_proxy()
    _redirect_loggers(log_file)
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    with _redirect_standard_streams(log_file):  # Ray's C++ code bypasses logging
        if IS_LOCAL:
            _start_local_ray()
        else:
            _join_cluster()
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, sigterm_handler)  # Ray replaces the handler


def list_host_resources() -> list[Mapping[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _join_cluster() -> None:
    if os.environ["RAY_ADDRESS"].startswith(("ray://", "http://", "https://")):
        raise InputError(
            "RAY_ADDRESS must be `auto` or HOST:PORT, on one of the cluster's hosts. From "
            "elsewhere, submit the command as a Ray job."
        )
    # Ray logs a job's variables, so credentials come from each host's environment instead.
    forwarded = {name: os.environ[name] for name in _FORWARDED_VARIABLES if name in os.environ}
    code_environment = {
        "py_modules": [str(Path(mmtlab.__file__).parent)],
        "excludes": ["__pycache__"],
    }
    try:
        ray.init(
            configure_logging=False,
            log_to_driver=False,
            runtime_env=code_environment | {"env_vars": forwarded | _get_worker_variables()},
        )
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"Cannot join the cluster that RAY_ADDRESS names: {error}") from None


def _get_worker_variables() -> dict[str, str]:
    """The retry timeout is passed on, so that a worker that starts in an outage waits too."""
    return {"MMTLAB_PATIENCE": str(get_retry_timeout()), HIDE_GPUS_VARIABLE: "1"}


def _choose_temp_directory() -> str | None:
    """Return None for Ray's default, unless it is too long for socket paths, as under Slurm."""
    default = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or ""
    if len(os.fsencode(default)) <= _MAX_TEMP_DIRECTORY_BYTES:
        return None
    directory = tempfile.mkdtemp(prefix="mmtlab-ray-", dir="/tmp")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


def _start_local_ray() -> None:
    # Ray's head queries cloud metadata addresses, even with usage statistics off. A proxy on a
    # closed port blocks those requests. Workers receive the user's proxy variables instead.
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        blocking_proxy = {
            "http_proxy": f"http://127.0.0.1:{closed_socket.getsockname()[1]}",
            "no_proxy": ",".join(LOOPBACK_HOSTS),
        }
        user_proxy = {
            name: os.environ.get(name, os.environ.get(name.upper(), "")) for name in blocking_proxy
        }
        with _override_environment(blocking_proxy):
            ray.init(
                address="local",
                num_cpus=count_usable_cores(),
                num_gpus=len(get_usable_gpus()),
                _temp_dir=_choose_temp_directory(),
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                configure_logging=False,
                log_to_driver=False,
                runtime_env={"env_vars": user_proxy | _get_worker_variables()},
            )


def _redirect_loggers(log_file: Path) -> None:
    import ray.data  # each library configures its logger on import
    import ray.train
    import ray.tune  # noqa: F401

    log_file.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(log_file, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.raiseExceptions = False  # on a full disk, each message would print a traceback
    logging.captureWarnings(True)
    for name in ("ray", "ray.data", "ray.train", "ray.tune", "py.warnings"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
    # It would warn that each trial has no result files, which mmtlab has Tune not write.
    logging.getLogger("ray.tune.analysis").setLevel(logging.ERROR)


@contextmanager
def _redirect_standard_streams(log_file: Path) -> Iterator[None]:
    sys.stdout.flush()
    originals = {stream: os.dup(stream) for stream in (1, 2)}
    try:
        with log_file.open("ab") as file:
            for stream in originals:
                os.dup2(file.fileno(), stream)
        yield
    finally:
        for stream, original in originals.items():
            os.dup2(original, stream)
            os.close(original)


@contextmanager
def _override_environment(values: Mapping[str, str]) -> Iterator[None]:
    previous_values = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(previous_values)
