"""Variable-length sequences of token activations, which are read in batches if they do not fit in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .arrays import Floats, Ints

DEFAULT_MAX_BYTES = 2**30
_BATCH_BYTES = 2**20
_BLOCKS_PER_CHUNK = 256


@dataclass(frozen=True, eq=False)
class TokenSequences:
    """Sequence i consists of the `lengths[i]` rows of `source` from row `starts[i]`.

    Indexing selects sequences without reading them. Sequences of length 1 can be used as a matrix [rows, width].
    """

    source: Floats | Callable[[Ints], Floats]
    starts: Ints
    lengths: Ints
    width: int
    max_bytes: int = DEFAULT_MAX_BYTES

    @classmethod
    def from_array(cls, tokens: ArrayLike, lengths: ArrayLike) -> Self:
        """Split tokens [sum(lengths), width] into consecutive sequences of lengths [sequences]."""
        matrix, lengths = np.asarray(tokens, dtype=np.float32), check_lengths(lengths)
        if matrix.ndim != 2 or len(matrix) != lengths.sum():
            raise ValueError(f"tokens must have shape [sum(lengths)={lengths.sum()}, width], not {matrix.shape}")
        return cls(matrix, np.cumsum(lengths) - lengths, lengths, matrix.shape[1])

    @classmethod
    def from_reader(
        cls, read: Callable[[Ints], Floats], lengths: ArrayLike, width: int, max_bytes: int = DEFAULT_MAX_BYTES
    ) -> Self:
        """Read consecutive sequences with `read`, which maps ascending token indices to float32 [tokens, width].

        Tokens that fit in `max_bytes` are read once. Otherwise each pass reads them again, in chunks that keep
        at most `max_bytes` in memory, unless a single sequence exceeds a quarter of that.
        """
        lengths = check_lengths(lengths)
        sequences = cls(read, np.cumsum(lengths) - lengths, lengths, width, max_bytes)
        return sequences._load() if 4 * width * lengths.sum() <= max_bytes else sequences

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, selection: Ints | NDArray[np.bool_] | slice) -> Self:
        return replace(self, starts=self.starts[selection], lengths=self.lengths[selection])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(check_rows(self).read_tokens(), dtype, copy=copy)

    @property
    def is_in_memory(self) -> bool:
        return isinstance(self.source, np.ndarray)

    def split_tokens(self) -> Self:
        """Return each token as a sequence of length 1."""
        rows = self._get_token_rows()
        return replace(self, starts=rows, lengths=np.broadcast_to(np.intp(1), rows.shape))

    def read_tokens(self) -> Floats:
        """Return all tokens in order, as float32 [tokens, width]. The result may be a view of `source`."""
        if not isinstance(self.source, np.ndarray):
            return self._load().read_tokens()
        if len(self) and np.array_equal(self.starts[1:], self.starts[:-1] + self.lengths[:-1]):
            return self.source[self.starts[0] : self.starts[-1] + self.lengths[-1]]
        return self.source.take(self._get_token_rows(), axis=0)

    def iter_batches(self, min_rows: int = 0) -> Iterator[tuple[Ints, Floats]]:
        """Yield the indices [sequences] and the tokens [tokens, width] of consecutive batches.

        A batch has about `_BATCH_BYTES`, to fit in the CPU cache, or about `min_rows` tokens if that is larger.
        """
        batch_bytes = max(_BATCH_BYTES, 4 * self.width * min_rows)
        for indices in self._split_by_size(np.arange(len(self)), self.max_bytes // 4):
            chunk = self[indices]._load()
            for batch in chunk._split_by_size(np.arange(len(chunk)), batch_bytes):
                yield indices[batch], chunk[batch].read_tokens()

    def iter_shuffled_batches(self, batch_size: int, rng: np.random.Generator) -> Iterator[tuple[Ints, Floats]]:
        """Yield batches as `iter_batches` does, in random order, each of at most `batch_size` sequences."""
        chunk_bytes = self.max_bytes // 4
        chunks = [np.arange(len(self))]
        if not self.is_in_memory:
            # Consecutive rows are much faster to read, so shuffle blocks of consecutive sequences, then within chunks.
            blocks = self._split_by_size(chunks[0], chunk_bytes // _BLOCKS_PER_CHUNK)
            chunks = self._split_by_size(np.concatenate([blocks[i] for i in rng.permutation(len(blocks))]), chunk_bytes)
        for indices in chunks:
            chunk = self[indices]._load()
            for sample in np.array_split(rng.permutation(len(chunk)), -(-len(chunk) // batch_size)):
                for batch in chunk._split_by_size(sample, chunk_bytes):
                    yield indices[batch], chunk[batch].read_tokens()

    def map_tokens(self, function: Callable[[Floats], Floats]) -> Floats:
        """Apply `function` to the tokens [tokens, width] of each batch, and concatenate its results."""
        results = [function(tokens) for _, tokens in self.iter_batches()]
        return np.concatenate(results or [function(np.empty((0, self.width), np.float32))])

    def _get_token_rows(self) -> Ints:
        offsets = np.cumsum(self.lengths) - self.lengths
        return np.repeat(self.starts - offsets, self.lengths) + np.arange(self.lengths.sum())

    def _load(self) -> Self:
        """Return the same sequences with an array as their source."""
        if isinstance(self.source, np.ndarray):
            return self
        rows = np.unique(self._get_token_rows())
        tokens = np.asarray(self.source(rows), dtype=np.float32)
        if tokens.shape != (len(rows), self.width):
            raise ValueError(f"read must return shape {(len(rows), self.width)}, not {tokens.shape}")
        return replace(self, source=tokens, starts=np.searchsorted(rows, self.starts))

    def _split_by_size(self, indices: Ints, max_bytes: int) -> list[Ints]:
        """Split `indices` into consecutive parts of at most `max_bytes`, or of one sequence if that is larger."""
        ends, parts, start = np.cumsum(self.lengths[indices]) * (4 * self.width), [], 0
        while start < len(indices):
            limit = max_bytes + (ends[start - 1] if start else 0)
            stop = max(start + 1, int(np.searchsorted(ends, limit, side="right")))
            parts.append(indices[start:stop])
            start = stop
        return parts


def check_rows(features: ArrayLike | TokenSequences, width: int | None = None) -> TokenSequences:
    """Return features [rows, width] as sequences of length 1. Raises ValueError for any other shape."""
    if not isinstance(features, TokenSequences):
        matrix = np.asarray(features)
        if matrix.ndim != 2 or width not in (None, matrix.shape[1]):
            raise ValueError(f"features must have shape [rows, {width or 'width'}], not {matrix.shape}")
        return TokenSequences(matrix, np.arange(len(matrix)), np.ones(len(matrix), np.intp), matrix.shape[1])
    if (max_length := features.lengths.max(initial=1)) > 1:
        raise ValueError(f"features have up to {max_length} tokens per row; pool them, or use AggregatingFitter")
    return check_sequences(features, width)


def check_sequences(features: object, width: int | None = None) -> TokenSequences:
    """Return `features`. Raises ValueError unless they are `TokenSequences`, of `width` if that is not None."""
    if not isinstance(features, TokenSequences):
        raise ValueError(f"features must be TokenSequences, not {type(features).__name__}")
    if width not in (None, features.width):
        raise ValueError(f"features must have width {width}, not {features.width}")
    return features


def check_lengths(lengths: ArrayLike) -> Ints:
    """Return `lengths` as an array. Raises ValueError unless they are positive integers [sequences]."""
    array = np.asarray(lengths)
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 1)):
        raise ValueError(f"lengths must be positive integers [sequences], not {np.array2string(array, threshold=8)}")
    return array.astype(np.intp)
