"""Adds a direction to the residual stream, or projects it out, differently for each token of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from .errors import ModelError
from .memory import upload
from .model import Model
from .prefix_tree import TAG_SHIFT
from .sites import Hooks, residual_site


@dataclass(frozen=True, eq=False)
class Steering:
    direction: np.ndarray
    """float32 [width]"""
    layer: int | None
    """`scale * direction` is added to this layer's residual. With None, `direction` is ablated at all layers."""
    scale: float = 1.0
    completion_only: bool = False
    """Edit only the positions that predict a completion token: the prompt's last one, and all later ones."""


class SteeringTable:
    """Stores steering vectors on the device. Each token has a tag, the index of its steering, or 0 for none.

    Tags are an input tensor, so one CUDA graph serves any mix of steerings.
    """

    def __init__(self, model: Model, steerings: Sequence[Steering]) -> None:
        self._tags = {steering: tag for tag, steering in enumerate(steerings, 1)}
        self._layer_count, self._device = model.n_layers, model.device
        tables: dict[int | None, np.ndarray] = {}
        for steering, tag in self._tags.items():
            _check_steering(model, steering)
            table = tables.setdefault(steering.layer, np.zeros((len(steerings) + 1, model.width), np.float32))
            is_ablation = steering.layer is None
            table[tag] = steering.direction * (
                1 / np.linalg.norm(steering.direction) if is_ablation else steering.scale
            )
        self._unit_vectors = upload(tables[None], model.device) if None in tables else None
        self._offsets = {i: upload(table, model.device).to(model.dtype) for i, table in tables.items() if i is not None}

    def tag_tokens(self, tokens: tuple[int, ...], steering: Steering | None, prompt_length: int) -> tuple[int, ...]:
        """Return `tokens` with the tag of `steering` in the high bits of each position that it edits."""
        if steering is None:
            return tokens
        if steering not in self._tags:
            raise ValueError("a request's steering must be one of the sampler's steerings")
        start, bits = prompt_length - 1 if steering.completion_only else 0, self._tags[steering] << TAG_SHIFT
        return (*tokens[:start], *(token | bits for token in tokens[start:]))

    def build_hooks(self, tags: Tensor | np.ndarray) -> Hooks:
        """Return the hooks of a pass whose tokens have int64 `tags`, of shape [tokens] or [batch, tokens]."""
        if not self._tags:
            return {}
        tags = tags if isinstance(tags, Tensor) else upload(tags, self._device)
        unit_vectors = None if self._unit_vectors is None else self._unit_vectors[tags]
        layers = self._offsets if unit_vectors is None else range(self._layer_count)
        return {residual_site(i): partial(_edit_residual, unit_vectors, self._offsets.get(i), tags) for i in layers}


def _edit_residual(unit_vectors: Tensor | None, offsets: Tensor | None, tags: Tensor, residual: Tensor) -> None:
    if unit_vectors is not None:
        unit_vectors = unit_vectors.to(residual.device)
        residual.addcmul_((residual * unit_vectors).sum(-1, keepdim=True), unit_vectors, value=-1)
    if offsets is not None:
        residual += offsets[tags].to(residual.device)


def _check_steering(model: Model, steering: Steering) -> None:
    direction = steering.direction
    if direction.shape != (model.width,):
        raise ModelError(f"the direction has shape {direction.shape}, but the model's width is {model.width}")
    if not (np.isfinite(direction).all() and direction.any() and np.isfinite(steering.scale)):
        raise ModelError(f"the direction must be finite and nonzero, and scale={steering.scale} finite")
    model.check_layers([] if steering.layer is None else [steering.layer])
