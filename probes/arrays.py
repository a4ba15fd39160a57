"""Input validation: converts lists, arrays and Series to the arrays that the statistics use."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]


def encode_values(values: ArrayLike, name: str) -> tuple[Ints, list[Any]]:
    """Return codes [rows] that index the sorted unique `values`, and those values. `name` is for error messages."""
    column = np.asarray(values)
    if column.dtype.kind in "US" and not isinstance(values, np.ndarray):
        # NumPy would convert a NaN or a 1 in a list of strings to "nan" or "1".
        column = np.asarray(values, dtype=object)
    if column.ndim != 1:
        raise ValueError(f"{name} must have shape [rows], not {column.shape}")
    if column.dtype != object:
        _check_no_missing(np.count_nonzero(column != column), name)
        unique_values, codes = np.unique(column, return_inverse=True)
        return codes, unique_values.tolist()
    items = column.tolist()
    _check_no_missing(sum(item is None or item != item for item in items), name)
    try:
        sorted_values = sorted(set(items))
    except TypeError as error:
        raise ValueError(f"{name} cannot be sorted ({error}): cast them to one type") from None
    code_by_value = {item: code for code, item in enumerate(sorted_values)}
    return np.array([code_by_value[item] for item in items], dtype=np.intp), sorted_values


def encode_classes(labels: ArrayLike) -> tuple[Ints, list[Any]]:
    """Apply `encode_values` to class labels. Raises ValueError if there are fewer than two classes."""
    codes, classes = encode_values(labels, "labels")
    if len(classes) < 2:
        raise ValueError(f"labels must contain at least two classes, not only {classes}")
    return codes, classes


def encode_groups(groups: ArrayLike | None, row_count: int) -> Ints:
    """Return consecutive group codes [rows]. If `groups` is None, each row is a group."""
    if groups is None:
        return np.arange(row_count)
    codes, _ = encode_values(groups, "groups")
    check_row_count(codes, row_count, "groups")
    return codes


def check_numeric(values: ArrayLike, name: str) -> Floats:
    """Return `values` as float64. Raises ValueError for a null, NaN or non-numeric value."""
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers: {error}") from None
    _check_no_missing(np.count_nonzero(np.isnan(array)), name)
    return array


def check_finite(values: ArrayLike, name: str) -> Floats:
    """Return `values` as float64 [rows]. Raises ValueError unless they are all finite."""
    column = check_numeric(values, name)
    if column.ndim != 1 or np.isinf(column).any():
        raise ValueError(f"{name} must be finite and have shape [rows]")
    return column


def is_regression(labels: NDArray[Any]) -> bool:
    """Return whether `labels` are regression targets (floats), as opposed to classes (any other dtype)."""
    return labels.dtype.kind == "f"


def encode_labels(labels: NDArray[Any]) -> NDArray[Any]:
    """Return class labels as codes in 0..classes-1, and regression targets as they are."""
    return labels if is_regression(labels) else np.unique(labels, return_inverse=True)[1]


def check_class_labels(labels: ArrayLike) -> Ints:
    """Return `labels` as integers [rows]. Raises ValueError unless they contain all of 0..classes-1."""
    codes, classes = encode_classes(labels)
    if classes != list(range(len(classes))):
        raise ValueError(f"labels must be the integers 0..classes-1 with no gaps, not {classes[:10]}")
    return codes


def check_labels(labels: ArrayLike) -> NDArray[Any]:
    """Validate regression targets [rows] if `labels` are floats, and otherwise class labels [rows]."""
    return check_finite(labels, "labels") if is_regression(np.asarray(labels)) else check_class_labels(labels)


def check_features(features: ArrayLike) -> Floats:
    """Return `features` as float32 [rows, width]. Raises ValueError unless they are all finite."""
    matrix = np.asarray(features, dtype=np.float32)
    if matrix.ndim != 2 or not matrix.shape[1]:
        raise ValueError(f"features must have shape [rows, width], not {matrix.shape}")
    # min and max propagate NaN and infinity without allocating a mask of the matrix's size.
    if not np.isfinite([matrix.min(initial=0), matrix.max(initial=0)]).all():
        raise ValueError("features contain NaN or infinite values: drop those rows or capture them again")
    return matrix


def check_training_set(features: ArrayLike, labels: ArrayLike) -> tuple[Floats, Ints]:
    """Return finite features float32 [rows, width] and labels [rows] that contain all of 0..classes-1."""
    matrix, codes = check_features(features), check_class_labels(labels)
    check_row_count(matrix, len(codes), "features")
    return matrix, codes


def check_row_count(array: NDArray[Any], row_count: int, name: str) -> None:
    if array.shape[:1] != (row_count,):
        raise ValueError(f"lengths differ: expected {row_count} rows of {name}, got shape {array.shape}")


def _check_no_missing(missing_count: int | np.integer[Any], name: str) -> None:
    if missing_count:
        raise ValueError(f"{name} contain {missing_count} null or NaN values: drop those rows first")
