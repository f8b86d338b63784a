"""`mmtlab metrics`."""

import os
from argparse import Namespace
from contextlib import suppress

from mmtlab.serving.metrics import PUBLIC_PATHS, create_metrics_app
from mmtlab.serving.server import create_server_socket, get_server_url, run_server
from mmtlab.storage import parse_storage_path
from mmtlab.utils.retry import INITIAL_RETRY_TIMEOUT


def run_command(options: Namespace) -> None:
    directories = dict.fromkeys(map(parse_storage_path, options.directories or ["runs"]))
    app = create_metrics_app(list(directories))
    with create_server_socket(options.host, options.port) as socket, suppress(KeyboardInterrupt):
        os.environ["MMTLAB_PATIENCE"] = str(INITIAL_RETRY_TIMEOUT)  # a scrape reports an outage
        print(f"Metrics are at {get_server_url(socket)}/metrics", flush=True)
        run_server(app, socket, PUBLIC_PATHS)
