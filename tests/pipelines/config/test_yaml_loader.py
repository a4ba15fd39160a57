import pytest

from layertap.pipelines import InputError
from layertap.pipelines.api.study_files import parse_assignment
from layertap.pipelines.config.yaml_loader import MAX_YAML_BYTES, MAX_YAML_DEPTH, read_yaml


def load_yaml(tmp_path, content):
    (tmp_path / "s.yaml").write_text(content)
    return read_yaml(tmp_path / "s.yaml", "s.yaml")


def build_alias_chain(step, length):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {step.replace('@', f'*a{i}')}\n" for i in range(length))


INVALID_FILES = {
    "size": ("#" * (MAX_YAML_BYTES + 1), "over the limit of 250,000 bytes"),
    "one level too deep": ("[" * 51 + "]" * 51, "line 1: values nest more than 50 deep"),
    "far too deep": ("[" * 100_000, "line 1: values nest more than 50 deep"),
    "deep through aliases": (build_alias_chain("[@]", 2000), "line 50: values nest more than 50 deep"),
    "recursive alias": ("a: &a [*a]", "line 1: values nest"),
    "exponential aliases": (
        build_alias_chain("[@, @, @, @, @, @, @, @, @, @]", 20),
        "line 6: its aliases expand",
    ),
    "exponential merges": (build_alias_chain("{<<: [@, @, @, @]}", 20), "its aliases expand"),
    "many aliases of a long string": (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 100}]", "line 2: its aliases expand"),
    "invalid date": ("seed: 2024-13-45", "put it in quotes"),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_a_file_over_a_limit_gets_a_one_line_error(tmp_path, case):
    content, message = INVALID_FILES[case]
    with pytest.raises(InputError, match=f"^s.yaml.*{message}.*$"):
        load_yaml(tmp_path, content)


def test_aliases_and_nesting_within_the_limits_are_read(tmp_path):
    assert load_yaml(tmp_path, "a: &a {x: 1}\nb: {<<: *a, y: 2}\nc: *a") == {
        "a": {"x": 1},
        "b": {"x": 1, "y": 2},
        "c": {"x": 1},
    }
    deepest = "[" * MAX_YAML_DEPTH + "1" + "]" * MAX_YAML_DEPTH
    assert str(load_yaml(tmp_path, deepest)) == deepest


def test_a_setting_on_the_command_line_has_the_same_limits():
    with pytest.raises(InputError, match="is not a list"):
        parse_assignment("layers=" + "[" * 2000)
