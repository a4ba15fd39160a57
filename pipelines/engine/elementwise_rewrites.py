"""Replaces norms, rotary embeddings and gated activations with fused equivalents, in place.

A module is replaced only if it matches the fused formula on random float32 inputs, whatever its architecture.
"""

import copy
import inspect
import types
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .forward_context import current_context
from .linear_rewrites import ModuleInputs

ACTIVATIONS = {"silu": functional.silu, "gelu_tanh": partial(functional.gelu, approximate="tanh")}
_ROTARY_FUNCTION = "apply_rotary_pos_emb"


def _generate_inputs(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _matches_output(function: Callable[[], Any], expected: Any) -> bool:
    try:
        torch.testing.assert_close(function(), expected, rtol=1e-4, atol=1e-5)
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError):
        return False
    return True


def fuse_norms(module_inputs: ModuleInputs) -> None:
    for module, calls in module_inputs.items():
        norm: Any = module
        eps, weight = getattr(norm, "variance_epsilon", getattr(norm, "eps", None)), getattr(norm, "weight", None)
        if "RMSNorm" not in type(norm).__name__ or eps is None or any(len(arguments) != 1 for arguments in calls):
            continue
        width = calls[0][0].shape[-1]
        x = _generate_inputs(3, width) * torch.tensor([[1e-3], [1], [1e3]])
        module_copy = copy.deepcopy(norm).to("cpu", torch.float32)
        if weight is not None and weight.shape != (width,):
            continue
        # Gemma scales by 1 + weight, which must be computed in float32.
        for scale in [None] if weight is None else [weight, 1 + weight.float()]:
            expected = functional.rms_norm(x, (width,), None if scale is None else scale.cpu().float(), eps)
            if _matches_output(partial(module_copy, x), expected):
                norm.forward = partial(_apply_rms_norm, scale, eps)
                break


def _apply_rms_norm(weight: Tensor | None, eps: float, x: Tensor) -> Tensor:
    return functional.rms_norm(x if weight is None else x.to(weight.dtype), x.shape[-1:], weight, eps).to(x.dtype)


def fuse_gated_mlps(module_inputs: ModuleInputs, apply_gated_activation: Callable[..., Tensor]) -> None:
    for module, calls in module_inputs.items():
        mlp: Any = module
        if not all(hasattr(mlp, name) for name in ("gate_proj", "up_proj", "down_proj")) or len(calls[0]) != 1:
            continue
        module_copy, x = copy.copy(mlp), 20 * _generate_inputs(1, 4, 64)
        vars(module_copy).update(gate_proj=lambda x: x + 1, up_proj=lambda x: x.flip(-1), down_proj=lambda x: x - 2)
        for name, activation in ACTIVATIONS.items():
            if _matches_output(partial(module_copy, x), activation(x + 1) * x.flip(-1) - 2):
                fused = partial(apply_gated_activation, activation=name)
                mlp.forward = partial(_run_gated_mlp, mlp.gate_proj, mlp.up_proj, mlp.down_proj, fused)


def _run_gated_mlp(gate: nn.Module, up: nn.Module, down: nn.Module, fused: Callable[..., Tensor], x: Tensor) -> Tensor:
    return down(fused(gate(x), up(x)))


def apply_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Rotate the first `rotary_dim` columns of x [tokens, heads, dim] in place. cos and sin: [tokens, rotary_dim]."""
    first, second = x[..., : cos.shape[1]].chunk(2, -1)
    (cos_first, cos_second), (sin_first, sin_second) = cos[:, None].chunk(2, -1), sin[:, None].chunk(2, -1)
    rotated = (first * cos_first).addcmul_(second, sin_first, value=-1)
    second.mul_(cos_second).addcmul_(first, sin_second)
    first.copy_(rotated)


def fuse_rotary_embeddings(module_inputs: ModuleInputs, rotate: Callable[[Tensor, Tensor, Tensor], None]) -> None:
    """Give each attention module a copy of its `forward` that calls `rotate` instead of transformers' function."""
    for module in module_inputs:
        forward = inspect.unwrap(type(module).forward)
        if _ROTARY_FUNCTION in forward.__code__.co_names:
            namespace = _build_rotary_globals(inspect.getmodule(forward), rotate)
            rebound = types.FunctionType(forward.__code__, namespace, None, forward.__defaults__, forward.__closure__)
            rebound.__kwdefaults__ = forward.__kwdefaults__
            module.forward = partial(_dispatch_forward, types.MethodType(rebound, module), module.forward)


def _dispatch_forward(packed: Callable[..., Any], plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return (packed if current_context.get() else plain)(*args, **kwargs)


def _build_rotary_globals(source_module: Any, rotate: Callable[[Tensor, Tensor, Tensor], None]) -> dict[str, Any]:
    original = getattr(source_module, _ROTARY_FUNCTION)

    def apply_fused(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 4 or not _is_half_rotation(original, args[0].shape[-1], args[2].shape[-1]):
            return original(*args, **kwargs)
        query, key, cos, sin = args
        for x in (query, key):
            rotate(x[0].transpose(0, 1), cos[0], sin[0])
        return query, key

    return vars(source_module) | {_ROTARY_FUNCTION: apply_fused}


@cache
def _is_half_rotation(function: Callable[..., Any], head_dim: int, rotary_dim: int) -> bool:
    x, (cos, sin) = _generate_inputs(1, 2, 3, head_dim), _generate_inputs(2, 1, 3, rotary_dim)
    if rotary_dim % 2 or rotary_dim > head_dim:
        return False
    expected = x.clone()
    apply_rotary(expected[0].transpose(0, 1), cos[0], sin[0])
    return _matches_output(lambda: function(x, x, cos, sin), (expected, expected))
