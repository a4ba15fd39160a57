"""Options that are derived from config classes."""

from typing import Annotated, Literal

import pytest
import typer
from typer.testing import CliRunner

from layertap.cli.config_options import Settings, add_config_options, get_fields
from layertap.cli.main import app
from layertap.pipelines.config.base import BaseConfig, CliOption, Layers, Names, validate_config


class ExampleConfig(BaseConfig):
    step_count: Annotated[int, CliOption("-n", "--steps")] = 3
    """Number of steps."""
    mode: Literal["fast", "exact"] = "fast"
    """The algorithm."""
    names: Names = []
    """Dataset names."""
    layers: Layers = None
    """Layer indices."""
    dry_run: bool = False
    """Write nothing."""
    shuffle: bool = True
    """Shuffle the rows."""
    scales: list[float] = [0.0, 0.5]
    """Multipliers."""


def invoke_example(*arguments):
    example_app, configs = typer.Typer(rich_markup_mode=None), []

    @example_app.command()
    @add_config_options(get_fields(ExampleConfig))
    def example(settings: Settings):
        configs.append(validate_config(ExampleConfig, settings))

    return CliRunner().invoke(example_app, arguments, catch_exceptions=False).output, configs


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", {}),
        ("-n 0 --mode exact --dry-run", {"step_count": 0, "mode": "exact", "dry_run": True}),
        ("--names a --names b,c --layers 0,2-3", {"names": ["a", "b,c"], "layers": [0, 2, 3]}),
        ("--no-shuffle", {"shuffle": False}),
        ("--steps 5 --set step-count=6", {"step_count": 6}),
    ],
)
def test_only_explicit_options_are_set(arguments, expected):
    _, [config] = invoke_example(*arguments.split())
    assert config.model_dump(exclude_unset=True) == expected


def test_help_shows_descriptions_choices_and_defaults():
    help_text = " ".join(invoke_example("--help")[0].split())
    assert "-n, --steps N Number of steps. Default: 3." in help_text
    assert "--mode fast|exact The algorithm. Default: fast." in help_text
    assert "Multipliers. Default: 0.0,0.5." in help_text


RELEASED_OPTIONS = {
    "run": "--model --store --dtype --workers --address --set --dry-run",
    "capture": "--text --model --store --dataset --split --subset --positions --layers --dtype --workers --address",
    "sample": "--prompt --gold --completions -k --max-new-tokens --until-pair --temperature --top-p --seed "
    "--answer-type --tolerance --regex --labeler --pair --capture --positions --layers --dtype --workers",
    "probe": "--target --group --train --test --model --layers --where --pool --method --features --center --centre",
    "relabel": "--builtin --regex --labeler --labels --label-column --merge --pair --answer-type --tolerance --restore",
    "lens": "--layers --group --model --dataset --address",
    "patch": "--layers --site --pairs --group --workers",
    "sae": "--layer --features -k --k --steps --where --group --out",
}


@pytest.mark.parametrize("command", RELEASED_OPTIONS)
def test_released_options_exist_and_no_flag_is_used_twice(command):
    flags = [flag for parameter in typer.main.get_command(app).commands[command].params for flag in parameter.opts]
    assert set(RELEASED_OPTIONS[command].split()) <= set(flags)
    assert len(flags) == len(set(flags))
