"""The peak memory of the processes that a benchmark starts, on Linux."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


@contextmanager
def track_child_memory(name: str = "") -> Iterator[Callable[[], float]]:
    """Yield a function that returns the highest peak RSS, in GB, of the children whose name starts with `name`."""
    peaks, stop_event = [0], threading.Event()

    def poll_memory() -> None:
        while not stop_event.wait(0.25):
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error, OSError, IndexError):  # The child has exited.
                    if child.name().startswith(name):
                        peaks.append(int(Path(f"/proc/{child.pid}/status").read_text().split("VmHWM:")[1].split()[0]))

    threading.Thread(target=poll_memory, daemon=True).start()
    try:
        yield lambda: max(peaks) / 1e6
    finally:
        stop_event.set()
