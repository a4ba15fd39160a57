"""Finds the modules whose outputs a block adds to the residual stream.

Architectures differ in post-norms, multipliers and parallel branches, so nothing is looked up by model type. A block's
change to the residual stream is regressed on its children's outputs, and accepted only if their sum reproduces it.
"""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .sites import Site, Sublayers, Term, get_hidden_states

_MLP_NAME = re.compile(r"mlp|moe|feed_?forward|ffn|^fc\d")
_TOLERANCE_IN_EPS = 2
_ModuleOutputs = dict[nn.Module, list[Any]]


def find_sublayers(blocks: nn.ModuleList, run_model: Callable[[], object]) -> Sublayers:
    """Return the terms of each `attention_output` and `mlp_output` site that the model has."""
    inputs: dict[nn.Module, Tensor] = {}
    outputs: _ModuleOutputs = {}

    def record_input(block: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
        inputs[block] = (args[0] if args else kwargs["hidden_states"]).clone()

    with ExitStack() as handles:
        for block in blocks:
            handles.enter_context(block.register_forward_pre_hook(record_input, with_kwargs=True))
            for module in (block, *block.children()):
                handles.enter_context(module.register_forward_hook(partial(_record_output, outputs)))
        run_model()
    return {
        Site(name, layer): terms
        for layer, block in enumerate(blocks, 1)
        for name, terms in _group_terms(block, _fit_terms(block, inputs[block], outputs), list(outputs)).items()
    }


def _record_output(outputs: _ModuleOutputs, module: nn.Module, _: Any, output: Any) -> None:
    output = get_hidden_states(output)
    outputs.setdefault(module, []).append(output.clone() if isinstance(output, Tensor) else None)


def _fit_terms(block: Any, block_input: Tensor, outputs: _ModuleOutputs) -> list[Term]:
    """Return the terms in call order, or none if the block's output is not its input plus such terms."""
    # Dropout is excluded since it repeats another child's output. Gemma 4's `layer_scalar` scales the block's output.
    children = {child for child in block.children() if not isinstance(child, nn.Dropout | nn.Identity)}
    before, after = block_input.double(), outputs[block][0].double() / getattr(block, "layer_scalar", 1)
    candidates = {
        module: calls[0].reshape(before.shape).double()
        for module, calls in outputs.items()
        if module in children and len(calls) == 1 and calls[0] is not None and calls[0].numel() == before.numel()
    }
    if not candidates:
        return []
    # Weight each element by 1 / magnitude, or the rounding error of a few huge activations would dominate the fit.
    magnitudes = before.abs() + after.abs()
    weights = 1 / (magnitudes + magnitudes.median(-1, keepdim=True).values).clamp(min=1e-30)
    features = torch.stack([(output * weights).flatten() for output in candidates.values()], 1).cpu()
    target = ((after - before) * weights).flatten().cpu()
    multipliers = [0, 1, *(value for name, value in vars(block).items() if name.endswith("multiplier"))]
    solution = torch.linalg.lstsq(features, target[:, None], driver="gelsd").solution[:, 0].tolist()
    coefficients = [min(multipliers, key=lambda multiplier: abs(multiplier - value)) for value in solution]
    error = (features @ features.new_tensor(coefficients) - target).square().mean().sqrt()
    if not error <= _TOLERANCE_IN_EPS * torch.finfo(block_input.dtype).eps:
        return []
    return [Term(module, value) for module, value in zip(candidates, coefficients, strict=True) if value]


def _group_terms(block: nn.Module, terms: list[Term], call_order: list[nn.Module]) -> dict[str, list[Term]]:
    """Return `terms` by site name: attention before the first MLP module, then MLP. Skip per-layer embeddings."""
    names = {module: name for name, module in block.named_children()}
    mlp_indices = (index for index, module in enumerate(call_order) if _MLP_NAME.search(names.get(module, "")))
    mlp_start = next(mlp_indices, len(call_order))
    groups: dict[str, list[Term]] = {}
    for term in (term for term in terms if "per_layer" not in names[term.module]):
        is_attention = call_order.index(term.module) < mlp_start
        groups.setdefault("attention_output" if is_attention else "mlp_output", []).append(term)
    return groups
