"""The process's connection to Ray: to an existing cluster, or to an embedded Ray that it starts."""

import atexit
import logging
import os
import shutil
import signal
import sys
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from . import ray_compat
from .environment import Environment, get_forwarded_environment, override_environment
from .errors import ClusterError
from .ray_compat import ray

_PACKAGES = ("cli", "cluster", "pipelines", "probes", "store")

_lock = threading.Lock()
_address: str | None = None
_cleanup = ExitStack()
call_after_disconnect = _cleanup.callback


def connect(address: str | None = None, **embedded_options: Any) -> None:
    """Join the cluster at `address` or RAY_ADDRESS, or else start an embedded Ray, unless Ray is already initialized.

    The connection lasts until `disconnect` or process exit. `embedded_options` are passed to `ray.init`.
    Raises `ClusterError` if the cluster is unreachable, or if the process is connected to another address.
    """
    global _address
    address = _resolve_address(address)
    # By default Ray prints a traceback for each object reference that a stopped run drops, and a log summary at exit.
    os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    with _lock:
        with override_environment(ray_compat.EMBEDDED_ENVIRONMENT if address == "local" else {}):
            is_initialized = ray.is_initialized()  # This imports Ray.
        if is_initialized:
            if _address is not None and address not in ("local", _address):
                raise ClusterError(
                    f"already connected to another cluster; call layertap.cluster.disconnect() to join {address}"
                )
            return
        ray_compat.check_private_api()
        ray_compat.disable_auto_init()
        _cleanup.close()  # The program may have called ray.shutdown() itself.
        options, handler = {"logging_level": logging.ERROR, "log_to_driver": False}, signal.getsignal(signal.SIGTERM)
        if address == "local":
            ray_compat.start_embedded_ray(**options, **embedded_options)
        else:
            _join_cluster(address, **options)
        _address = address
        atexit.register(disconnect)  # Runs before Ray's exit hook, which would sleep to flush unused logs.
        ray_compat.suppress_worker_logs(_cleanup)
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray has replaced the program's handler.


def disconnect() -> None:
    """Leave the cluster that layertap joined, or stop the embedded Ray and its idle processes."""
    global _address
    if _address is not None:
        ray.shutdown()
        _cleanup.close()
        _address = None


def is_embedded() -> bool:
    return _address == "local"


def is_joined(address: str | None = None) -> bool:
    """Return whether `connect(address)` uses a cluster that layertap did not start, which may span machines."""
    if "ray" in sys.modules and ray.is_initialized():
        return not is_embedded()
    return _resolve_address(address) != "local"


def _resolve_address(address: str | None) -> str:
    return address or os.environ.get("RAY_ADDRESS") or "local"


def get_worker_environment() -> Environment:
    """Return the variables that a worker sets before it runs layertap. HOME locates the model cache.

    The result is empty on a joined cluster: Ray would send credentials unencrypted, so each node uses its own.
    """
    return {**get_forwarded_environment(), "HOME": str(Path.home())} if is_embedded() else {}


def _join_cluster(address: str, **options: Any) -> None:
    """Connect to `address` and upload the driver's copy of layertap, so that all nodes run the same version."""
    with tempfile.TemporaryDirectory() as staging_directory:
        package = Path(staging_directory, "layertap")
        for name in _PACKAGES:
            shutil.copytree(Path(__file__).parents[1] / name, package / name, ignore=shutil.ignore_patterns("*.pyc"))
        # Ray cannot merge two `py_modules` lists, so a job that sets `py_modules` must include layertap.
        runtime_env = {} if "py_modules" in ray_compat.get_job_runtime_env() else {"py_modules": [str(package)]}
        try:
            ray.init(address, runtime_env=runtime_env, **options)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            cause = str(error).partition("\n")[0]
            raise ClusterError(f"cannot join Ray at {address} ({cause}); check `ray status`") from None
