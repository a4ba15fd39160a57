"""Converts probes to and from named arrays, as a safetensors file stores them. It does not import torch."""

from collections.abc import Mapping
from dataclasses import fields

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats
from .aggregation import AggregatingProbe, parse_aggregation
from .base import Probe
from .linear import LinearProbe
from .neural import AttentionProbe, MlpProbe

type SerializableProbe = LinearProbe | MlpProbe | AttentionProbe | AggregatingProbe


def probe_to_tensors(probe: Probe) -> dict[str, Floats]:
    """Return the parameters of a linear, MLP or attention probe, or of the token probe of an `AggregatingProbe`."""
    if isinstance(probe, AggregatingProbe):
        return probe_to_tensors(probe.token_probe)
    for probe_class in (LinearProbe, MlpProbe, AttentionProbe):
        if isinstance(probe, probe_class):
            return {field.name: np.array(getattr(probe, field.name), order="C") for field in fields(probe_class)}
    raise ValueError(f"a probe of type {type(probe).__name__} cannot be saved")


def probe_from_tensors(tensors: Mapping[str, ArrayLike], aggregation: str | None = None) -> SerializableProbe:
    """Invert `probe_to_tensors`. The names in `tensors` determine the type, and other names are ignored.

    With `aggregation`, return an `AggregatingProbe`. Raises ValueError for a missing, misshapen or non-finite tensor.
    """
    probe_class = AttentionProbe if "query" in tensors else MlpProbe if "hidden_weights" in tensors else LinearProbe
    names = [field.name for field in fields(probe_class)]
    arrays = {name: np.asarray(tensors.get(name, np.nan), dtype=np.float64) for name in names}
    if invalid := [name for name in names if not (arrays[name].size and np.isfinite(arrays[name]).all())]:
        raise ValueError(f"the probe's tensor {invalid[0]!r} is missing or not finite")
    shapes = {name: array.shape for name, array in arrays.items()}
    outputs, inputs = shapes["weights"][:-1], shapes["weights"][-1:]
    expected = shapes | {name: inputs for name in ("query", "hidden_bias") if name in shapes} | {"bias": outputs}
    has_hidden_mismatch = "hidden_weights" in shapes and shapes["hidden_weights"][:-1] != inputs
    if len(shapes["weights"]) not in (1, 2) or shapes != expected or has_hidden_mismatch:
        raise ValueError(f"the probe's tensors have inconsistent shapes {shapes}")
    probe = probe_class(**arrays)
    if aggregation is None:
        return probe
    if isinstance(probe, AttentionProbe):
        raise ValueError(f"aggregation={aggregation!r} does not apply to an attention probe")
    parse_aggregation(aggregation)
    return AggregatingProbe(probe, aggregation)
