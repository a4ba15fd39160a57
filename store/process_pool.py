"""Subprocesses that run Python functions outside the caller's GIL.

`concurrent.futures.ProcessPoolExecutor` is unsuitable: its workers outlive a parent that is killed, and it
cannot pass them a file descriptor.
"""

import os
import pickle
import subprocess
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any


class ProcessDiedError(Exception):
    """A subprocess exited during a call."""


class _Process:
    """A subprocess that exits when its connection closes, which also happens if the parent is killed."""

    def __init__(self, shared_descriptors: Sequence[int]) -> None:
        self.connection, child_connection = Pipe()
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONWARNINGS": ""}
        with child_connection:
            descriptor = child_connection.fileno()
            self.popen = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve_calls; serve_calls({descriptor})"],
                stdin=subprocess.DEVNULL,
                pass_fds=[descriptor, *shared_descriptors],
                env=environment,
                start_new_session=True,  # Ctrl-C must not end the subprocess: the parent needs it for its last commit.
            )
        self.terminate = weakref.finalize(self, _terminate_process, self.popen, self.connection)


def _terminate_process(popen: subprocess.Popen[bytes], connection: Connection) -> None:
    connection.close()
    popen.kill()
    popen.wait()


class ProcessPool:
    """A thread-safe pool. Each subprocess inherits `shared_descriptors` under the same numbers."""

    def __init__(self, process_count: int, shared_descriptors: Sequence[int] = ()) -> None:
        self._shared_descriptors = shared_descriptors
        self._idle: SimpleQueue[_Process] = SimpleQueue()
        for _ in range(process_count):
            self._idle.put(_Process(shared_descriptors))

    def call_function[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Run `function(*arguments)` on the main thread of an idle subprocess, and wait for the result.

        The function's exception and warnings are raised again here. If the subprocess exits, it is replaced and
        `ProcessDiedError` is raised.
        """
        process = self._idle.get()
        try:
            # Not `send`: its BytesIO raises during finalization if a traceback still references a view of its buffer.
            process.connection.send_bytes(pickle.dumps((function, arguments)))
            result, error, caught_warnings = process.connection.recv()
        except EOFError, OSError:
            process.terminate()
            exit_code, process = process.popen.returncode, _Process(self._shared_descriptors)
            raise ProcessDiedError(f"a subprocess exited with code {exit_code}") from None
        finally:
            self._idle.put(process)
        for message in caught_warnings:
            warnings.warn(message, stacklevel=2)
        if error:
            raise error
        return result


def serve_calls(descriptor: int) -> None:
    """In a subprocess, run each call received on the connection `descriptor`, until the parent closes it."""
    connection = Connection(descriptor)
    try:
        while True:
            function, arguments = connection.recv()
            result = error = None
            with warnings.catch_warnings(record=True) as caught_warnings:
                try:
                    result = function(*arguments)
                except Exception as raised:
                    error = raised
            connection.send((result, error, [str(warning.message) for warning in caught_warnings]))
    except EOFError, ConnectionError:
        return
