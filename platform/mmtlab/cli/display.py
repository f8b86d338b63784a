"""Displays a study's status: a live table on a terminal, and plain lines on other streams."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TextIO

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table

from mmtlab.cli.diagnostics import route_logs
from mmtlab.outputs.status import ProgressListener, RunStatus, Status
from mmtlab.storage import StoragePath
from mmtlab.training.progress import ERROR_LOG_FILE, Progress, RunState

_HEADLINE_INTERVAL_SECONDS = 30


def create_console(file: TextIO) -> Console:
    """Return a console that interprets no markup, and wraps lines only on a terminal."""
    width = None if file.isatty() else 10_000
    return Console(file=file, markup=False, emoji=False, highlight=False, width=width)


@contextmanager
def display_progress() -> Iterator[ProgressListener]:
    """Show a study's progress and log messages on standard error, within a `with` block.

    A terminal gets a live table. Any other stream gets a line per stage and per finished run.

    Returns:
        A context manager, whose value is the `listener` for `run_study`.
    """
    # A duplicate descriptor, because descriptors 1 and 2 point to a log file while Ray starts.
    with (
        os.fdopen(os.dup(2), "w", encoding=sys.stderr.encoding, errors="replace") as stream,
        ExitStack() as stack,
    ):
        display: _PlainDisplay | _LiveDisplay = _PlainDisplay(stream)
        if stream.isatty():
            live = Live(console=create_console(stream), transient=True, auto_refresh=False)
            display = _LiveDisplay(stack.enter_context(live))
        with route_logs(display.show_message):
            yield display


def print_status(directory: StoragePath, status: Status, is_locked: bool) -> None:
    console = create_console(sys.stdout)
    if is_locked or status.stage == "finished":
        console.print(f"{directory}: {_StageTimer().format_headline(status)}", soft_wrap=True)
    else:
        console.print(
            f"{directory}: stopped while {status.stage}. The same command continues it.",
            soft_wrap=True,
        )
    if status.variants:
        console.print(_create_status_table(status, show_running=is_locked))
    for name, run in _list_named_runs(status):
        if run.progress.state.has_failed:
            console.print(
                f"{_format_outcome(name, run)}\n  log: {run.directory / ERROR_LOG_FILE}",
                soft_wrap=True,
            )


class _StageTimer:
    def __init__(self) -> None:
        self._start_time = self._stage_start_time = time.monotonic()
        self._stage = ""

    def format_elapsed_time(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._start_time), 60)
        return f"{minutes}:{seconds:02}"

    def format_headline(self, status: Status) -> str:
        stage_seconds = time.monotonic() - self._stage_start_time
        if status.stage != self._stage:
            self._stage, self._stage_start_time, stage_seconds = status.stage, time.monotonic(), 0
        parts, seconds_left = [status.stage], None
        if status.total:
            parts.append(f"{status.done:,} of {status.total:,}")
            seconds_left = (
                status.done and stage_seconds * (status.total - status.done) / status.done
            )
        elif status.stage == "training":
            ended_count = sum(_count_ended_runs(variant.runs) for variant in status.variants)
            planned_count = sum(
                variant.planned_trials + variant.planned_finals for variant in status.variants
            )
            parts.append(f"{ended_count} of {planned_count} runs")
            if best_bleu := max((variant.best_bleu or 0 for variant in status.variants), default=0):
                parts.append(f"best validation BLEU {best_bleu:.1f}")
            seconds_left = status.training_seconds_left
        if seconds_left:
            parts.append(
                f"about {seconds_left / 60:.0f} min left"
                if seconds_left > 90
                else f"about {seconds_left:.0f} s left"
            )
        return ", ".join(parts)


class _LiveDisplay:
    def __init__(self, live: Live) -> None:
        self._live, self._timer = live, _StageTimer()

    def show_status(self, status: Status) -> None:
        headline = f"[{self._timer.format_elapsed_time()}] {self._timer.format_headline(status)}"
        self._live.update(
            Group(headline, _create_status_table(status)) if status.variants else headline,
            refresh=True,
        )

    def show_message(self, line: str) -> None:
        self._live.console.print(line, soft_wrap=True)


class _PlainDisplay:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._timer, self._stage, self._last_headline_time = _StageTimer(), "", 0.0
        self._reported_runs: set[StoragePath] | None = None

    def show_status(self, status: Status) -> None:
        ended = {
            run.directory: (name, run)
            for name, run in _list_named_runs(status)
            if run.progress.state.has_ended
        }
        if status.variants:
            for directory, (name, run) in ended.items():
                if self._reported_runs is not None and directory not in self._reported_runs:
                    self.show_message(_format_outcome(name, run))
            self._reported_runs = set(ended)
        headline = self._timer.format_headline(status)
        if (
            status.stage != self._stage
            or time.monotonic() - self._last_headline_time > _HEADLINE_INTERVAL_SECONDS
        ):
            self._stage, self._last_headline_time = status.stage, time.monotonic()
            self.show_message(headline)

    def show_message(self, line: str) -> None:
        print(f"[{self._timer.format_elapsed_time()}] {line}", file=self._stream, flush=True)


def _list_named_runs(status: Status) -> list[tuple[str, RunStatus]]:
    return [
        (f"{variant.name} {run.label}", run) for variant in status.variants for run in variant.runs
    ]


def _count_ended_runs(runs: Sequence[RunStatus]) -> int:
    return sum(run.progress.state.has_ended for run in runs)


def _format_outcome(name: str, run: RunStatus) -> str:
    progress = run.progress
    if progress.state.has_failed:
        hosts = f" on {', '.join(dict.fromkeys(progress.hosts))}" if progress.hosts else ""
        return f"{name} {progress.state}{hosts}: {progress.cause}"
    epochs = f"{len(progress.epochs)} epoch{'s' * (len(progress.epochs) > 1)}"
    outcome = (
        f"{name} {progress.state} after {epochs}, validation BLEU {progress.get_best_bleu():.1f}"
    )
    return f"{outcome} ({device})" if (device := _format_device(progress)) else outcome


def _format_device(progress: Progress) -> str:
    return progress.device and f"{progress.device}, {progress.precision}"


def _create_status_table(status: Status, show_running: bool = True) -> Table:
    table = Table(
        "variant", "trials", "seeds", "pruned", "failed", "best BLEU", "device", box=box.SIMPLE_HEAD
    )
    table.add_column("training now" * show_running)
    for variant in status.variants:
        states = [run.progress.state for run in variant.runs]
        running_runs = [
            f"{run.label}, epoch {len(run.progress.epochs) + 1}/{run.epoch_limit}"
            for run in variant.runs
            if run.progress.state is RunState.RUNNING and show_running
        ]
        table.add_row(
            variant.name,
            f"{_count_ended_runs(variant.trials)}/{variant.planned_trials}",
            f"{_count_ended_runs(variant.finals)}/{variant.planned_finals}",
            str(states.count(RunState.PRUNED) or ""),
            str(sum(state.has_failed for state in states) or ""),
            "" if variant.best_bleu is None else f"{variant.best_bleu:.1f}",
            "; ".join(sorted({_format_device(run.progress) for run in variant.runs} - {""})),
            "; ".join(running_runs) if len(running_runs) < 3 else f"{len(running_runs)} runs",
        )
    return table


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print `rows`, of which the first is the header."""
    table = Table(*rows[0], box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for column in table.columns:
        column.overflow = "fold"
    for row in rows[1:]:
        table.add_row(*row)
    create_console(sys.stdout).print(table)
