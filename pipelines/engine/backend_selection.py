"""Builds the fastest backend that reproduces a transformers model."""

import os
import shutil
import sysconfig
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from . import elementwise_rewrites
from .errors import ModelError, UnsupportedModelError, get_first_line
from .linear_rewrites import ModuleInputs, fuse_projections, pack_experts
from .memory import is_out_of_memory, release_cached_memory
from .model import Model
from .operator_check import check_operators
from .packed_backend import PackedBackend
from .self_check import check_packed_backend, compute_reference
from .transformers_backend import TransformersBackend


class _RewriteError(Exception):
    """The self-check failed after modules were replaced by fused ones in place, so the model must be built again."""


@torch.no_grad()
def build_model(build_module: Callable[[], Any], memory_share: float = 1.0) -> Model:
    """Build a `Model` from `build_module()`. If the self-check fails after fusing modules, rebuild it unfused."""
    # Disable TF32, which rounds float32 matmul inputs to a 10-bit mantissa, also in the reference pass.
    torch.set_float32_matmul_precision("highest")
    if torch.cuda.is_initialized():
        release_cached_memory()  # Reference cycles keep a previous model's rewritten modules allocated.
    try:
        return _build_checked_model(build_module(), memory_share, may_rewrite=True)
    except _RewriteError as error:
        reason = str(error)
    release_cached_memory()
    model = _build_checked_model(build_module(), memory_share, may_rewrite=False)
    if model.fast:
        warnings.warn(f"the model will be slower, since it runs without fused operations: {reason}", stacklevel=1)
    return model


def _build_checked_model(module: Any, memory_share: float, may_rewrite: bool) -> Model:
    plain, parameter_count = TransformersBackend(module.eval().requires_grad_(False)), module.num_parameters()
    embeddings = module.get_input_embeddings().weight
    vocabulary, device = len(embeddings), embeddings.device
    if device.type == "cuda":
        torch.cuda.set_device(device)  # CUDA graphs record on the current device.
    devices = {parameter.device for parameter in plain.body.parameters()}
    kernels, reference = _load_kernels(devices), compute_reference(plain, vocabulary, device)
    backend, why_plain, is_rewritten = None, None, False
    try:
        backend = PackedBackend(plain, device, kernels)
        backend.use_graphs = kernels is not None and device.type == "cuda" and len(devices) == 1
        check_operators(backend, vocabulary)
        # On several GPUs, accelerate wraps `forward` to move inputs between them. A rewrite would drop that wrapper.
        if is_rewritten := may_rewrite and len(devices) == 1:
            _rewrite_modules(backend, reference.tokens[:1, :2])
        check_packed_backend(backend, reference)
    except Exception as error:  # An unknown architecture can raise any exception type.
        if is_out_of_memory(error):
            raise
        is_expected = isinstance(error, UnsupportedModelError)
        backend, why_plain = None, str(error) if is_expected else f"the fast path failed ({get_first_line(error)})"
        if is_rewritten:
            raise _RewriteError(why_plain) from None
    return Model(
        plain_backend=plain,
        packed_backend=backend,
        why_plain=why_plain,
        n_layers=len(plain.blocks) + 1,
        width=reference.outputs[0].shape[-1],
        vocabulary=vocabulary,
        context=getattr(plain.config, "max_position_embeddings", None),
        n_parameters=parameter_count,
        stop_tokens=_get_stop_tokens(plain),
        dtype=embeddings.dtype,
        device=device,
        memory_share=memory_share,
    )


def _rewrite_modules(backend: PackedBackend, tokens: torch.Tensor) -> None:
    inputs: ModuleInputs = defaultdict(list)
    with ExitStack() as handles:
        # A quantizer may have replaced a module's `forward`, which a rewrite would discard.
        for module in (module for module in backend.plain.module.modules() if "forward" not in vars(module)):
            handles.enter_context(module.register_forward_pre_hook(lambda module, args: inputs[module].append(args)))
        backend.plain.forward(tokens, {})
    backend.linears = fuse_projections(inputs) + pack_experts(inputs)
    elementwise_rewrites.fuse_norms(inputs)
    elementwise_rewrites.fuse_rotary_embeddings(inputs, (backend.kernels or elementwise_rewrites).apply_rotary)
    if backend.kernels:
        elementwise_rewrites.fuse_gated_mlps(inputs, backend.kernels.apply_gated_activation)


def _load_kernels(devices: set[torch.device]) -> ModuleType | None:
    """Return the Triton kernels if they run on `devices`. Triton's interpreter runs them on a CPU, for tests."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        if any(device.type != "cuda" for device in devices):
            return None
        if min(map(torch.cuda.get_device_capability, devices)) < (8, 0) or not find_spec("triton"):
            warnings.warn("the model will be slower: GPU kernels need Triton and compute capability 8.0", stacklevel=1)
            return None
    try:
        from . import kernels

        x = torch.ones(1, 16, device=next(iter(devices)))
        kernels.apply_gated_activation(x, x, "silu")
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise ModelError(f"Triton cannot run kernels on this GPU: {_explain_triton_failure(error)}") from error
    return kernels


def _explain_triton_failure(error: Exception) -> str:
    if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
        return "no C compiler was found; install gcc on every node, or set CC"
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "Python.h was not found; install this Python's development headers on every node"
    return f"{get_first_line(error)}; check that the NVIDIA driver supports torch {torch.__version__}"


def _get_stop_tokens(backend: TransformersBackend) -> frozenset[int]:
    tokens: set[int] = set()
    for config in (backend.module.generation_config, backend.module.config, backend.config):
        ids = getattr(config, "eos_token_id", None)
        tokens.update([ids] if isinstance(ids, int) else ids or ())
    return frozenset(tokens)
