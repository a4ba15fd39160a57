"""Settings of activation patching."""

from typing import Annotated, Any, Literal, cast, get_args

from pydantic import BeforeValidator, Field

from .base import ActivationSite, CliOption, Layers
from .pairs import Occurrence, PairAnalysisConfig


def _normalize_site(value: Any) -> str:
    """Return `value` as "OCCURRENCE,SITE", or "OCCURRENCE" for the site `residual`, as in stored result keys."""
    names = [str(name).strip() for name in (value if isinstance(value, list | tuple) else str(value).split(","))]
    occurrences, sites = ([name for name in names if name in get_args(kind)] for kind in (Occurrence, ActivationSite))
    if len(occurrences) > 1 or len(sites) > 1 or len(occurrences + sites) < len(names):
        raise ValueError(
            f"expected one of {', '.join(get_args(ActivationSite))}, or final or first, or one of each, not {value!r}"
        )
    return ",".join([*(occurrences or ["final"]), *(site for site in sites if site != "residual")])


class PatchingConfig(PairAnalysisConfig):
    """Decodes each pair's answer again, with one layer's activations replaced by those of the other sample."""

    kind: Literal["patch"] = "patch"
    layers: Layers = None
    """Layers to patch, such as 0,12 or 4-8. By default, all that are stored."""
    site: Annotated[str, BeforeValidator(_normalize_site), CliOption(metavar="SITE")] = "final"
    """The activations to patch (residual, attention_output or mlp_output), the occurrence of the answer (final or
    first), or both, as in first,mlp_output. An omitted part is residual or final."""
    pairs: int | None = Field(default=None, ge=1)
    """Maximum number of pairs of a dataset, chosen at random. By default, all."""
    workers: int | None = Field(default=None, ge=1, exclude=True)
    """Number of model actors. By default one for each GPU or, without GPUs, one for each node."""
    gpus_per_worker: int | None = Field(default=None, ge=0, exclude=True)
    """GPUs for each actor. By default, as many as the model needs."""

    @property
    def occurrence(self) -> Occurrence:
        return cast(Occurrence, self.site.partition(",")[0])

    @property
    def activation_site(self) -> str:
        return self.site.partition(",")[2] or "residual"
