"""Free memory, and transfers between the host and a device."""

import gc
import math
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

# For cgroup v2 and v1: the controller's directory, the limit file, the usage file, and memory.stat's page cache field.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
)
# The RuntimeError messages of torch's CPU allocator, and of CUDA calls that bypass its caching allocator.
_ALLOCATION_FAILURES = ("can't allocate memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


def get_free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        # Count torch's cached memory as free, except the fragments between live tensors, which large arrays cannot use.
        gaps = torch.cuda.memory_stats(device).get("inactive_split_bytes.all.current", 0)
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) - gaps
        return torch.cuda.mem_get_info(device)[0] + cached
    return get_free_host_bytes(Path("/proc"), Path("/sys/fs/cgroup"))


def get_free_host_bytes(proc: Path, cgroups: Path) -> int:
    """Return the minimum of the free memory of the machine and of each enclosing cgroup."""
    if not (proc / "meminfo").exists():
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    free = _read_field(proc / "meminfo", "MemAvailable:") * 1024
    membership = proc / "self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for mount, limit, usage, cache_field in _CGROUP_FILES:
            if line.split(":")[1] != mount:
                continue
            for directory in (cgroups / mount / level for level in (group, *group.parents)):
                if (directory / limit).exists() and (allowed := (directory / limit).read_text().strip()) != "max":
                    # The file cache counts as usage but is reclaimed on demand.
                    used = int((directory / usage).read_text()) - _read_field(directory / "memory.stat", cache_field)
                    free = min(free, int(allowed) - used)
    return max(free, 0)


def _read_field(path: Path, name: str) -> int:
    lines = path.read_text().splitlines() if path.exists() else []
    return next((int(line.split()[1]) for line in lines if line.split()[0] == name), 0)


def release_cached_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    is_allocation_failure = any(message in str(error) for message in _ALLOCATION_FAILURES)
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or is_allocation_failure


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`, but on a CPU it allocates through NumPy, whose huge pages cause far fewer page faults."""
    if device.type != "cpu" or not math.prod(shape):
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def start_download(tensors: list[Tensor]) -> Callable[[], list[np.ndarray]]:
    """Copy tensors to the host asynchronously. Return a function that waits for the copies."""
    tensors = [x.view(torch.uint16) if x.dtype == torch.bfloat16 else x for x in tensors]
    if not tensors[0].is_cuda:
        return lambda: [x.cpu().numpy() for x in tensors]
    stream = get_side_stream(tensors[0].device, "download")
    stream.wait_stream(torch.cuda.current_stream(tensors[0].device))
    with torch.cuda.stream(stream):
        copies = [x.to("cpu", non_blocking=True) for x in tensors]
    for x in tensors:
        x.record_stream(stream)
    event = stream.record_event()

    def wait_for_copies() -> list[np.ndarray]:
        event.synchronize()
        return [x.numpy() for x in copies]

    return wait_for_copies


@cache
def get_side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """Return one cached stream per `device` and `purpose`, because torch keeps a separate memory pool per stream."""
    return torch.cuda.Stream(device)
