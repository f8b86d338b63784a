"""Runs a command, and prints its status, seconds and peak bytes.

It is a small process of its own because Linux starts a child's peak at its parent's.
"""

import json
import resource
import subprocess
import sys
import time

start_time = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
seconds = time.perf_counter() - start_time
print(json.dumps([status, seconds, 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss]))
