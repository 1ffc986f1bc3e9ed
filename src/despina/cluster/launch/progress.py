"""Showing how far start-up or a long job has come, on standard error."""

import logging
import threading
import time
from typing import Self

import rich.progress
from rich.console import Console
from rich.filesize import decimal

from despina.protocol.messages import Progress
from despina.system.logs import current_logging

_LINE_EVERY_S = 5.0


class Stages:
    """A bar for each stage on a terminal, and otherwise plain lines. Any thread may report."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet)
        self._bars = rich.progress.Progress(
            rich.progress.SpinnerColumn(finished_text="✓"),
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=24),
            rich.progress.TextColumn("{task.fields[amount]}"),
            rich.progress.TimeElapsedColumn(),
            console=self._console,
            redirect_stdout=False,
        )
        self._lock = threading.Lock()
        self._stage: str | None = None
        self._line_at = 0.0
        self._open = False

    def __enter__(self) -> Self:
        self._open = True
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            self._open = False  # The threads of an interrupted download go on reporting.
            if self._bars.live.is_started:
                if failure is None:
                    self._finish_bar()
                self._bars.stop()

    def show(self, progress: Progress) -> None:
        self._show(progress, f"{progress.done / progress.total:.0%}" if progress.total else "")

    def show_count(self, progress: Progress) -> None:
        self._show(progress, f"{progress.done:,} of {progress.total:,}")

    def show_bytes(self, progress: Progress) -> None:
        self._show(progress, f"{decimal(progress.done)} of {decimal(progress.total)}")

    def _show(self, progress: Progress, amount: str) -> None:
        with self._lock:
            if not self._open:
                return
            begins, self._stage = progress.stage != self._stage, progress.stage
            if current_logging().as_json:
                if begins:
                    logging.getLogger(__name__).info("%s", progress.stage)
            elif self._console.is_interactive:
                self._draw_bar(progress, amount, begins)
            elif begins or time.monotonic() - self._line_at >= _LINE_EVERY_S:
                self._line_at = time.monotonic()
                line = progress.stage if begins or not amount else f"{progress.stage}: {amount}"
                self._console.out(line, highlight=False)

    def _draw_bar(self, progress: Progress, amount: str, begins: bool) -> None:
        if begins:
            self._finish_bar()
            self._bars.add_task(progress.stage, total=None, amount=amount)
            self._bars.start()
        self._bars.update(
            self._bars.task_ids[-1],
            total=progress.total or None,
            completed=progress.done,
            amount=amount,
        )

    def _finish_bar(self) -> None:
        if self._bars.task_ids:
            self._bars.update(self._bars.task_ids[-1], total=1, completed=1, amount="")
