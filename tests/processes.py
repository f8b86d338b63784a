"""Runs the `mmtlab` command in a child process.

Importing torch and MLflow takes 8 s, so the child is forked from a server that has imported
them. It imports mmtlab itself, under its own environment and `PYTHONPATH`.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["preloaded_libraries"])


class ForkedCommand:
    """`python -m mmtlab` with `arguments`, started at once. Use it in a `with` block."""

    def __init__(self, arguments, environment):
        self._arguments, self._directory = arguments, tempfile.TemporaryDirectory()
        self._output_files = [Path(self._directory.name, name) for name in ("stdout", "stderr")]
        self.process = _CONTEXT.Process(
            target=_run_main, args=(arguments, environment, self._output_files)
        )
        self.process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.join()
        self._directory.cleanup()

    def wait(self, timeout):
        self.process.join(timeout)
        stdout, stderr = (file.read_text() for file in self._output_files)
        if self.process.exitcode is None:
            raise subprocess.TimeoutExpired(self._arguments, timeout, stdout, stderr)
        return subprocess.CompletedProcess(self._arguments, self.process.exitcode, stdout, stderr)


def _run_main(arguments, environment, output_files):
    for descriptor, file in enumerate(output_files, 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv[1:] = arguments
    runpy.run_module("mmtlab", run_name="__main__", alter_sys=True)
