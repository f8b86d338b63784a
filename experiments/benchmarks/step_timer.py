"""Times a program that runs interleaved with others. The peers' Python imports it too."""

import json
import os
import re
import sys
import time
from pathlib import Path


class StepTimer:
    """Called after each step. After each round it prints its measurements and blocks on stdin."""

    def __init__(self, steps_per_round: int, warm_up_steps: int) -> None:
        self._steps_per_round, self._step_count = steps_per_round, -warm_up_steps
        self._sentence_count = self._token_count = 0
        self._seconds = self._start_time = 0.0

    def __call__(self, sentence_count: int, target_token_count: int) -> None:
        self._step_count += 1
        if self._step_count > 0:
            self._sentence_count += sentence_count
            self._token_count += target_token_count
        if self._step_count < 0 or self._step_count % self._steps_per_round:
            return
        measurements = {}
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        if self._step_count:
            self._seconds += time.perf_counter() - self._start_time
            measurements = {
                "sentences/s": self._sentence_count / self._seconds,
                "target tokens/s": self._token_count / self._seconds,
                "peak MB": read_peak_megabytes(),
            }
        print(json.dumps(measurements), file=sys.__stdout__, flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self._start_time = time.perf_counter()


def read_peak_megabytes() -> float:
    """Return the sum of the peak resident sizes of this process and its children."""
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    reports = [Path(f"/proc/{process}/status").read_text() for process in ("self", *children)]
    return sum(int(re.search(r"VmHWM:\s*(\d+)", report)[1]) for report in reports) / 1024
