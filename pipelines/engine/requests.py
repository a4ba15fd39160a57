"""The requests and results of `Sampler`, and the state of its unfinished sequences."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from torch import Tensor

from .steering import Steering

SelectTokens = Callable[[Tensor, Tensor], Tensor]
"""Maps logits [rows, vocabulary] and int64 random keys [rows] to int64 tokens [rows], with -1 for non-finite logits."""


@dataclass(frozen=True)
class Request:
    key: Hashable
    prompt: tuple[int, ...]
    seed: int
    """64 bits that identify this sample's random stream."""
    prefix: tuple[int, ...] = ()
    """Completion tokens from an earlier run, after which sampling continues."""
    steering: Steering | None = None


@dataclass(frozen=True)
class Finished:
    key: Hashable
    tokens: tuple[int, ...]
    """The prefix and the new tokens, with the stop token if one was drawn."""
    truncated: bool


@dataclass(eq=False)
class SharedPrefix:
    """The prompt plus `Request.prefix`, which is prefilled once for all sequences that start with it."""

    tokens: tuple[int, ...]
    """Token ids, each with the index of its steering in the high bits."""
    waiting: deque["SequenceState"] = field(default_factory=deque)
    unfinished_count: int = 0
    pages: list[int] | None = None
    """The prefix's pages of the KV cache, or None until it has been prefilled."""
    slot: int = 0
    """The row of the per-sequence arrays: the recurrent states and the last token."""


@dataclass(eq=False)
class SequenceState:
    request: Request
    prefix: SharedPrefix
    tokens: list[int]
    """The completion so far."""
    pages: list[int] = field(default_factory=list)
    slot: int = 0
