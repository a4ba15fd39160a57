"""The interfaces of probes and of their fitters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..arrays import Floats, Ints, is_regression

type Features = Any
"""A matrix float32 [rows, width], `TokenSequences` or `BagOfWords`. All have `len` and select rows by indexing."""
type Subsets = np.ndarray[tuple[int, int], np.dtype[np.bool_]]
"""[subsets, rows]: the training rows of each probe."""


class Probe(Protocol):
    """A fitted model. It maps features to scores [rows], or [rows, classes] for more than two classes."""

    def decision_function(self, features: Features, /) -> Floats: ...


class SubsetFitter(ABC):
    """A fitter that trains on several subsets of the rows in one call, or that needs `groups` for validation splits."""

    @abstractmethod
    def fit_subsets(self, features: Features, labels: NDArray, subsets: Subsets, groups: Ints) -> Sequence[Probe]:
        """Fit a probe to each subset of the rows. A probe must not depend on the labels of rows outside its subset.

        `labels` [rows] are integers in 0..classes-1, or floats for regression. `groups` [rows] are integer ids.
        """


type Fitter = Callable[[Floats, Ints], Probe] | SubsetFitter


def count_outputs(labels: NDArray) -> int:
    """Return the number of logits for class `labels`: 1 for two classes. Raises ValueError for regression targets."""
    if is_regression(labels):
        raise ValueError("this probe needs integer class labels; use RidgeFitter for float targets")
    return 1 if labels.max() == 1 else int(labels.max()) + 1


def normalize_logits(logits: Floats) -> Floats:
    """Convert logits [rows, outputs] to log-odds [rows] if there is one output, and otherwise to log-probabilities."""
    return logits[:, 0] if logits.shape[1] == 1 else logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
