"""`mmtlab ui`."""

import signal
import webbrowser
from argparse import Namespace
from contextlib import suppress

from mmtlab.api.outputs import find_output_directory, get_experiment_url
from mmtlab.outputs.directory import OutputDirectory
from mmtlab.tracking.ui import serve_ui


def run_command(options: Namespace) -> None:
    signal.signal(signal.SIGHUP, signal.default_int_handler)  # so that the server also exits
    directory = find_output_directory(options.directory or options.out)
    log_file = OutputDirectory(directory).local_logs_directory / "mlflow-ui.log"
    with (
        suppress(KeyboardInterrupt),
        serve_ui(directory, options.port, log_file) as (server_url, server),
    ):
        url = get_experiment_url(directory, server_url)
        print(f"MLflow is at {url}" + (" (Ctrl-C stops it)" if server else ""), flush=True)
        if not options.no_browser:
            webbrowser.open(url)
        if server:
            server.wait()
