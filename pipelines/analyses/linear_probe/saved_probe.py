"""Reads and writes a probe as a safetensors file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from .... import probes
from ....probes.estimators.serialization import SerializableProbe
from ...config.saved_probe import SavedProbeMetadata
from ...errors import InputError

_METADATA_KEY = "layertap_probe"
_HASH_TENSORS = ("training_hashes", "control_hashes")


@dataclass(frozen=True)
class SavedProbe:
    probe: SerializableProbe
    """The probe without its `AggregatingProbe` wrapper. The `score` command applies `metadata.aggregate`."""
    metadata: SavedProbeMetadata
    token_ids: np.ndarray | None = None
    """For a probe on top-k probabilities, the token id of each feature."""
    training_hashes: frozenset[str] | None = None
    """`hash_texts` of the training rows' texts or prompts. None in the files of earlier releases."""
    control_hashes: frozenset[str] | None = None
    """`hash_texts` of the control dataset, if there is one."""

    def write(self, path: Path) -> None:
        tensors: dict[str, np.ndarray] = dict(probes.probe_to_tensors(self.probe))
        if self.token_ids is not None:
            tensors["token_ids"] = np.ascontiguousarray(self.token_ids)
        for name in _HASH_TENSORS:
            if (hashes := getattr(self, name)) is not None:
                tensors[name] = np.array(sorted(int(digits, 16) for digits in hashes), np.uint64)
        path.write_bytes(save(tensors, {_METADATA_KEY: self.metadata.model_dump_json()}))

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a file that this or an earlier release wrote, or raise `InputError`."""
        try:
            with safe_open(path, "numpy") as file:
                metadata = SavedProbeMetadata.model_validate_json((file.metadata() or {})[_METADATA_KEY])
                tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            probe = probes.probe_from_tensors(tensors)
            token_ids = tensors["token_ids"] if metadata.layer is None else None
            hash_arrays = {name: tensors[name].tolist() for name in _HASH_TENSORS if name in tensors}
            hashes = {name: frozenset(map("{:016x}".format, values)) for name, values in hash_arrays.items()}
            return cls(probe, metadata, token_ids, **hashes)
        except SafetensorError, OSError, KeyError, TypeError, ValueError:
            raise InputError(f"{path} is not a saved probe; write one with `layertap probe --save FILE`") from None

    @property
    def threshold(self) -> probes.Threshold | None:
        value = self.metadata.threshold
        return None if value is None else probes.Threshold(value, *self.metadata.threshold_bounds or (value, value))

    def get_direction(self) -> np.ndarray:
        """Return the unit vector float32 [width] along which the score rises, in raw activation coordinates.

        Raises:
            InputError: The probe is not linear, reads probabilities, has more than two classes, or is constant.
        """
        probe, metadata = self.probe, self.metadata
        if not isinstance(probe, probes.LinearProbe) or metadata.layer is None:
            description = "a probe on top-k probabilities" if metadata.layer is None else f"method={metadata.method}"
            raise InputError(
                f"{description} has no direction; save a logistic, mass-mean or ridge probe on activations"
            )
        if probe.weights.ndim != 1:
            raise InputError(f"a probe with classes={metadata.classes} has no single direction; train on two classes")
        if not probe.weights.any():
            raise InputError(f"the probe's weights at layer={metadata.layer} are all zero; choose another layer")
        return probe.direction.astype(np.float32)
