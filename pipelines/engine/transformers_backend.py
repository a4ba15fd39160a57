"""The plain path: transformers' own forward pass and cache."""

import inspect
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .errors import ModelError
from .sites import LOGITS, Hooks, Sublayers, attach_hooks
from .sublayers import find_sublayers


class TransformersBackend:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.config = module.config.get_text_config()
        self.body, self.blocks = _find_blocks(module, self.config)
        self._slices_logits = "logits_to_keep" in inspect.signature(module.forward).parameters
        self.cache_argument = find_cache_argument(module)
        rope = getattr(self.config, "rope_parameters", None) or {}
        self.rope_switch_length: int | None = None
        """Beyond this many tokens the rotary frequencies change for the whole sequence, which invalidates a cache."""
        if "long_factor" in rope:
            self.rope_switch_length = rope["original_max_position_embeddings"]

    @cached_property
    @torch.no_grad()
    def sublayers(self) -> Sublayers:
        embeddings = self.module.get_input_embeddings().weight
        tokens = torch.arange(262, 266, device=embeddings.device)[None] % len(embeddings)
        return find_sublayers(self.blocks, lambda: self.module(input_ids=tokens, use_cache=False))

    def attach_hooks(self, hooks: Hooks, last_layer: int | None = None) -> AbstractContextManager[None]:
        needs_sublayers = any(site.name not in ("residual", LOGITS.name) for site in hooks)
        return attach_hooks(self.blocks, self.sublayers if needs_sublayers else {}, hooks, last_layer)

    def forward(
        self, tokens: Tensor, hooks: Hooks, logit_count: int = 1, cache: Any = None, use_cache: bool = False
    ) -> tuple[Tensor, Any]:
        """Return the logits of the last `logit_count` positions of tokens [batch, length], and the extended cache."""
        options = {self.cache_argument: cache} if use_cache else {}
        if self._slices_logits:
            # If `logits_to_keep` is an int, Gemma 4 skips earlier positions in its later blocks, but hooks need them.
            positions = torch.arange(tokens.shape[1] - logit_count, tokens.shape[1])
            options["logits_to_keep"] = positions if hooks else logit_count
        with self.attach_hooks(hooks):
            output = self.module(input_ids=tokens, use_cache=use_cache, return_dict=True, **options)
            return output.logits[:, -logit_count:].to(tokens.device), output.get(self.cache_argument)

    def run_to_layer(self, tokens: Tensor, hooks: Hooks, last_layer: int) -> None:
        """Run tokens [batch, length] through the blocks up to `last_layer`, and compute no logits."""
        with self.attach_hooks(hooks, last_layer):
            self.module(input_ids=tokens, use_cache=False)


def find_cache_argument(module: nn.Module) -> str:
    """Return the parameter of `module.forward` that takes the cache, which differs by model and by version."""
    parameters = inspect.signature(module.forward).parameters
    return next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")


def _find_blocks(module: Any, config: Any) -> tuple[Any, nn.ModuleList]:
    block_count = getattr(config, "num_hidden_layers", None)
    for parent in getattr(module.base_model, "language_model", module.base_model).modules():
        for child in parent.children():
            if isinstance(child, nn.ModuleList) and len(child) == block_count:
                return parent, child
    raise ModelError(f"cannot find the blocks of this {config.model_type} model; use a decoder model")
