"""Products of one large float32 matrix with a few vectors, which dominate the time of a sweep.

BLAS packs the matrix before a matrix product, and for a few vectors that copy costs more than the arithmetic.
Matrix-vector products over cache-sized blocks take half as long. All-zero vectors (from converged fits) are skipped.
"""

import numpy as np

from ..arrays import Floats

_BLOCK_VALUES = 2**17
_MAX_GEMV_VECTORS = 7


def split_row_blocks(matrix: Floats) -> list[slice]:
    """Return slices of rows that fit in the CPU cache."""
    block_size = max(1, _BLOCK_VALUES // max(1, matrix.shape[1]))
    return [slice(start, start + block_size) for start in range(0, len(matrix), block_size)]


def project_rows(matrix: Floats, vectors: Floats) -> Floats:
    """Return the dot products [..., rows] of vectors [..., width] with the rows of matrix [rows, width]."""
    is_nonzero = vectors.any(axis=-1)
    operands, result = vectors[is_nonzero], np.zeros((*is_nonzero.shape, len(matrix)), dtype=np.float32)
    if len(operands) > _MAX_GEMV_VECTORS:
        result[is_nonzero] = operands @ matrix.T
    else:
        blocks = [matrix[rows] @ operands[:, :, None] for rows in split_row_blocks(matrix)]
        result[is_nonzero] = np.hstack(blocks)[..., 0]
    return result


def combine_rows(matrix: Floats, vectors: Floats) -> Floats:
    """Return the sums [..., width] of the rows of matrix [rows, width], weighted by vectors [..., rows]."""
    is_nonzero = vectors.any(axis=-1)
    operands, result = vectors[is_nonzero], np.zeros((*is_nonzero.shape, matrix.shape[1]), dtype=np.float32)
    if len(operands) > _MAX_GEMV_VECTORS:
        result[is_nonzero] = operands @ matrix
    else:
        total = np.zeros((len(operands), 1, matrix.shape[1]), dtype=np.float32)
        for rows in split_row_blocks(matrix):
            total += operands[:, None, rows] @ matrix[rows]
        result[is_nonzero] = total[:, 0]
    return result
