"""Reading the features of examples from the store. A reader is picklable, so that each task reads its data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from .... import probes
from ....store import Selection

_BATCH_VALUES = 2**24


@dataclass(frozen=True)
class FeatureReader:
    """Reads the examples of one dataset. An example is the mean of consecutive rows of `selection`."""

    selection: Selection
    token_counts: np.ndarray
    """[examples]: the number of token rows of each example."""
    top_k: int = 0
    """The dataset's `top_k`. The store may contain more logits, which must not change a result."""
    site: str = "residual"

    def read(self, layer: int | None, token_ids: np.ndarray | None = None) -> np.ndarray:
        """Return float32 [examples, width] of `layer` or, for None, the probabilities of the tokens `token_ids`."""
        if layer is not None and len(self.token_counts) == self.selection.size:
            return self.selection.read_activations(layer, self.site)
        return np.concatenate([batch._pool(batch.read_tokens(layer, token_ids)) for batch in self.iter_batches()])

    def read_tokens(self, layer: int | None, token_ids: np.ndarray | None = None) -> np.ndarray:
        """Return float32 [tokens, width]: the features of `read` before each example's tokens are averaged."""
        if layer is not None:
            return self.selection.read_activations(layer, self.site)
        top = self.selection.read_top_logits(self.top_k)
        return probes.build_token_features(top.ids, top.probs, token_ids)[0]

    def compute_mean(self, layer: int | None, token_ids: np.ndarray | None = None) -> np.ndarray:
        """Return the mean float64 [width] of the examples, in bounded memory."""
        sums = [batch.read(layer, token_ids).sum(axis=0, dtype=np.float64) for batch in self.iter_batches()]
        return np.sum(sums, axis=0) / len(self.token_counts)

    def iter_batches(self) -> Iterator[Self]:
        """Yield readers of consecutive whole examples, in batches of about `_BATCH_VALUES` values."""
        offsets = np.concatenate([[0], self.token_counts.cumsum()])
        batch_indices = offsets[:-1] // max(1, _BATCH_VALUES // self.selection.width)
        starts = np.unique(batch_indices, return_index=True)[1].tolist()
        for start, stop in zip(starts, [*starts[1:], len(self.token_counts)], strict=True):
            selection = self.selection.slice_rows(int(offsets[start]), int(offsets[stop]))
            yield replace(self, selection=selection, token_counts=self.token_counts[start:stop])

    def _pool(self, tokens: np.ndarray) -> np.ndarray:
        if len(tokens) == len(self.token_counts):
            return tokens
        examples = np.split(tokens, self.token_counts.cumsum()[:-1])
        return np.array([example.mean(axis=0, dtype=np.float64) for example in examples], np.float32)


@dataclass(frozen=True)
class ExampleFeatures:
    """The features of the examples of several datasets, one dataset after another."""

    readers: Sequence[FeatureReader]
    center: bool = False
    """Whether each dataset's mean is subtracted."""
    is_per_token: bool = False
    """Whether each token is an example. A layer might then exceed memory, so `LayerFeatures` streams it."""

    @property
    def is_remote(self) -> bool:
        return self.readers[0].selection.is_remote

    def get_layers(self) -> list[int]:
        """Return the layers that all rows have."""
        return sorted(set.intersection(*(set(reader.selection.get_layers(reader.site)) for reader in self.readers)))

    def find_token_ids(self) -> np.ndarray:
        """Return the sorted ids of the tokens that are among the top k of any row."""
        ids = [reader.selection.read_top_logits(reader.top_k).ids.ravel() for reader in self.readers]
        return np.unique(np.concatenate(ids))

    def read(self, layer: int | None, token_ids: np.ndarray | None = None) -> np.ndarray:
        """Concatenate the results of `FeatureReader.read`. `token_ids` defaults to `find_token_ids()`."""
        if layer is None and token_ids is None:
            token_ids = self.find_token_ids()
        parts = [reader.read(layer, token_ids) for reader in self.readers]
        for part in parts if self.center else ():
            part -= part.mean(axis=0, dtype=np.float64)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def read_sequences(self, layer: int, examples: np.ndarray | None = None) -> probes.TokenSequences:
        """Return the tokens of all examples, or of those with the ascending indices `examples`."""
        token_counts = np.concatenate([reader.token_counts for reader in self.readers])
        offsets = np.cumsum([0, *(reader.selection.size for reader in self.readers)])
        means = [reader.compute_mean(layer) if self.center else None for reader in self.readers]

        def read_rows(rows: np.ndarray) -> np.ndarray:
            parts = []
            for index, reader in enumerate(self.readers):
                start, stop = np.searchsorted(rows, offsets[index : index + 2])
                if start < stop:
                    selection = reader.selection.take_rows(rows[start:stop] - offsets[index])
                    parts.append(selection.read_activations(layer, reader.site))
                    if self.center:
                        parts[-1] -= means[index]
            return parts[0] if len(parts) == 1 else np.concatenate(parts)

        if examples is None:
            return probes.TokenSequences.from_reader(read_rows, token_counts, self.readers[0].selection.width)
        stops, lengths = token_counts.cumsum()[examples], token_counts[examples]
        rows = np.concatenate([np.arange(stop - length, stop) for stop, length in zip(stops, lengths, strict=True)])
        return probes.TokenSequences.from_array(read_rows(rows), lengths)


class LayerFeatures:
    """One layer of `features`, read at most once in each of the two forms that fitters take."""

    def __init__(self, features: ExampleFeatures, layer: int | None) -> None:
        self._features, self._layer = features, layer

    def get(self, fit: probes.Fitter) -> np.ndarray | probes.TokenSequences:
        """Return the features in the form that `fit` and its probes take: a matrix or token sequences."""
        reads_tokens = isinstance(fit, probes.AttentionFitter | probes.AggregatingFitter)
        is_streamed = self._layer is not None and (reads_tokens or self._features.is_per_token)
        return self._sequences if is_streamed else self._matrix

    @cached_property
    def _matrix(self) -> np.ndarray:
        return self._features.read(self._layer)

    @cached_property
    def _sequences(self) -> probes.TokenSequences:
        assert self._layer is not None
        return self._features.read_sequences(self._layer)
