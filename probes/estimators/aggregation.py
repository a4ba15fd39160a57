"""Probes that are trained on tokens and evaluated on sequences."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from ..arrays import Floats, Ints, check_row_count
from ..sequences import TokenSequences, check_lengths, check_sequences
from .base import Features, Fitter, Probe, SubsetFitter, Subsets, normalize_logits
from .fitting import fit_subsets


def parse_aggregation(aggregation: str) -> int | None:
    """Return the window length of "mean" (None), "max" (1) or "rolling:N". Raises ValueError for any other text."""
    if match := re.fullmatch(r"rolling:([1-9][0-9]{0,8})", aggregation):
        return int(match[1])
    if aggregation not in ("mean", "max"):
        raise ValueError(f"aggregation={aggregation!r} must be mean, max or rolling:N with N >= 1")
    return 1 if aggregation == "max" else None


def aggregate_scores(token_scores: ArrayLike, lengths: ArrayLike, aggregation: str) -> Floats:
    """Reduce the scores of consecutive sequences to one score per sequence.

    Args:
        token_scores: [tokens], or log-probabilities [tokens, classes], which are normalized again afterwards.
        lengths: [sequences]: positive token counts.
        aggregation: "mean", "max", or "rolling:N" for the highest mean of N consecutive tokens. A sequence of fewer
            than N tokens gets its mean.
    """
    scores, lengths = np.asarray(token_scores, np.float64), check_lengths(lengths)
    window = parse_aggregation(aggregation)
    check_row_count(scores, int(lengths.sum()), "token_scores")
    columns = scores[:, None] if scores.ndim == 1 else scores
    aggregated = np.empty((len(lengths), columns.shape[1]))
    # Each sequence is reduced separately, so that equal sequences get exactly equal scores.
    for index, (stop, length) in enumerate(zip(np.cumsum(lengths).tolist(), lengths.tolist(), strict=True)):
        size = min(window or length, length)
        aggregated[index] = sliding_window_view(columns[stop - length : stop], size, axis=0).mean(axis=2).max(axis=0)
    return normalize_logits(aggregated)


@dataclass(frozen=True, eq=False)
class AggregatingProbe:
    """Scores each token with `token_probe`, and each sequence with `aggregate_scores`."""

    token_probe: Any
    aggregation: str

    @property
    def width(self) -> int:
        return self.token_probe.width

    def score_tokens(self, sequences: TokenSequences) -> Floats:
        """Return the scores [tokens], or [tokens, classes]."""
        return check_sequences(sequences).map_tokens(self.token_probe.decision_function)

    def decision_function(self, sequences: TokenSequences) -> Floats:
        """Return the scores [sequences], or [sequences, classes]."""
        return aggregate_scores(self.score_tokens(sequences), sequences.lengths, self.aggregation)


@dataclass(frozen=True)
class AggregatingFitter(SubsetFitter):
    """Runs `token_fitter` on all tokens, each with the label and the group of its sequence."""

    token_fitter: Fitter
    aggregation: str

    def __post_init__(self) -> None:
        parse_aggregation(self.aggregation)

    def fit_subsets(self, features: Features, labels: NDArray, subsets: Subsets, groups: Ints) -> list[Probe]:
        sequences = check_sequences(features)
        labels, groups = labels.repeat(sequences.lengths), groups.repeat(sequences.lengths)
        subsets = subsets.repeat(sequences.lengths, axis=1)
        probes = fit_subsets(sequences.split_tokens(), labels, subsets, self.token_fitter, groups, len(subsets) == 1)
        return [AggregatingProbe(probe, self.aggregation) for probe in probes]
