"""The registry through which study files, the terminal and the report dispatch to an analysis."""

import pkgutil
from typing import TYPE_CHECKING, Any

from ..config.base import AnalysisConfig
from ..config.concepts import ConceptsConfig
from ..config.linear_probe import LinearProbeConfig
from ..config.logit_lens import LogitLensConfig
from ..config.patching import PatchingConfig
from ..config.sae import SaeConfig
from ..config.steering import SteeringConfig
from ..config.token_probe import TokenProbeConfig

if TYPE_CHECKING:
    from .base import Analysis

ANALYSES: dict[type[AnalysisConfig], str] = {
    TokenProbeConfig: "layertap.pipelines.analyses.token_probe.analysis:TokenProbeAnalysis",
    ConceptsConfig: "layertap.pipelines.analyses.concepts.analysis:ConceptsAnalysis",
    SteeringConfig: "layertap.pipelines.analyses.steering.analysis:SteeringAnalysis",
    LogitLensConfig: "layertap.pipelines.analyses.logit_lens.analysis:LogitLensAnalysis",
    PatchingConfig: "layertap.pipelines.analyses.patching.analysis:PatchingAnalysis",
    SaeConfig: "layertap.pipelines.analyses.sae.analysis:SaeAnalysis",
    LinearProbeConfig: "layertap.pipelines.analyses.linear_probe.analysis:LinearProbeAnalysis",
}
"""Maps a config class to its `Analysis`, in report order. Classes are imported on first use, to keep start-up fast."""


def get_config_classes() -> dict[str, type[AnalysisConfig]]:
    """Return the config class of each registered analysis, by `kind`."""
    return {config_class.model_fields["kind"].default: config_class for config_class in ANALYSES}


def load_analysis(kind: str) -> Analysis[Any, Any]:
    """Import and instantiate the analysis that is registered for `kind`."""
    return pkgutil.resolve_name(ANALYSES[get_config_classes()[kind]])()
