"""A loaded model."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from .errors import ModelError
from .memory import get_free_bytes
from .packed_backend import PackedBackend
from .sites import Site
from .transformers_backend import TransformersBackend


@dataclass(frozen=True)
class Model:
    plain_backend: TransformersBackend
    packed_backend: PackedBackend | None
    why_plain: str | None
    """Why the model runs on transformers' own forward pass; None on the fast path."""
    n_layers: int
    """The number of blocks plus one, since layer 0 is the input to the first block."""
    width: int  # The hidden size.
    vocabulary: int  # The vocabulary size.
    context: int | None  # The maximum sequence length in tokens.
    n_parameters: int
    stop_tokens: frozenset[int]
    dtype: torch.dtype
    device: torch.device
    memory_share: float
    """The fraction of the device's free memory that this model's batches may use."""

    @property
    def fast(self) -> bool:
        return self.packed_backend is not None

    def get_packed_backend(self, length: int) -> PackedBackend | None:
        """Return `packed_backend`, or None if there is none or `length` exceeds the LongRoPE `rope_switch_length`."""
        limit = self.plain_backend.rope_switch_length
        if self.packed_backend is None or limit is None or length <= limit:
            return self.packed_backend
        warnings.warn(f"with LongRoPE, sequences of over {limit} tokens take the slower plain path", stacklevel=1)
        return None

    def get_memory_budget(self, device: torch.device | None = None) -> int:
        """Return the bytes that a batch may fill: this model's share of the free memory, less a margin."""
        device = device or self.device
        return int(get_free_bytes(device) * self.memory_share * (0.9 if device.type == "cuda" else 0.5))

    def count_tokens_within(self, budget: int) -> int:
        """Return how many tokens fit in a forward pass of `budget` bytes, assuming 32 * `width` values per token."""
        return budget // (32 * self.width * self.dtype.itemsize)

    def check_layers(self, layers: Iterable[int]) -> None:
        for layer in layers:
            if not 0 <= layer < self.n_layers:
                raise ModelError(f"the model has no layer {layer}; choose from 0 to {self.n_layers - 1}")

    def check_sites(self, sites: Iterable[Site]) -> None:
        for site in sites:
            self.check_layers([site.layer])
            if site.name != "residual" and site not in self.plain_backend.sublayers:
                model_type = self.plain_backend.config.model_type
                raise ModelError(f"this {model_type} model has no site {site.name!r} at layer {site.layer}")

    def check_tokens(self, tokens: Sequence[int], new_token_count: int = 0) -> None:
        """Raise `ModelError` if `tokens` is empty, has an invalid id, or with `new_token_count` exceeds the context."""
        if not tokens:
            raise ModelError("a sequence has no tokens; drop the empty text")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.vocabulary:
                raise ModelError(
                    f"token id {token} is outside the model's vocabulary of {self.vocabulary} tokens; "
                    "use the model's own tokenizer"
                )
        if self.context is not None and len(tokens) + new_token_count > self.context:
            new_tokens = f" and up to {new_token_count} new ones" if new_token_count else ""
            remedy = "shorten the text or lower max_new_tokens" if new_token_count else "shorten the text"
            raise ModelError(f"{len(tokens)} tokens{new_tokens} exceed the model's context of {self.context}; {remedy}")
