"""Resolves the training hyperparameters that a config leaves to their defaults."""

import math
from typing import NamedTuple

from ....probes import InsufficientDataError
from ...config.sae import SaeConfig
from ...errors import InputError


class Hyperparameters(NamedTuple):
    n_features: int
    k: int
    batch: int
    steps: int
    learning_rate: float


def resolve_k(config: SaeConfig, width: int) -> int:
    """Return the number of active features. Raises `InputError` if it is too large for `width` or the dictionary."""
    k = config.k or max(1, min(32, width // 4))
    if k >= width:
        raise InputError(f"{k=} is not sparse in a layer of width {width}; lower --k")
    if config.features and k > config.features:
        raise InputError(f"{k=} exceeds features={config.features}; lower --k or raise --features")
    return k


def resolve_hyperparameters(config: SaeConfig, row_count: int, width: int) -> Hyperparameters:
    """Fill in the defaults for `row_count` training rows. Raises `InsufficientDataError` if features outnumber them."""
    k = resolve_k(config, width)
    n_features = config.features or max(2 * k, min(_round_to_power_of_two(row_count / 8), 16 * width))
    if n_features > row_count:
        raise InsufficientDataError(
            f"not enough data: {n_features:,} features could memorize the {row_count:,} training rows; "
            "lower --features and --k, or capture more positions"
        )
    batch = config.batch or max(128, min(_round_to_power_of_two(row_count / 48), 4096))
    steps = config.steps or max(500, math.ceil(4 * row_count / batch))
    return Hyperparameters(n_features, k, batch, steps, config.learning_rate or 0.1 * min(1, math.sqrt(500 / steps)))


def _round_to_power_of_two(value: float) -> int:
    return 2 ** round(math.log2(max(value, 1)))
