"""The Python API: one function for each command.

Names are imported on first use, so that the engine imports on a machine that has only torch and transformers.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .answers import final_answer, final_claim, grade_answer
    from .api.activation_dataset import ActivationDataset
    from .api.concepts import annotate, concept_answers
    from .api.doctor import doctor
    from .api.export import export
    from .api.labeling import export_samples, relabel
    from .api.linear_probe import probe, score
    from .api.maintenance import drop, repair, status, verify
    from .api.report import report
    from .api.sae import sae
    from .api.sample_analyses import lens, patch, steering
    from .api.study import capture, init, run, sample
    from .api.study_runner import SetAsideError
    from .errors import InputError
    from .progress import Progress

_NAMES_BY_MODULE = {
    "answers": ("final_answer", "final_claim", "grade_answer"),
    "api.activation_dataset": ("ActivationDataset",),
    "api.concepts": ("annotate", "concept_answers"),
    "api.doctor": ("doctor",),
    "api.export": ("export",),
    "api.labeling": ("export_samples", "relabel"),
    "api.linear_probe": ("probe", "score"),
    "api.maintenance": ("drop", "repair", "status", "verify"),
    "api.report": ("report",),
    "api.sae": ("sae",),
    "api.sample_analyses": ("lens", "patch", "steering"),
    "api.study": ("capture", "init", "run", "sample"),
    "api.study_runner": ("SetAsideError",),
    "errors": ("InputError",),
    "progress": ("Progress",),
}
__all__ = [name for names in _NAMES_BY_MODULE.values() for name in names]


def __getattr__(name: str) -> object:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
