"""An approximate inverse Hessian for logistic regression on residual streams.

The leading principal components cause most of the ill-conditioning. Restricted to them and the bias, the Hessian is
small enough to invert. Their orthogonal complement gets one scalar curvature.
"""

import numpy as np

from ..arrays import Floats
from .matmul import combine_rows, project_rows

_ISOTROPIC_RANK, _DEFAULT_RANK, _MAX_RANK = 4, 112, 512


class Preconditioner:
    """A low-rank preconditioner for standardized features float32 [rows, width].

    Preconditioning does not change the optimum, so the basis may be computed from held-out rows too. The Hessians are
    recomputed, and the rank is increased, at intervals that keep their cost near that of the solver's steps so far.
    """

    def __init__(self, features: Floats) -> None:
        self._features = features
        self._compute_basis(_ISOTROPIC_RANK if _is_isotropic(features) else min(_DEFAULT_RANK, 8 + len(features) // 12))
        self._next_refresh_step = 0.0

    def update(self, step: int, curvatures: Floats) -> None:
        """Recompute the Hessians if `step` is due. `curvatures` [problems, outputs, rows] is p * (1 - p) per logit."""
        rank = len(self._basis)
        next_rank = min(_DEFAULT_RANK if rank < _DEFAULT_RANK else _MAX_RANK, *self._features.shape)
        if next_rank > rank and step >= max(64, next_rank / 8 + 3 * self._estimate_refresh_cost(next_rank)):
            self._compute_basis(rank := next_rank)
        elif step < self._next_refresh_step:
            return
        # Curvatures change most in the first steps, so the interval grows with `step`.
        self._next_refresh_step = step + max(3, step / 2, min(self._estimate_refresh_cost(rank), 2 * step))

        hessians = np.empty((*curvatures.shape[:2], rank + 1, rank + 1), dtype=np.float32)
        for index in np.ndindex(curvatures.shape[:2]):
            # Rows that are held out, or far from the decision boundary, contribute almost nothing.
            kept_rows = np.flatnonzero(curvatures[index] > 0.1 * curvatures[index].mean())
            weighted = self._coordinates[kept_rows]
            weighted *= np.sqrt(curvatures[index][kept_rows, None])
            hessians[index] = weighted.T @ weighted
        diagonal = np.einsum("...ii->...i", hessians)
        # Estimate the curvature outside the basis as the mean curvature of the last 8 basis vectors.
        self._complement_scale = 1 / (1 + diagonal[..., :-1][..., -8:].mean(axis=-1, keepdims=True))
        # This damping exceeds float32 rounding errors, which could make a Hessian indefinite.
        diagonal *= 1 + 1e-4
        diagonal[..., :-1] += 1
        diagonal[..., -1] += 1e-6
        self._inverses = np.linalg.inv(hessians)

    def solve(self, gradient: Floats) -> Floats:
        """Return the approximate Newton step for a gradient [problems, outputs, width + 1] with the bias last."""
        leading = project_rows(self._basis, gradient[..., :-1])
        solved = (self._inverses @ np.concatenate([leading, gradient[..., -1:]], axis=-1)[..., None])[..., 0]
        result = gradient * self._complement_scale
        result[..., :-1] += combine_rows(self._basis, solved[..., :-1] - self._complement_scale * leading)
        result[..., -1] = solved[..., -1]
        return result

    def _estimate_refresh_cost(self, rank: int) -> float:
        """Return the time to form and invert the Hessians, in solver steps."""
        row_count, width = self._features.shape
        return rank**2 * (row_count + 10 * rank) / (9 * row_count * width)

    def _compute_basis(self, rank: int) -> None:
        """Find `rank` leading components by one subspace iteration, initialized with rows of the features."""
        features = self._features
        row_count, width = features.shape
        if rank >= width:
            basis = np.eye(width, dtype=np.float32)
        else:
            # A strided sample of the rows is enough to find the leading components.
            sample = features[:: max(1, row_count // (8 * rank))]
            start = sample[np.linspace(0, len(sample) - 1, rank).astype(int)]
            basis = _orthonormalize(_orthonormalize(start @ sample.T) @ sample)
        self._basis = basis
        self._coordinates = np.ones((row_count, len(basis) + 1), dtype=np.float32)
        np.matmul(features, basis.T, out=self._coordinates[:, :-1])


def _is_isotropic(features: Floats) -> bool:
    """Return whether the spectrum is flat, judged by the mean squared eigenvalue, which is 1 for white noise."""
    sample = features[:: 1 + len(features) // 64]
    products = sample @ sample.T
    np.fill_diagonal(products, 0)
    return bool(np.square(products).mean() < 2 * features.shape[1])


def _orthonormalize(vectors: Floats) -> Floats:
    """Orthonormalize the rows by Cholesky QR. Linearly dependent rows get a norm below 1."""
    vectors64 = vectors.astype(np.float64)
    gram = vectors64 @ vectors64.T
    gram[np.diag_indices_from(gram)] += 1e-11 * gram.diagonal().max() + 1e-30
    # With norms slightly below 1, rounding errors cannot give the projection an eigenvalue above 1.
    return ((1 - 1e-5) * np.linalg.inv(np.linalg.cholesky(gram)) @ vectors64).astype(np.float32)
