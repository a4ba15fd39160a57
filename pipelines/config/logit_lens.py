"""Settings of the logit lens."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from .base import CliOption, parse_layers
from .pairs import PairAnalysisConfig


class LogitLensConfig(PairAnalysisConfig):
    """The logits of the gold and the wrong token at each layer, computed with the unembedding matrix."""

    kind: Literal["lens"] = "lens"
    layers: Annotated[
        list[int] | Literal["all"] | None,
        BeforeValidator(lambda value: value if value == "all" else parse_layers(value)),
        CliOption(metavar="LAYERS"),
    ] = None
    """Layers at which to rank the tokens, such as 0,12 or 4-8 or all. By default, the last four that are stored."""
