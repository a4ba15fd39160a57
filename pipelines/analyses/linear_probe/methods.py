"""The probe types that the `methods` setting names."""

from collections.abc import Callable
from typing import NamedTuple

from .... import probes
from ...config.linear_probe import LinearProbeConfig


class ProbeMethod(NamedTuple):
    analysis: str
    """The `analysis` column of its result rows."""
    create_fitter: Callable[[int], probes.Fitter]
    needs_torch: bool = False


METHODS = {
    "logistic": ProbeMethod("linear-probe", lambda seed: probes.fit_logistic),
    "mass-mean": ProbeMethod("mass-mean-probe", lambda seed: probes.fit_mass_mean),
    "ridge": ProbeMethod("ridge-probe", probes.RidgeFitter),
    "attention": ProbeMethod("attention-probe", probes.AttentionFitter, needs_torch=True),
    "mlp": ProbeMethod("mlp-probe", probes.MlpFitter, needs_torch=True),
}


def needs_torch(config: LinearProbeConfig) -> bool:
    """Return whether a method of `config` trains with torch, and so can use a GPU."""
    return any(METHODS[method].needs_torch for method in config.methods)
