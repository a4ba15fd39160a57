"""Checks that torch can run on the GPUs that Ray assigned to this process, and diagnoses why not."""

import ctypes
import os

from ..errors import InputError

_MINIMUM_DRIVER = {12: 525, 13: 580}
"""The oldest NVIDIA driver release for each major version of CUDA."""
_INSTALL_HINT = "see https://pytorch.org/get-started/locally/"


def check_gpus(gpu_count: int) -> None:
    """Raise `InputError`, with the cause and the fix, unless `gpu_count` GPUs each run a kernel."""
    if gpu_count and (cause := diagnose_gpus(gpu_count)):
        raise InputError(
            f"torch cannot use the GPU that Ray assigned to a worker: {cause}, or run on CPUs with "
            "--set gpus_per_worker=0"
        )


def diagnose_gpus(gpu_count: int) -> str | None:
    """Return the cause and the fix if torch cannot run on the first `gpu_count` visible GPUs, and otherwise None."""
    import torch

    if not (torch.version.cuda or torch.version.hip):
        return f"torch {torch.__version__} is a CPU-only build; install a CUDA build ({_INSTALL_HINT})"
    visible_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if visible_count < gpu_count:
        return (torch.version.cuda and _diagnose_driver(torch.version.cuda)) or (
            f"only {visible_count} of {gpu_count} GPUs are visible with CUDA_VISIBLE_DEVICES="
            f"{os.environ.get('CUDA_VISIBLE_DEVICES')!r}; compare that variable, and Ray's --num-gpus, with "
            "`nvidia-smi -L` on the node"
        )
    return next(filter(None, map(_diagnose_kernel_launch, range(gpu_count))), None)


def get_driver_cuda_version() -> tuple[int, int] | None:
    """Return the newest CUDA version that the NVIDIA driver supports, or None if there is no driver."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    library.cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def _diagnose_driver(torch_cuda_version: str) -> str | None:
    required_major = int(torch_cuda_version.partition(".")[0])
    release = _MINIMUM_DRIVER.get(required_major)
    required = f"NVIDIA driver {release} or later" if release else f"an NVIDIA driver for CUDA {required_major}"
    if (supported := get_driver_cuda_version()) is None:
        return f"the node has no NVIDIA driver (libcuda.so.1); install {required} (in Docker, pass --gpus all)"
    if supported[0] < required_major:
        return (
            f"the NVIDIA driver is too old: it supports CUDA {supported[0]}.{supported[1]} and torch is built for "
            f"CUDA {torch_cuda_version}; install {required} or a torch build for CUDA {supported[0]} ({_INSTALL_HINT})"
        )
    return None


def _diagnose_kernel_launch(index: int) -> str | None:
    import torch

    try:
        torch.ones(1, device=f"cuda:{index}").add(1).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            first_line = str(error).strip().partition("\n")[0]
            return f"a test kernel failed ({first_line}); check the GPU's state and processes with `nvidia-smi`"
        name, (major, minor) = torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index)
        return (
            f"torch {torch.__version__} has no kernels for the {name} (sm_{major}{minor}), "
            f"only for {', '.join(torch.cuda.get_arch_list())}; install a build for it ({_INSTALL_HINT})"
        )
    return None
