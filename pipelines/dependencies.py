"""Checks for torch and transformers, which the laptop install (see docs/installing.md) omits."""

from importlib.util import find_spec

from .errors import InputError


def require_model_libraries(purpose: str) -> None:
    """Raise `InputError` if torch or transformers is not installed. `purpose` names what needs them."""
    if missing := [name for name in ("torch", "transformers") if find_spec(name) is None]:
        raise InputError(
            f"{purpose} needs {' and '.join(missing)}, which the laptop install omits; "
            "run `pip install .` in layertap's directory for the full install"
        )
