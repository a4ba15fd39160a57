"""Tests symbolic equivalence with Math-Verify, in a subprocess so that the timeout works from any thread."""

import atexit
import json
import os
import signal
import sys
import threading
from functools import lru_cache
from pathlib import Path
from subprocess import PIPE, Popen

TIMEOUT_CPU_SECONDS = 5.0
_WORKER_COMMAND = [sys.executable, "-P", str(Path(__file__).with_name("symbolic_worker.py"))]

_lock = threading.Lock()
_workers: dict[int, Popen[str]] = {}
"""Subprocesses by parent pid, so that a fork gets its own. Each starts on first use, and only it imports sympy."""


@lru_cache(maxsize=65_536)
def is_equivalent(gold: str, claim: str, cpu_seconds: float = TIMEOUT_CPU_SECONDS) -> bool:
    """Return whether two LaTeX expressions are equivalent. False if either is invalid or `cpu_seconds` is exceeded."""
    with _lock:
        if (worker := _workers.get(os.getpid())) is None:
            worker = _workers[os.getpid()] = Popen(_WORKER_COMMAND, stdin=PIPE, stdout=PIPE, text=True)
        assert worker.stdin and worker.stdout
        response = ""
        try:
            print(json.dumps([gold, claim, cpu_seconds]), file=worker.stdin, flush=True)
            response = worker.stdout.readline()
            if not response and worker.wait() != -signal.SIGPROF:
                raise ChildProcessError(
                    f"Math-Verify exited with status {worker.returncode} on gold={gold!r} and claim={claim[:80]!r}"
                )
        finally:
            if not response:  # Stop the worker, or its late response would be read as that of the next request.
                _stop_worker()
    return bool(response) and json.loads(response)


@atexit.register
def _stop_worker() -> None:
    if worker := _workers.pop(os.getpid(), None):
        worker.kill()
        worker.communicate()
