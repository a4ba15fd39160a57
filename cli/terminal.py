"""Progress bars and messages on standard error."""

import sys
import time
from collections.abc import Generator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from ..pipelines.formatting import escape_control_characters
from ..pipelines.progress import Progress, ProgressCallback

_LOG_INTERVAL_SECONDS = 30


def create_console(stderr: bool = False) -> Console:
    # Piped output is never wrapped, so that each row and message stays one line.
    stream = sys.stderr if stderr else sys.stdout
    return Console(file=stream, markup=False, highlight=False, emoji=False, width=None if stream.isatty() else 10_000)


class TerminalProgress(Progress):
    """Draws progress bars. If stderr is not a terminal, logs a line every 30 seconds and at the end of each stage."""

    def __init__(self) -> None:
        self._console = create_console(stderr=True)
        self._bars = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TextColumn("{task.fields[state]}", markup=False),
            bars.TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )

    @contextmanager
    def stage(self, title: str, total: int | None = None) -> Generator[ProgressCallback]:
        meter, title = _RateMeter(total), escape_control_characters(title)
        task = self._bars.add_task(title, total=total, state="starting" if total else "")
        last_log_time = time.monotonic()

        def advance(steps: int, tokens: int) -> None:
            nonlocal last_log_time
            meter.add(steps, tokens)
            self._bars.update(task, advance=steps, state=str(meter))
            if self._bars.disable and time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
                self.note(f"{title}: {meter}")
                last_log_time = time.monotonic()

        self._bars.start()
        try:
            yield advance
        finally:
            self._bars.remove_task(task)
            if not self._bars.tasks and not self._bars.disable:
                self._bars.stop()
        if total:
            self.note(f"{title}: {meter}")

    def note(self, message: str) -> None:
        self._console.print(escape_control_characters(message), style="dim", soft_wrap=True)

    def warn(self, message: str) -> None:
        self._console.print(Text("warning: ", "yellow") + Text(escape_control_characters(message)), soft_wrap=True)

    def print_error(self, message: str) -> None:
        self._console.print(Text("error: ", "red") + Text(escape_control_characters(message)), soft_wrap=True)


class _RateMeter:
    def __init__(self, total: int | None) -> None:
        self._total, self._start_time, self._steps, self._tokens = total or 1, time.monotonic(), 0, 0

    def add(self, steps: int, tokens: int) -> None:
        if not (self._steps or self._tokens or steps or tokens):  # Exclude model loading from the elapsed time.
            self._start_time = time.monotonic()
        self._steps, self._tokens = self._steps + steps, self._tokens + tokens

    def __str__(self) -> str:
        seconds, fraction = max(time.monotonic() - self._start_time, 1e-9), min(1, self._steps / self._total)
        if not fraction and not self._tokens:
            return "running"
        rate = self._format_rate(seconds)
        if fraction == 1:
            return f"done in {seconds:,.1f} s, {rate}"
        if fraction < 0.02:  # Omit the remaining time: samples run concurrently, so early estimates are wrong.
            return f"{fraction:.0%}, {rate}"
        return f"{fraction:.0%}, {rate}, {timedelta(seconds=round(seconds / fraction - seconds))} left"

    def _format_rate(self, seconds: float) -> str:
        if (count := self._tokens or self._steps) < seconds:
            return f"{seconds / count:,.1f} s/{'token' if self._tokens else 'step'}"
        return f"{count / seconds:,.0f} tokens/s" if self._tokens else f"{count / seconds:,.1f}/s"
