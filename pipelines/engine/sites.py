"""Hooks that read or edit a site, which is a named activation of the forward pass. Both backends use them."""

from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn


class Site(NamedTuple):
    name: str
    """`residual`, or `attention_output` or `mlp_output` for what block `layer` adds to the residual stream."""
    layer: int = 0


class Term(NamedTuple):
    """A block adds `multiplier` times the output of `module` to the residual stream."""

    module: nn.Module
    multiplier: float


LOGITS = Site("logits")

Hook = Callable[[Tensor], object]
"""Receives a site's tensor, which it may edit in place. A later layer may overwrite it, so keep only copies."""
Hooks = Mapping[Site, Hook]
Sublayers = Mapping[Site, list[Term]]
"""The terms that sum to each attention and MLP site, in call order."""


def residual_site(layer: int) -> Site:
    """Layer 0 is the input to the first block, and layer i is the output of block i."""
    return Site("residual", layer)


def chain_hooks(first: Hooks, second: Hooks) -> Hooks:
    """Return the hooks of both. At a site that both have, `second` sees the edits of `first`."""
    shared = {site: lambda x, site=site: (first[site](x), second[site](x)) for site in first if site in second}
    return {**first, **second, **shared}


class _StopForward(BaseException):
    """Unwinds transformers' forward pass, which has no other way to end early."""


@contextmanager
def attach_hooks(blocks: nn.ModuleList, sublayers: Sublayers, hooks: Hooks, last_layer: int | None) -> Generator[None]:
    """Call `hooks` with [batch, tokens, width] tensors. With `last_layer`, the `with` body ends at that layer."""

    def visit_layer(layer: int, residual: Tensor) -> None:
        if hook := hooks.get(residual_site(layer)):
            hook(residual)
        if layer == last_layer:
            raise _StopForward

    def before_block(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
        visit_layer(0, args[0] if args else kwargs["hidden_states"])

    def after_block(layer: int, _: nn.Module, __: Any, output: Any) -> None:
        visit_layer(layer, get_hidden_states(output))

    with ExitStack() as handles, suppress(_StopForward):
        for layer in range(len(blocks) + 1):
            if layer != last_layer and residual_site(layer) not in hooks:
                continue
            if layer == 0:
                handles.enter_context(blocks[0].register_forward_pre_hook(before_block, with_kwargs=True))
            else:
                handles.enter_context(blocks[layer - 1].register_forward_hook(partial(after_block, layer)))
        for site in hooks.keys() - {LOGITS}:
            if site.name != "residual":
                outputs: list[Tensor] = []
                record_term = partial(_record_term, hooks[site], sublayers[site], outputs)
                for term in sublayers[site]:
                    handles.enter_context(term.module.register_forward_hook(record_term))
        yield


def _record_term(hook: Hook, terms: list[Term], outputs: list[Tensor], _: nn.Module, __: Any, output: Any) -> None:
    """Record one term's output. After the last term, call `hook` on their sum and apply its edit to that output."""
    last = get_hidden_states(output)
    outputs.append(last := last if last.dim() == 3 else last[None])
    if len(outputs) < len(terms):
        return
    if [term.multiplier for term in terms] == [1]:
        hook(last)
    else:
        total = sum((term.multiplier * x.view_as(last) for term, x in zip(terms, outputs, strict=True)), 0 * last)
        hook(edited := total.clone())
        last += (edited - total) / terms[-1].multiplier
    outputs.clear()


def get_hidden_states(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]
