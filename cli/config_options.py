"""Derives command-line options from the fields of config classes."""

import functools
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from ..pipelines.api.study_files import parse_assignment
from ..pipelines.config.base import BaseConfig, CliOption

type Settings = dict[str, Any]
"""The options that were set on the command line, unvalidated, as keyword arguments of a `pipelines` function."""
type Command = Callable[..., None]

_ASSIGNMENTS = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", description="Any setting, by name. Repeatable.")
]


def get_fields(config_class: type[BaseConfig], *names: str) -> dict[str, FieldInfo]:
    """Return the fields in `names`. The default is all except `kind` and dict fields (which only `--set` can set)."""
    fields = config_class.model_fields
    names = names or tuple(
        name for name in fields if name != "kind" and get_origin(fields[name].annotation) is not dict
    )
    return {name: fields[name] for name in names}


def add_config_options(
    fields: Mapping[str, FieldInfo], show_defaults: bool = True, **other_options: Any
) -> Callable[[Command], Command]:
    """Return a decorator that adds options to a command, and passes their values as its `settings` parameter.

    It adds an option for each of `fields`, for each of `other_options` (typer annotations by parameter name), and
    `--set`. A field's value stays a string, so that only the config class converts and validates it.
    """
    annotations = {name: _create_annotation(name, field, show_defaults) for name, field in fields.items()}
    annotations |= other_options | {"assignments": _ASSIGNMENTS}
    options = [Parameter(key, Parameter.KEYWORD_ONLY, default=None, annotation=annotations[key]) for key in annotations]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def call_with_settings(**arguments: Any) -> None:
            settings = {name: value for name in annotations if (value := arguments.pop(name)) is not None}
            assignments = settings.pop("assignments", ())
            command(settings=settings | dict(map(parse_assignment, assignments)), **arguments)

        parameters = []
        for parameter in signature(command).parameters.values():
            parameters += options if parameter.name == "settings" else [parameter.replace(kind=parameter.KEYWORD_ONLY)]
        call_with_settings.__dict__["__signature__"] = Signature(parameters)
        return call_with_settings

    return decorate


def create_option(config_class: type[BaseConfig], name: str, *flags: str) -> Any:
    """Return the typer option for the field `name`. If `flags` are given, they replace the field's own flags."""
    return _create_option(name, config_class.model_fields[name], flags, show_default=False)


def _create_option(name: str, field: FieldInfo, flags: tuple[str, ...], show_default: bool) -> Any:
    cli_option = next((item for item in field.metadata if isinstance(item, CliOption)), CliOption())
    types = list(_flatten_annotation(field.annotation))
    choices = [str(value) for type_ in types if get_origin(type_) is Literal for value in get_args(type_)]
    metavar = (
        cli_option.metavar or "|".join(choices) or ("N" if int in types else "NUMBER" if float in types else "TEXT")
    )
    description = f"{field.description}{' Repeatable.' if _is_repeatable(field) else ''}"
    if show_default and not field.is_required() and field.default not in (None, []) and field.default is not False:
        default = ",".join(map(str, field.default)) if isinstance(field.default, list) else field.default
        description += f" Default: {default}."
    long_name = name.replace("_", "-")
    default_flag = f"--{long_name}/--no-{long_name}" if field.default is True else f"--{long_name}"
    return typer.Option(
        *(flags or cli_option.flags or [default_flag]),
        description=description,
        metavar=None if field.annotation is bool else metavar,
        show_default=False,
    )


def _create_annotation(name: str, field: FieldInfo, show_default: bool) -> Any:
    value_type = bool if field.annotation is bool else list[str] if _is_repeatable(field) else str
    option = _create_option(name, field, (), show_default)
    return Annotated[value_type | None, option]  # ty: ignore[invalid-type-form]


def _is_repeatable(field: FieldInfo) -> bool:
    """Return whether `field` is a non-numeric list. A list of numbers is passed as one comma-separated value."""
    types = list(_flatten_annotation(field.annotation))
    return any(get_origin(type_) is list for type_ in types) and int not in types and float not in types


def _flatten_annotation(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _flatten_annotation(argument)
