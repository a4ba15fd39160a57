"""Launches a Triton kernel on the device of its first argument."""

from typing import Any

import torch
from torch import Tensor


def launch_kernel(kernel: Any, grid: tuple[int, ...], first: Tensor, *args: Any, **options: Any) -> None:
    # Triton uses the current device, which is not the tensor's in a model that spans several GPUs.
    with torch.cuda.device_of(first):
        kernel[grid](first, *args, enable_fp_fusion=True, **options)
