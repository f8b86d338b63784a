"""`mmtlab serve`."""

from argparse import Namespace
from contextlib import suppress

from mmtlab.cli.system_options import parse_system_options
from mmtlab.models.plugins import load_plugins
from mmtlab.serving.batching import Batcher
from mmtlab.serving.server import create_server_socket, get_server_url, run_server
from mmtlab.serving.translation import PUBLIC_PATHS, create_translation_app
from mmtlab.utils.errors import InputError
from mmtlab.utils.hardware import configure_memory_management


def run_command(options: Namespace) -> None:
    if not options.refresh >= 0:
        raise InputError("--refresh must be a number of seconds, or 0.")
    with create_server_socket(options.host, options.port) as socket, suppress(KeyboardInterrupt):
        configure_memory_management()
        load_plugins(*options.plugin)
        batcher = Batcher(options.systems, parse_system_options(options))
        app = create_translation_app(batcher, options.refresh)
        print(f"Serving {batcher.model.label} at {get_server_url(socket)}", flush=True)
        run_server(app, socket, PUBLIC_PATHS)
