"""Fuses and packs the weights of any transformers module tree, in place."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .linear import Linear

ModuleInputs = dict[nn.Module, list[tuple[Any, ...]]]
"""The positional arguments of every call of each module in one forward pass."""


class _FusedProjections:
    """Projections that read the same tensor. The first call computes every output, and later calls read the cache."""

    def __init__(self, linear: Linear) -> None:
        self._linear = linear
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def project(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._outputs:
            self._input, self._outputs = x, dict(enumerate(self._linear(x)))
        output = self._outputs.pop(index)
        if not self._outputs:
            self._input = None
        return output


def fuse_projections(module_inputs: ModuleInputs) -> list[Linear]:
    """Replace each set of linear modules that read the same tensor with one `Linear`, and return those."""
    groups: defaultdict[Any, list[Any]] = defaultdict(list)
    for module, calls in module_inputs.items():
        if type(module) in (nn.Linear, Conv1D) and type(module.weight) is nn.Parameter and len(calls[0]) == 1:
            # An output width that is not a multiple of 16 would misalign the fused matmul.
            can_fuse = len(calls) == 1 and len(_get_weight(module)) % 16 == 0
            groups[(id(calls[0][0]), module.weight.dtype, module.bias is None) if can_fuse else module].append(module)
    linears = []
    for modules in groups.values():
        if len(modules) == 1 and not modules[0].weight.is_cpu:
            continue
        bias = None if modules[0].bias is None else torch.cat([module.bias for module in modules])
        linears.append(Linear([_get_weight(module) for module in modules], bias))
        projections = _FusedProjections(linears[-1])
        for index, module in enumerate(modules):
            module.forward = partial(projections.project, index)
            _release_parameter(module, "weight")
    return linears


def pack_experts(module_inputs: ModuleInputs) -> list[Linear]:
    """Replace each MoE expert's CPU weights by `Linear`s and return them. GPUs keep transformers' grouped matmul."""
    linears = []
    for module in module_inputs:
        experts: Any = module
        weight = getattr(experts, "gate_up_proj", None)
        is_standard = hasattr(experts, "is_transposed") and not getattr(experts, "has_post_expert_norm", False)
        if not (is_standard and type(weight) is nn.Parameter and weight.is_cpu and weight.is_floating_point()):
            continue
        gate_ups, downs = (_build_expert_linears(experts, name) for name in ("gate_up_proj", "down_proj"))
        experts.forward = partial(_run_experts, experts._apply_gate, gate_ups, downs)
        linears += gate_ups + downs
    return linears


def _build_expert_linears(experts: Any, name: str) -> list[Linear]:
    weights = getattr(experts, name).mT if experts.is_transposed else getattr(experts, name)
    biases = getattr(experts, f"{name}_bias") if experts.has_bias else [None] * len(weights)
    _release_parameter(experts, name)
    return [Linear([weight], bias) for weight, bias in zip(weights, biases, strict=True)]


def _run_experts(
    apply_gate: Any, gate_ups: list[Linear], downs: list[Linear], x: Tensor, expert_ids: Tensor, weights: Tensor
) -> Tensor:
    """x is [tokens, width], and `expert_ids` and the routing `weights` are [tokens, top_k]."""
    order = expert_ids.flatten().argsort()
    counts = expert_ids.flatten().bincount(minlength=len(downs)).tolist()
    inputs = x[order // expert_ids.shape[1]].split(counts)
    used = [expert for expert, count in enumerate(counts) if count]
    hidden = apply_gate(torch.cat([gate_ups[i](inputs[i])[0] for i in used])).split(counts)
    outputs = torch.cat([downs[i](hidden[i])[0] for i in used])[order.argsort()]
    return (outputs.view(*expert_ids.shape, -1) * weights[:, :, None]).sum(1).to(x.dtype)


def _get_weight(module: Any) -> Tensor:
    return module.weight.T if isinstance(module, Conv1D) else module.weight


def _release_parameter(module: nn.Module, name: str) -> None:
    """Replace the parameter `name` by an empty one, since transformers' code reads dtypes and devices from weights."""
    setattr(module, name, nn.Parameter(getattr(module, name).new_empty(0), requires_grad=False))
