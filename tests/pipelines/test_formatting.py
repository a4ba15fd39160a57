"""The shared text formatters."""

import pytest

from layertap.pipelines.config.base import parse_layers
from layertap.pipelines.formatting import Estimate, format_ranges, format_settings


@pytest.mark.parametrize(
    ("estimate", "spec", "expected"),
    [
        (Estimate(0.91249, -0.0001, 1234.56), "", "0.912 [0.000, 1,234.6]"),
        (Estimate(0.62, 0.52, 0.71), ".0%", "62% [52%, 71%]"),
        (Estimate(1, 1, 1, "degenerate"), ".1f", "1.0 [1.0, 1.0]!"),
        (Estimate(0.5), "", "0.500"),
        (Estimate(flag="not enough data"), ".0%", "not enough data"),
    ],
)
def test_format_spec_applies_to_the_value_and_its_bounds(estimate, spec, expected):
    assert format(estimate, spec) == expected


def test_layer_ranges_round_trip_through_the_layers_option():
    layers = [0, 1, 2, 5, 7, 8]
    assert format_ranges(layers) == "0-2,5,7-8" and parse_layers(format_ranges(layers)) == layers
    assert format_settings({"layers": layers, "methods": ["a", "b"], "where": None}) == "layers=0-2,5,7-8, methods=a,b"
