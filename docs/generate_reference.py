"""Generates reference.md from the CLI, the config classes and the public functions."""

import inspect
import json
import re
from annotationlib import Format
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer

from layertap import pipelines, probes
from layertap.cli.main import app
from layertap.pipelines.analyses.registry import get_config_classes
from layertap.pipelines.api.study_runner import StudyOutcome
from layertap.pipelines.config.base import BaseConfig
from layertap.pipelines.config.study import DatasetConfig, StudyConfig
from layertap.store import Store

REFERENCE_PATH = Path(__file__).with_name("reference.md")
_HEADER = """# Reference

[Commands](#commands) · [Settings](#settings) · [Python API](#python-api)

Generated from the code by `python docs/generate_reference.py`."""
_BOUND_SYMBOLS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def generate_reference() -> str:
    return "\n\n".join([_HEADER, *_describe_commands(), *_describe_settings(), *_describe_python_api()]) + "\n"


def _format_table(headers: list[str], rows: Iterable[list[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(' '.join(cell.split()).replace('|', r'\|') for cell in row)} |" for row in lines)


def _describe_commands() -> Iterator[str]:
    yield "## Commands"
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        arguments = [parameter.metavar for parameter in command.params if parameter.param_type_name == "argument"]
        yield f"### {' '.join(['layertap', name, *arguments])}"
        yield inspect.cleandoc(command.help)
        yield _format_table(["Parameter", "Description"], map(_describe_parameter, command.params))


def _describe_parameter(parameter: Any) -> list[str]:
    flags = ", ".join(parameter.opts + parameter.secondary_opts) if parameter.param_type_name == "option" else ""
    usage = f"{flags} {parameter.metavar or ''}".strip()
    return [f"`{usage}`", parameter.help + (" Required." if flags and parameter.required else "")]


def _describe_settings() -> Iterator[str]:
    yield "## Settings"
    yield "The keys of a [study file](studies.md), of `--set KEY=VALUE`, and of the Python functions' `**settings`."
    analyses = {f"Analysis {kind}": config_class for kind, config_class in get_config_classes().items()}
    for title, config_class in ({"Study": StudyConfig, "Dataset": DatasetConfig} | analyses).items():
        yield f"### {title}"
        yield inspect.cleandoc(config_class.__doc__ or "")
        yield _format_table(["Setting", "Type", "Default", "Description"], _describe_fields(config_class))


def _describe_fields(config_class: type[BaseConfig]) -> Iterator[list[str]]:
    schemas = config_class.model_json_schema()["properties"]
    for name, field in sorted(config_class.model_fields.items()):
        if name != "kind":
            default = "" if field.default is None else "required" if field.is_required() else json.dumps(field.default)
            yield [f"`{name}`", _format_type(schemas[name]), default.replace('"', ""), field.description or ""]


def _format_type(schema: dict[str, Any]) -> str:
    """Describe a JSON schema in a few words. Null is omitted, since it is shown as an empty default."""
    if "anyOf" in schema:
        return " or ".join(_format_type(option) for option in schema["anyOf"] if option.get("type") != "null")
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{value}`" for value in schema.get("enum") or [schema["const"]])
    if "items" in schema:
        return f"list of {_format_type(schema['items'])}"
    bounds = ", ".join(f"{symbol} {schema[key]}" for key, symbol in _BOUND_SYMBOLS.items() if key in schema)
    return f"{schema.get('type', 'object')} {bounds}".strip()


def _describe_python_api() -> Iterator[str]:
    yield "## Python API"
    yield "The engine's functions are in [its page](engine.md)."
    store_methods = [name for name in dir(Store) if not name.startswith("_")]
    for title, namespace, names in (
        ("layertap.pipelines", pipelines, pipelines.__all__),
        ("layertap.store.Store", Store, store_methods),
        ("layertap.probes", probes, [name for name in dir(probes) if not name.startswith("_")]),
    ):
        yield f"### {title}"
        members = {name: getattr(namespace, name) for name in sorted(names, key=str.lower)}
        if namespace is pipelines:
            members["StudyOutcome"] = StudyOutcome
        for name, member in members.items():
            if (inspect.isroutine(member) or inspect.isclass(member)) and member.__doc__:
                yield _describe_member(name, member)


def _describe_member(name: str, member: Any) -> str:
    if inspect.isclass(member):
        annotations = inspect.get_annotations(member, format=Format.STRING)
        declaration = f"class {name}:"
        fields = [f"{field}: {annotation}" for field, annotation in annotations.items() if not field.startswith("_")]
    else:
        signature = inspect.signature(member, annotation_format=Format.STRING)
        declaration, fields = f"def {name}{signature.format(max_width=100, quote_annotation_strings=False)}:", []
    declaration = re.sub(r"<function (\w+) at \w+>", r"\1", declaration)
    docstring = inspect.cleandoc(member.__doc__)
    body = [*f'"""{docstring}{"\n" if "\n" in docstring else ""}"""'.splitlines(), *fields]
    return "\n".join(["```py", declaration, *(f"    {line}".rstrip() for line in body), "```"])


if __name__ == "__main__":
    REFERENCE_PATH.write_text(generate_reference(), "utf-8")
