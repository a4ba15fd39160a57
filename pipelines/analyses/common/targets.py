"""Encoding a target column as class indices or as numbers."""

import numpy as np
import polars as pl

from ....probes import InsufficientDataError
from ....store.views import CORRECT, TOKENS, ClassPair
from ...config.linear_probe import LinearProbeConfig
from ...datasets.columns import is_boolean_text, is_label_placeholder, is_true_text, normalize_classes
from ...errors import InputError
from ...progress import Progress


def encode_targets(
    values: pl.Series, pair: ClassPair, config: LinearProbeConfig, progress: Progress
) -> tuple[list[str] | None, np.ndarray]:
    """Return the class names, with the positive one of two last, and the class index of each of `values`.

    For a regression, return None and the values as float64.
    """
    if config.is_regression:
        return None, _encode_numbers(values)
    target = values.name
    if values.dtype == pl.Boolean:
        values = values.cast(pl.Int64)
    elif values.dtype == pl.String:
        values = normalize_classes(values)
    classes = _order_classes(values.unique().sort().cast(pl.String), target, progress)
    if target == "label" and set(classes) == set(pair):
        classes = [pair[1], pair[0]]
    if len(classes) < 2:
        raise InsufficientDataError(
            f"not enough data: {target} is {classes[0]!r} in all {len(values):,} rows; a probe needs two classes"
        )
    if config.fpr and len(classes) > 2:
        raise InputError(
            f"fpr={config.fpr:g} needs two classes, but {target} has {len(classes)}; select two with --where"
        )
    return classes, values.cast(pl.String).cast(pl.Enum(classes)).to_physical().to_numpy().astype(np.intp)


def match_classes(values: pl.Series, classes: list[str]) -> pl.Series:
    """Return the index in `classes` of each of `values`, or null. Yes/true/1 are equivalent, as are no/false/0."""
    texts, names = values.cast(pl.String), pl.Series(classes)
    if len(classes) == 2 and is_boolean_text(names).all():
        is_second = is_true_text(texts) == is_true_text(names)[1]  # With pair=no,yes, the second class is "no".
        return is_second.cast(pl.Int64).set(~is_boolean_text(texts).fill_null(False), None)
    names, texts = names.str.strip_suffix(".0"), texts.str.strip_suffix(".0")
    return texts.replace_strict(names, range(len(names)), default=None, return_dtype=pl.Int64)


def _encode_numbers(values: pl.Series) -> np.ndarray:
    numbers = values.cast(pl.Float64, strict=False)
    if len(invalid := values.filter(~numbers.is_finite().fill_null(False))):
        raise InputError(
            f"method=ridge needs finite numbers, but {values.name} holds {invalid[0]!r} ({len(invalid):,} such rows); "
            "exclude them with --where"
        )
    return numbers.to_numpy(writable=True)


def _order_classes(names: pl.Series, target: str, progress: Progress) -> list[str]:
    if target in TOKENS:  # " No" and "no" are two tokens.
        return names.to_list()
    if is_true_text(names).any() and len(placeholders := names.filter(is_label_placeholder(names))):
        raise InputError(
            f"{target} holds {placeholders[0]!r} among yes and no, which would be a third class; "
            "empty those cells, or exclude their rows with --where"
        )
    keys = names.str.strip_chars().str.to_lowercase()
    if len(duplicates := keys.filter(keys.is_duplicated())):
        first, second = names.filter(keys == duplicates[0])[:2]
        progress.warn(f"{target} has {first!r} and {second!r} as two classes; use one spelling if they are the same")
    is_positive = is_true_text(names) if is_boolean_text(names).all() else keys == CORRECT
    return [*names.filter(~is_positive), *names.filter(is_positive)]
