"""Starts `Host` actors, and keeps idle ones so that a run does not wait for torch and transformers to import.

A host is idle if it was prestarted, so that its imports overlap the driver's, or if an earlier run released it.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .connection import call_after_disconnect, get_worker_environment, is_embedded
from .host import GPU_RUNTIME_ENV, Host
from .placement import Placement
from .ray_compat import ray

_lock = threading.RLock()
_idle_hosts: list[tuple[int, Any]] = []
"""The GPU count and handle of each idle host. It stays empty on a joined cluster, whose resources are shared."""


def prestart_hosts(placement: Placement, preload: Callable[[], None]) -> None:
    for _ in range(placement.workers):
        # If `preload` fails, loading the worker fails in the same way and reports the error.
        (handle := _start_host(placement)).preload.remote(get_worker_environment(), preload)
        _idle_hosts.append((placement.gpus, handle))
    call_after_disconnect(_idle_hosts.clear)


def trim_idle_hosts() -> None:
    """Kill the idle hosts, except for one without GPUs."""
    with _lock:
        retained_hosts = [(gpu_count, handle) for gpu_count, handle in _idle_hosts if not gpu_count][:1]
        for gpu_count, handle in _idle_hosts:
            if (gpu_count, handle) not in retained_hosts:
                ray.kill(handle)
        _idle_hosts[:] = retained_hosts


def acquire_host(placement: Placement) -> Any:
    """Return the handle of a host with the resources of `placement`: an idle one, or else a new one."""
    with _lock:
        if handles := [handle for gpu_count, handle in _idle_hosts if gpu_count == placement.gpus]:
            _idle_hosts.remove((placement.gpus, handles[0]))
            with suppress(ray.exceptions.RayError):
                if not placement.gpus:  # A released host may have exited.
                    ray.get(handles[0].ping.remote())
                return handles[0]
        trim_idle_hosts()  # Idle hosts may have reserved the GPUs that the new host needs.
    return _start_host(placement)


def release_host(handle: Any, placement: Placement) -> None:
    """Cache a host of the embedded Ray for a later run if it has no GPUs, and otherwise kill it."""
    if placement.gpus or not is_embedded():
        ray.kill(handle)
        return
    handle.unload.remote()
    with _lock:
        _idle_hosts.append((0, handle))
    call_after_disconnect(_idle_hosts.clear)
    trim_idle_hosts()


def _start_host(placement: Placement) -> Any:
    options: dict[str, Any] = {"runtime_env": GPU_RUNTIME_ENV} if placement.gpus else {}
    # On the embedded Ray, reserve no cores: an idle cached host would keep them from tasks.
    cpus = 0 if is_embedded() else placement.cpus
    actor_class: Any = ray.remote(num_cpus=cpus, num_gpus=placement.gpus, **options)(Host)
    return actor_class.remote()
