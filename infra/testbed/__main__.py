"""Starts the test cluster, runs a command or a shell on its head, and stops the cluster."""

import os
import signal
import sys
import tempfile
from pathlib import Path

from testbed import servers
from testbed.cluster import REQUIRED_PROGRAMS, Cluster
from testbed.hosts import CHECKOUT


def main(command: list[str]) -> int:
    if missing_programs := servers.find_missing_programs(*REQUIRED_PROGRAMS):
        sys.exit(f"The test cluster needs {', '.join(missing_programs)}. See docs/cluster.md.")
    # Directories among the arguments are visible on the head, and on no other host.
    visible_directories = tuple(
        Path(argument).resolve() for argument in command if Path(argument).is_dir()
    )
    with (
        tempfile.TemporaryDirectory(prefix="mmtlab-testbed-") as directory,
        Cluster(Path(directory), visible_directories) as cluster,
    ):
        print(f"The cluster is up. Use --out s3://{servers.BUCKET}/NAME.", file=sys.stderr)
        signal.signal(signal.SIGINT, lambda *_: None)  # the command handles Ctrl-C
        return cluster.head.popen(*command or ["bash", "--norc"], cwd=CHECKOUT).wait()


os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
sys.exit(main(sys.argv[1:]))
