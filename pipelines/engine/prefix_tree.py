"""Sequences merged into a prefix tree, so that shared tokens run once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

TAG_SHIFT = 32
"""A tagged token is `tag << TAG_SHIFT | token_id`, where `tag` is an index into `SteeringTable`."""


def split_tags(tagged_tokens: Sequence | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the int64 token ids and the tags, each in the shape of `tagged_tokens`."""
    tags, tokens = np.divmod(np.asarray(tagged_tokens, np.int64), 1 << TAG_SHIFT)
    return tokens, tags


def count_shared_tokens(a: tuple[int, ...], b: tuple[int, ...]) -> int:
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


@dataclass(frozen=True)
class PrefixTree:
    """Nodes in depth-first order: each sequence adds a branch of the tokens that it does not share."""

    tokens: np.ndarray
    tags: np.ndarray
    positions: np.ndarray
    sequence_indices: np.ndarray
    """The index of the sequence that added each node. This field and those above have shape [nodes]."""
    paths: np.ndarray
    """The node index of every token of the concatenated sequences."""
    starts: np.ndarray
    """[sequences + 1]: each sequence's offset in `paths`."""

    @staticmethod
    def from_sequences(sequences: Sequence[tuple[int, ...]]) -> "PrefixTree":
        """Build the tree. A sequence shares nodes only with the previous one, so sort `sequences` first."""
        shared = np.array([0, *map(count_shared_tokens, sequences, sequences[1:])])
        lengths = np.array([len(sequence) for sequence in sequences])
        starts = np.concatenate([[0], lengths.cumsum()])
        indices = np.repeat(np.arange(len(sequences)), lengths)
        positions = np.arange(starts[-1]) - starts[indices]
        is_new = positions >= shared[indices]
        paths = is_new.cumsum() - 1
        for previous, start, count in zip(starts.tolist(), starts[1:].tolist(), shared[1:].tolist(), strict=False):
            paths[start : start + count] = paths[previous : previous + count]
        branches = (sequence[count:] for sequence, count in zip(sequences, shared.tolist(), strict=True))
        tokens, tags = split_tags(np.fromiter(chain.from_iterable(branches), np.int64))
        return PrefixTree(tokens, tags, positions[is_new], indices[is_new], paths, starts)
