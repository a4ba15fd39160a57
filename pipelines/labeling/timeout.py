"""A timeout for user code."""

import faulthandler
import signal
import threading
from collections.abc import Generator
from contextlib import contextmanager


class TimeoutInterrupt(BaseException):
    """Signals a timeout. As a BaseException, it is not caught by an `except Exception` in the interrupted code."""


def _raise_timeout(*_: object) -> None:
    raise TimeoutInterrupt


@contextmanager
def enforce_timeout(seconds: float, exit_on_hang: bool) -> Generator[None]:
    """Raise TimeoutInterrupt after `seconds`. With `exit_on_hang`, exit the process if the body runs 1 s longer."""
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError("enforce_timeout uses SIGALRM, so it must run in the main thread")
    previous_handler = signal.signal(signal.SIGALRM, _raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    if exit_on_hang:
        faulthandler.dump_traceback_later(seconds + 1, exit=True, file=2)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler or signal.SIG_DFL)
        if exit_on_hang:
            faulthandler.cancel_dump_traceback_later()
