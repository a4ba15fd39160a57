"""The fast path: transformers' modules on one row of unpadded tokens, with the engine's attention."""

import copy
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from . import torch_attention
from .attention_spec import AttentionSpec
from .errors import UnsupportedModelError
from .forward_context import ATTENTION_IMPLEMENTATION, Attend, ForwardContext, PassThroughCache, Recur, current_context
from .linear import Linear
from .memory import upload
from .prefix_tree import PrefixTree
from .recurrent import RecurrentLayer, build_stateless_recur, find_recurrent_layers
from .sites import Hooks
from .transformers_backend import TransformersBackend, find_cache_argument


class PackedBackend:
    """Runs sequences concatenated into one row. It uses the modules of the backend `plain`, which remains usable."""

    def __init__(self, plain: TransformersBackend, device: torch.device, kernels: ModuleType | None) -> None:
        """Trace the model on two tokens. Raises `UnsupportedModelError` if the fast path cannot run it."""
        self.plain, self.device, self.kernels = plain, device, kernels
        self.attention: ModuleType = kernels or torch_attention
        self.page_size = 16 if kernels else 64
        """Tokens per KV cache page. Smaller pages let samples share more of a prompt, but slow down torch attention."""
        self.use_graphs = False
        self.linears: list[Linear] = []
        self.attention_specs: list[AttentionSpec] = []
        body = plain.body
        self._configs = list({id(m.config): m.config for m in body.modules() if hasattr(m, "config")}.values())
        self._cache_argument = find_cache_argument(body)
        _freeze_rotary_frequencies(body)
        for config in self._configs:
            # With "auto", a CUDA graph may copy expert weights for every token, and a full batch runs out of memory.
            if device.type == "cuda" and getattr(config, "_experts_implementation", None) == "auto":
                config._experts_implementation = "grouped_mm"

        tokens = torch.arange(2, device=device)
        self._base_call: tuple[Any, type] = (body, dict)
        """The outermost module that the model calls before its head, and the type of that module's output."""
        with ExitStack() as handles:
            for module in {body, plain.module.base_model} - {plain.module}:
                handles.enter_context(module.register_forward_hook(self._record_base_call))
            self.recurrent_layers: list[RecurrentLayer] = find_recurrent_layers(plain, tokens[None])
        recur = build_stateless_recur(self.recurrent_layers, tokens.cpu().numpy(), [0, 2])
        self._run(tokens, tokens, ForwardContext(self.attention_specs, _repeat_values, recur, is_tracing=True), {})
        if not self.attention_specs and not self.recurrent_layers:
            raise UnsupportedModelError(f"{plain.config.model_type} does not use transformers' attention interface")

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        recur: Recur,
        hooks: Hooks,
        last_layer: int | None = None,
    ) -> Tensor:
        """Run int64 tokens [tokens] and return the final norm's output [tokens, width].

        With `last_layer`, the pass ends at that layer and the result is empty.
        """
        return self._run(tokens, positions, ForwardContext(self.attention_specs, attend, recur), hooks, last_layer)

    def forward_tree(self, tree: PrefixTree, hooks: Hooks, last_layer: int | None = None) -> Tensor:
        """Like `forward`, on the nodes of `tree` and with no cache."""
        tokens, positions = upload(tree.tokens, self.device), upload(tree.positions, self.device)
        recur = build_stateless_recur(self.recurrent_layers, tree.paths, tree.starts)
        return self.forward(tokens, positions, self.attention.build_tree_attention(tree), recur, hooks, last_layer)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the logits of `forward`'s output [rows, width], by running the model with its decoder stubbed out."""
        base, output_type = self._base_call
        output = output_type(last_hidden_state=hidden_states[None])
        placeholder = torch.zeros(1, len(hidden_states), dtype=torch.long, device=self.device)
        forward, base.forward = vars(base).get("forward"), lambda *_, **__: output
        try:
            return self.plain.module(input_ids=placeholder, use_cache=False).logits[0].to(self.device)
        finally:
            vars(base).pop("forward") if forward is None else setattr(base, "forward", forward)

    def pack_weights(self) -> None:
        """Pack every weight now, for a long job. Otherwise `Linear` packs some only after a number of calls."""
        for linear in self.linears:
            linear.pack_weights()

    def _run(
        self, tokens: Tensor, positions: Tensor, context: ForwardContext, hooks: Hooks, last_layer: int | None = None
    ) -> Tensor:
        cache = {self._cache_argument: PassThroughCache(positions)}
        with self.plain.attach_hooks(hooks, last_layer), self._enter_context(context):
            output = self.plain.body(input_ids=tokens[None], position_ids=positions[None], use_cache=False, **cache)
            return output[0][0].to(self.device)
        return tokens[:0]

    @contextmanager
    def _enter_context(self, context: ForwardContext) -> Generator[None]:
        implementations = [config._attn_implementation for config in self._configs]
        token = current_context.set(context)
        try:
            for config in self._configs:
                config._attn_implementation = ATTENTION_IMPLEMENTATION
            yield
        finally:
            current_context.reset(token)
            for config, implementation in zip(self._configs, implementations, strict=True):
                config._attn_implementation = implementation

    def _record_base_call(self, module: nn.Module, _: Any, output: Any) -> None:
        self._base_call = module, type(output)


def _repeat_values(_: int, spec: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return value.repeat_interleave(spec.group_size, dim=1)


def _freeze_rotary_frequencies(body: nn.Module) -> None:
    """Make length-dependent rotary embeddings use their short-sequence frequencies in packed forward passes."""
    for module in body.modules():
        rope_type = getattr(module, "rope_type", None)
        if not any(name in str(rope_type) for name in ("dynamic", "longrope")):
            continue
        if not isinstance(rope_type, str):
            raise UnsupportedModelError("the rotary embeddings depend on both the sequence length and the layer type")
        frozen: Any = copy.deepcopy(module)
        frozen.rope_type, frozen.inv_freq = "default", frozen.original_inv_freq

        def forward(*args: Any, frozen: Any = frozen, original: Any = module.forward, **kwargs: Any) -> Any:
            return (frozen if current_context.get() else original)(*args, **kwargs)

        module.forward = forward
