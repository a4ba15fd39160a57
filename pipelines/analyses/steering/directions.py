"""Reads a steering direction from a saved probe, an autoencoder or a plain tensor."""

import json
import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors

from ...errors import InputError
from ..linear_probe.saved_probe import SavedProbe
from ..sae.saelens import CONFIG_FILE, WEIGHTS_FILE

_FLOAT_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class Direction:
    name: str
    vector: np.ndarray
    """float32 [width]: the vector that is added at scale 1."""
    unit: str
    """What scale 1 adds, as a phrase for the report, such as "a feature activation of 1"."""
    layer: int | None = None
    model: str | None = None
    training_hashes: frozenset[str] | None = None
    """The hashes of the texts that the direction was fitted on, if they are known."""


def read_direction(path: Path, feature: int | None) -> Direction:
    """Return the direction in `path`, or its decoder row `feature`. Raise `InputError` unless finite and nonzero."""
    path = path.expanduser()
    try:
        if path.is_dir() or path.name == WEIGHTS_FILE:
            direction = _read_feature(path if path.is_dir() else path.parent, feature)
        elif feature is not None:
            raise InputError(f"steer_feature={feature} needs an autoencoder's directory, and {path} is not one")
        elif (vector := _read_plain_tensor(path)) is not None:
            direction = Direction(path.stem, vector.squeeze(), "the tensor as it is")
        else:
            direction = _read_probe(path)
    except (OSError, safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise InputError(f"cannot read a direction from {path}: {error}") from None
    if direction.vector.ndim != 1:
        raise InputError(f"the direction in {path} has shape {list(direction.vector.shape)}; expected [width]")
    if not (np.isfinite(direction.vector).all() and direction.vector.any()):
        raise InputError(f"the direction in {path} is zero or not finite")
    return direction


def _read_plain_tensor(path: Path) -> np.ndarray | None:
    """Return a NumPy or torch file's array as float32, or a safetensors file's `direction` tensor (None if absent)."""
    if path.suffix not in (".npy", ".pt", ".pth"):
        return _read_safetensor(path, "direction")
    import torch

    try:
        tensor = (
            torch.from_numpy(np.load(path)) if path.suffix == ".npy" else torch.load(path, "cpu", weights_only=True)
        )
    except EOFError, LookupError, RuntimeError, TypeError, ValueError, pickle.UnpicklingError:
        tensor = None
    if not (isinstance(tensor, torch.Tensor) and tensor.is_floating_point()):
        raise InputError(f"{path} must contain a single floating-point tensor, saved by `np.save` or `torch.save`")
    return tensor.detach().float().numpy()


def _read_safetensor(path: Path, name: str) -> np.ndarray | None:
    """Return the safetensors entry `name` as float32, or None. `safetensors.numpy` cannot load bfloat16."""
    if (tensor := dict(safetensors.deserialize(path.read_bytes())).get(name)) is None:
        return None
    if tensor["dtype"] not in _FLOAT_DTYPES:
        raise InputError(f"tensor {name!r} in {path} has dtype {tensor['dtype']}; expected a floating-point dtype")
    values = np.frombuffer(tensor["data"], _FLOAT_DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
    return (values.astype(np.uint32) << 16).view(np.float32) if tensor["dtype"] == "BF16" else values.astype(np.float32)


def _read_probe(path: Path) -> Direction:
    try:
        probe = SavedProbe.read(path)
    except InputError as error:
        raise InputError(f"{path} has no tensor named 'direction', and {error}") from None
    vector, metadata = probe.get_direction(), probe.metadata
    target = f"toward {metadata.classes[1]!r}" if metadata.classes else "toward a higher prediction"
    unit = f"the distance between the class means, {target}" if metadata.class_distance else f"a norm of 1, {target}"
    vector = (vector * (metadata.class_distance or 1)).astype(np.float32)
    return Direction(path.stem, vector, unit, metadata.layer, metadata.model, probe.training_hashes)


def _read_feature(directory: Path, feature: int | None) -> Direction:
    origin = json.loads((directory / CONFIG_FILE).read_bytes()).get("metadata", {}).get("layertap", {})
    if (decoder := _read_safetensor(directory / WEIGHTS_FILE, "W_dec")) is None:
        raise InputError(f"{directory / WEIGHTS_FILE} has no tensor named 'W_dec'")
    if feature is None or feature >= len(decoder):
        raise InputError(f"{directory} has features 0 to {len(decoder) - 1}; set steer_feature to one, not {feature}")
    name = f"{directory.resolve().name}-{feature}"
    return Direction(name, decoder[feature], "a feature activation of 1", origin.get("layer"), origin.get("model"))
