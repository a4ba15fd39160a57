"""The version of each analysis's method. A result computed with another version is stale.

The versions are defined here so that `Store.results` can compute its `stale` column without importing the analyses.
"""

from typing import Any

from .records import Record

ANALYSIS_VERSIONS = {
    "linear-probe": 5,
    "token-probe": 5,
    "concept-probes": 2,
    "lens": 2,
    "patch": 2,
    "sae": 2,
}
"""The keys are analysis kinds. Increment a version when a change alters results for the same inputs and settings."""


def get_analysis_version(settings: dict[str, Any]) -> int:
    return ANALYSIS_VERSIONS.get(settings.get("kind", ""), 1)


def has_current_version(result: Record) -> bool:
    """Return whether `result` has the current version of its analysis. A missing `version` field means 1."""
    return result.get("version", 1) == get_analysis_version(result["settings"])
