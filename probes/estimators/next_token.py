"""The next-token probe: logistic regression on top-k probabilities, with features selected by Cohen's d."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, Ints, check_numeric, check_training_set
from .linear import LinearProbe
from .logistic import fit_logistic
from .matmul import split_row_blocks


@dataclass(frozen=True, eq=False)
class TokenProbe(LinearProbe):
    """A linear probe with one weight per candidate token. Only the selected candidates have nonzero weights.

    `columns` [selected] indexes the candidates, largest |d| first, and `d` [selected] is their Cohen's d.
    """

    columns: Ints
    d: Floats


def build_token_features(ids: ArrayLike, probs: ArrayLike, candidates: ArrayLike | None = None) -> tuple[Floats, Ints]:
    """Return probabilities float32 [rows, candidates] and each column's token id, from `ids` and `probs` [rows, k].

    A token outside a row's top k has probability 0. `candidates` defaults to the sorted tokens of `ids`. Pass a
    training set's candidates to give other rows the same columns.
    """
    tokens, values = np.asarray(ids), check_numeric(probs, "probs")
    if tokens.ndim != 2 or tokens.shape != values.shape:
        raise ValueError(f"ids and probs must both have shape [rows, k], not {tokens.shape} and {values.shape}")
    candidate_ids = np.unique(tokens) if candidates is None else np.asarray(candidates)
    if candidate_ids.ndim != 1 or len(np.unique(candidate_ids)) != len(candidate_ids):
        raise ValueError("candidates must be a flat list of distinct token ids")
    order = np.argsort(candidate_ids)
    rows, ranks = np.nonzero(np.isin(tokens, candidate_ids))
    features = np.zeros((len(tokens), len(candidate_ids)), dtype=np.float32)
    features[rows, order[np.searchsorted(candidate_ids[order], tokens[rows, ranks])]] = values[rows, ranks]
    return features, candidate_ids


def compute_cohens_d(features: ArrayLike, labels: ArrayLike) -> Floats:
    """Return Cohen's d [width] of class 1 against class 0 for each column of features [rows, width].

    The pooled variance has rows - 2 degrees of freedom. A constant column has d = 0, and one that varies between the
    classes but not within them has an infinite d.
    """
    matrix, codes = check_training_set(features, labels)
    if codes.max() != 1 or len(codes) < 3:
        raise ValueError(f"Cohen's d needs two classes and three rows, not {codes.max() + 1} and {len(codes)}")
    means, squares = [], np.zeros(matrix.shape[1])
    for code in (0, 1):
        class_rows = matrix[codes == code]
        means.append(class_rows.mean(axis=0, dtype=np.float64))
        for rows in split_row_blocks(class_rows):
            deviations = class_rows[rows] - means[code]
            squares += np.einsum("ij,ij->j", deviations, deviations)
    difference, pooled_std = means[1] - means[0], np.sqrt(squares / (len(codes) - 2))
    with np.errstate(divide="ignore"):
        return np.divide(difference, pooled_std, out=np.zeros_like(difference), where=difference != 0)


def fit_token_probe(features: ArrayLike, labels: ArrayLike, n_tokens: int = 50) -> TokenProbe:
    """Fit logistic regression to the `n_tokens` columns of features [rows, candidates] with the largest |d|.

    All-zero columns are never selected, so the matrix may include the tokens of held-out rows. Among columns with
    equal |d|, the one with the lower index is selected first.
    """
    if n_tokens < 1:
        raise ValueError(f"n_tokens must be at least 1, not {n_tokens}")
    matrix, codes = check_training_set(features, labels)
    d = compute_cohens_d(matrix, codes)
    nonzero_columns = np.flatnonzero(matrix.any(axis=0))
    # Tokens that occur in one row have equal d up to rounding errors, which must not determine their order.
    columns = nonzero_columns[np.argsort(-np.abs(d[nonzero_columns]).round(10), kind="stable")[:n_tokens]]
    probe = fit_logistic(matrix[:, columns], codes)
    weights = np.zeros(matrix.shape[1])
    weights[columns] = probe.weights
    return TokenProbe(weights, probe.bias, columns, d[columns])
