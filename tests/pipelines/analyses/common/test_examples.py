"""The classes of a target, however its values are spelled."""

import numpy as np
import polars as pl
import pytest

from layertap.pipelines import InputError, Progress
from layertap.pipelines.analyses.common.examples import load_examples
from layertap.pipelines.analyses.common.targets import match_classes
from layertap.pipelines.config.linear_probe import LinearProbeConfig


@pytest.fixture
def load_targets(add_planted_dataset, tmp_path):
    def load_targets(*targets):
        """A dataset for each list of values."""
        for i, values in enumerate(targets):
            columns = {"text": [f"{i} {row}" for row in range(len(values))], "true": values}
            store = add_planted_dataset(tmp_path, str(i), columns, np.zeros((1, len(values), 2)))
        datasets = {dataset.name: dataset for dataset in store.list_datasets()}
        return load_examples(store, datasets, LinearProbeConfig(target="true"), Progress())

    return load_targets


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "targets",
    [
        [["yes", "no", "Yes", "NO", "TRUE", "false", "1", "0.0"]],
        [["Yes", "no"]],
        [["1", "false"]],
        [[True, False], [1, 0], ["yes", "no"]],
        [[True, False], [1.0, 0.0]],
    ],
)
def test_yes_is_the_positive_class_in_any_spelling(load_targets, targets):
    examples = load_targets(*targets)
    assert len(examples.classes) == 2
    assert examples.labels.tolist() == [1, 0] * (sum(map(len, targets)) // 2)


@pytest.mark.parametrize(("classes", "expected"), [(["no", "yes"], [1, 0]), (["yes", "no"], [0, 1])])
def test_boolean_values_are_matched_in_the_order_of_the_classes(classes, expected):
    assert match_classes(pl.Series(["TRUE", "0", "maybe", None]), classes).to_list() == [*expected, None, None]


def test_a_placeholder_among_yes_and_no_is_rejected(load_targets):
    with pytest.raises(InputError, match="true holds 'N/A' among yes and no"):
        load_targets(["yes", "no", "N/A"])


def test_country_codes_no_and_na_are_not_parsed_as_boolean_or_placeholder(load_targets):
    assert load_targets(["NO", "NA"]).classes == ["NA", "NO"]


def test_classes_that_differ_only_in_case_or_whitespace_emit_a_warning(load_targets):
    with pytest.warns(UserWarning, match="true has 'Cat' and 'cat ' as two classes"):
        assert len(load_targets(["Cat", "dog", "cat "]).classes) == 3
