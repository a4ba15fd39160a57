"""The settings of steered sampling, and of the analysis of its samples."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from .base import AnalysisConfig, BaseConfig, CliOption, Resamples, Seed


def _split_scales(value: Any) -> Any:
    if isinstance(value, str):
        return value.split(",")
    return [value] if isinstance(value, int | float) else value


Scales = Annotated[
    list[float],
    BeforeValidator(_split_scales),
    AfterValidator(lambda scales: sorted({0.0, *scales})),
    CliOption(metavar="SCALES"),
]
DirectionFile = Annotated[Path | None, CliOption(metavar="FILE")]


class InterventionConfig(BaseConfig):
    steer: DirectionFile = None
    """Add this direction to the residual stream: a saved probe, an autoencoder's directory, a .pt or .npy file with
    one tensor, or safetensors with a `direction` tensor."""
    steer_scale: Scales = [0.0, 1.0]
    """Multiples of the direction to sample at, such as -4,4,8. Scale 0 is always included."""
    steer_layer: int | None = Field(default=None, ge=0)
    """The layer to steer. By default, the layer of the probe or autoencoder."""
    ablate: DirectionFile = None
    """Project this direction out of every layer, instead of steering."""
    steer_feature: int | None = Field(default=None, ge=0)
    """The autoencoder feature whose decoder row is the direction."""
    steer_positions: Literal["all", "completion"] = "all"
    """Where to steer or ablate: all positions, or those that predict a completion token."""
    steer_control: bool = True
    """Also sample with a random direction of the same norm."""

    @property
    def direction_file(self) -> Path | None:
        return self.steer or self.ablate

    @model_validator(mode="after")
    def _check_intervention(self) -> Self:
        if self.steer and self.ablate:
            raise ValueError("`steer` and `ablate` are separate experiments; run one at a time")
        for name, field in InterventionConfig.model_fields.items():
            needs_steer = name in ("steer_scale", "steer_layer")
            if getattr(self, name) != field.default and not (self.steer if needs_steer else self.direction_file):
                raise ValueError(f"`{name}` needs `steer`{'' if needs_steer else ' or `ablate`'}")
        return self


class SteeringConfig(AnalysisConfig):
    kind: Literal["steering"] = "steering"
    """Label rates by steering scale, against a random direction."""
    triggers = ("steer", "ablate")
    resamples: Resamples = 2000
    seed: Seed = 42
    """Seed of the bootstrap."""
    workers: int | None = Field(default=None, ge=1, exclude=True)
    """Model actors that score the completions. By default one for each GPU or, without GPUs, one for each node."""
    gpus_per_worker: int | None = Field(default=None, ge=0, exclude=True)
    """GPUs for each worker; 0 runs on CPUs. By default one, or more if the model does not fit."""
