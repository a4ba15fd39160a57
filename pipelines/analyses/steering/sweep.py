"""Expands a study's `steer` or `ablate` into one dataset for each direction and scale."""

import re
from collections.abc import Iterator

import numpy as np

from ....store import Model, Steering, Store, commits
from ...config.study import StudyConfig
from ...datasets.models import ResolvedModel
from ...datasets.preparation import PreparedDataset, prepare_dataset
from ...datasets.rows import InputRows
from ...errors import InputError
from ...progress import Progress
from .directions import Direction, read_direction


class Sweep:
    """A study's direction, its random control and its scales."""

    def __init__(self, study: StudyConfig) -> None:
        assert study.direction_file is not None
        self._study, self._direction = study, read_direction(study.direction_file, study.steer_feature)
        self._layer = study.steer_layer if study.steer_layer is not None or study.ablate else self._direction.layer
        if study.steer and self._layer is None:
            raise InputError(f"{study.steer} names no layer; add --steer-layer")

    def prepare_datasets(
        self, draft: Store, model: ResolvedModel, rows: InputRows, framing: str, progress: Progress
    ) -> Iterator[PreparedDataset]:
        """Yield a prepared dataset for each direction and scale, and commit the direction vectors to `draft`."""
        self._check_model(model.record, progress)
        if rows.column != "prompt" or rows.completion_columns:
            raise InputError(f"steering applies to prompts that layertap samples, and {rows.name} has other texts")
        for steering in self._iterate_steerings(draft, rows.name):
            yield prepare_dataset(draft, model, rows, framing, self._study, progress, steering)

    def _check_model(self, model: Model, progress: Progress) -> None:
        direction, file = self._direction, self._study.direction_file
        if len(direction.vector) != model.width:
            raise InputError(f"{file} has width {len(direction.vector)}, and {model.name} has width {model.width}")
        if (self._layer or 0) >= model.n_layers:
            raise InputError(f"steer_layer={self._layer}, but {model.name} has layers 0 to {model.n_layers - 1}")
        if direction.model not in (None, model.name):
            progress.warn_once(f"{file} was fitted on {direction.model}, and is applied to {model.name}")

    def _iterate_steerings(self, draft: Store, dataset_name: str) -> Iterator[Steering]:
        study, direction, sweep = self._study, self._direction, self._get_name(dataset_name)
        unit = "the whole projection" if study.ablate else direction.unit
        for is_control in (False, True) if study.steer_control else (False,):
            vector = _draw_control(direction, study.seed) if is_control else direction.vector
            key = commits.add_direction(draft, vector, [] if is_control else sorted(direction.training_hashes or ()))
            for scale in study.steer_scale:
                if scale or not is_control:
                    yield Steering(key, self._layer, scale, study.steer_positions, sweep, is_control, unit)

    def _get_name(self, dataset_name: str) -> str:
        study = self._study
        # Replace `+` and `>`, which separate the dataset names in a probe's arm name, such as `a+b->c`.
        parts = [dataset_name, re.sub(r"[+>]", "-", self._direction.name)]
        parts.append("ablate" if study.ablate else f"layer{self._layer}")
        return ".".join(parts if study.steer_positions == "all" else [*parts, study.steer_positions])


def _draw_control(direction: Direction, seed: int) -> np.ndarray:
    # Seed with the vector too. Otherwise a user's random direction that was drawn with `seed` would equal its control.
    rng = np.random.default_rng([seed, *direction.vector.view(np.uint32).tolist()])
    vector = rng.standard_normal(len(direction.vector))
    return (vector * np.linalg.norm(direction.vector.astype(np.float64)) / np.linalg.norm(vector)).astype(np.float32)
