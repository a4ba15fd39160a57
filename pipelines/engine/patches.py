"""The inputs and results of patched decoding."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, eq=False)
class Patch:
    """Replaces one layer's activations at the positions that emit the decoded tokens."""

    layer: int
    vectors: np.ndarray
    """float32 [steps, width]. The first vector replaces the activations at the last position of `Run.tokens`."""
    expected_token_ids: Sequence[Collection[int]]
    """The expected token ids of each step. Patching stops after the first decoded token that is not among them."""
    site: str = "residual"

    def get_vectors(self, decoded: Sequence[int]) -> np.ndarray:
        """Return the vectors of the steps so far and of the next one, up to the first unexpected token."""
        steps = enumerate(zip(decoded, self.expected_token_ids, strict=False))
        mismatches = (i for i, (token, expected) in steps if token not in expected)
        return self.vectors[: next(mismatches, len(decoded)) + 1]


@dataclass(frozen=True, eq=False)
class Run:
    """Tokens to continue, once unpatched and once under each patch."""

    tokens: Sequence[int]
    patches: Sequence[Patch]
    logit_token_ids: Sequence[int]
    """The token ids whose logits at the first step are stored in `Trial.logits`."""
    finished: Callable[[Sequence[int]], bool]
    """Takes the tokens decoded so far, and returns whether to stop."""
    max_tokens: int
    read_residuals: Callable[[int], np.ndarray] | None = None
    """Returns a layer's stored residuals of `tokens`, float32 [tokens, width]. They speed up prefill on a CPU."""


@dataclass(eq=False)
class Trial:
    """One greedy continuation of `run`, under `patch` or, if that is None, unpatched."""

    run: Run
    patch: Patch | None
    tokens: list[int] = field(default_factory=list)
    """The decoded tokens."""
    logits: list[float] = field(default_factory=list)
    """The first step's logits of `run.logit_token_ids`."""
