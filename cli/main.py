"""The entry point: runs a command, and prints a user error as one line."""

import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Generator
from contextlib import contextmanager

import typer

from ..pipelines.errors import is_user_error
from . import analysis_commands, label_commands, maintenance_commands, study_commands
from .terminal import TerminalProgress

app = typer.Typer(
    description="Store a language model's activations once, then probe them on CPUs.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for commands in (study_commands, analysis_commands, label_commands, maintenance_commands):
    app.add_typer(commands.app)


@contextmanager
def _handle_stop_signals() -> Generator[None]:
    """Treat SIGTERM and SIGHUP like Ctrl-C, so that workers commit their work before the command exits."""
    received_signals: list[int] = []

    def raise_interrupt(signal_number: int, _frame: object) -> None:
        received_signals.append(signal_number)
        raise KeyboardInterrupt  # Ray propagates no other exception out of a blocking call.

    previous_handlers = {
        number: signal.signal(number, raise_interrupt)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    except BaseException:
        if not received_signals:
            raise
        TerminalProgress().note("stopped; committed work is kept, and the same command resumes from it")
        sys.exit(128 + received_signals[0])
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _skip_final_garbage_collection() -> None:
    """Exclude all objects from garbage collection at exit, which is slow once torch is imported."""
    if "triton" not in sys.modules:  # Triton would report the frozen objects as leaks.
        gc.freeze()


def main() -> None:
    atexit.register(_skip_final_garbage_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):  # An unencodable character must not end the command.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _handle_stop_signals():
            app(prog_name="layertap")
    except Exception as error:
        if os.environ.get("LAYERTAP_TRACEBACK") or not is_user_error(error):
            raise
        TerminalProgress().print_error(str(error))
        sys.exit(1)
