"""Loads study files and applies overrides to their settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ..analyses.registry import get_config_classes
from ..config.base import validate_config
from ..config.study import StudyConfig
from ..config.yaml_loader import StrictLoader, read_yaml
from ..errors import InputError

_FREE_TEXT_SETTINGS = ("regex", "instruction", "prefill", "where")
"""The settings whose `--set` value is not parsed as a list, even if it starts with "["."""


def list_builtin_studies() -> dict[str, Path]:
    return dict(sorted((file.stem, file) for file in Path(__file__).with_name("builtin_studies").glob("*.yaml")))


def load_study(study: str | Path, overrides: Mapping[str, Any]) -> StudyConfig:
    """Load a built-in study or a YAML file, whose paths are relative to its directory, and apply `overrides`."""
    studies = list_builtin_studies()
    file = studies.get(str(study)) or Path(study).expanduser()
    if not file.is_file():
        raise InputError(f"{study} is neither a file nor a built-in study ({', '.join(studies)})")
    values = read_yaml(file, study)
    if not isinstance(values, dict):
        raise InputError(f"{study} is not a mapping of settings; `layertap init error-awareness` writes an example")
    _resolve_paths(values, file.parent)
    return build_study(values, overrides, str(study))


def build_study(values: dict[str, Any], overrides: Mapping[str, Any], source: str = "") -> StudyConfig:
    """Apply `overrides` to `values`, validate, and add the analyses that they trigger. `source` prefixes errors."""
    config_classes = get_config_classes()
    study = validate_config(StudyConfig, apply_overrides(values, overrides), source, context=config_classes)
    listed_kinds = {config.kind for config in study.analyses}
    triggered = [cls(kind=kind) for kind, cls in config_classes.items() if cls.is_triggered_by(study)]
    implied = [config for config in triggered if config.kind not in listed_kinds]
    return study.model_copy(update={"analyses": [*study.analyses, *implied]})


def apply_overrides(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Update `values` in place and return it. A key of `overrides` may be a path, such as `analyses.0.resamples`."""
    for key, value in overrides.items():
        *parent_keys, last_key = key.split(".")
        container: Any = values
        if parent_keys == ["chat_template_kwargs"]:
            values[parent_keys[0]] = dict(values.get(parent_keys[0]) or {})
        try:
            for parent_key in parent_keys:
                container = container[int(parent_key) if isinstance(container, list) else parent_key]
            container[int(last_key) if isinstance(container, list) else last_key] = value
        except KeyError, IndexError, TypeError, ValueError:
            raise InputError(f"there is no setting {key!r}; list indices start at 0, as in datasets.0.group") from None
    return values


def _resolve_paths(values: dict[str, Any], directory: Path) -> None:
    """Prefix the relative paths in the unvalidated `values` with `directory`, in place. Hub ids are left unchanged."""

    def resolve_path(path: Any) -> Any:
        return str(directory / Path(path).expanduser()) if isinstance(path, str) else path

    def resolve_directory_or_id(name: Any) -> Any:
        return resolve_path(name) if isinstance(name, str) and Path(resolve_path(name)).is_dir() else name

    datasets, models = values.get("datasets"), values.get("models")
    for dataset in datasets if isinstance(datasets, list) else ():
        if isinstance(dataset, dict) and "file" in dataset:
            dataset["file"] = (resolve_directory_or_id if dataset.get("split") else resolve_path)(dataset["file"])
        if isinstance(dataset, dict) and str(dataset.get("problem")).endswith((".yaml", ".yml")):
            dataset["problem"] = resolve_path(dataset["problem"])
    for name in values.keys() & {"labeler", "steer", "ablate"}:
        values[name] = resolve_path(values[name])
    if models:
        values["models"] = list(map(resolve_directory_or_id, models if isinstance(models, list) else [models]))


def parse_assignment(assignment: str) -> tuple[str, Any]:
    """Split a `--set key=value`. Only lists, null and `chat_template_kwargs` are parsed; pydantic converts the rest."""
    key, separator, value = assignment.partition("=")
    key = key.strip().replace("-", "_")
    if not separator:
        raise InputError(f"--set takes key=value, not {assignment!r}")
    is_template_variable = key.partition(".")[0] == "chat_template_kwargs"
    if key in _FREE_TEXT_SETTINGS or not (is_template_variable or value.startswith("[")):
        return key, None if value == "null" else value
    try:
        return key, yaml.load(value, StrictLoader)
    except yaml.YAMLError, ValueError:
        expected = "valid YAML" if is_template_variable else "a list; write it as [a, b]"
        raise InputError(f"--set {key}: {value!r} is not {expected}") from None
