"""YAML parsing with limits on size and depth, and an error for duplicate keys."""

from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError

MAX_YAML_BYTES = 250_000
MAX_YAML_DEPTH = 50


class _LimitExceededError(yaml.MarkedYAMLError):
    pass


class StrictLoader(yaml.SafeLoader):
    """Rejects duplicate keys, which PyYAML would silently overwrite, and aliases that expand beyond the limits."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._depth = 0
        self._measurements: dict[yaml.Node, tuple[int, int]] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        mark = self.peek_event().start_mark
        depth_error = _LimitExceededError(
            problem=f"values nest more than {MAX_YAML_DEPTH} deep; flatten them", problem_mark=mark
        )
        if self._depth > MAX_YAML_DEPTH:
            raise depth_error
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if node.end_mark is None:  # A recursive alias: its node is still being parsed.
            raise depth_error
        size, depth = self._measurements.get(node) or self._measurements.setdefault(node, self._measure_node(node))
        if self._depth + depth > MAX_YAML_DEPTH:
            raise depth_error
        if size > MAX_YAML_BYTES:
            problem = f"its aliases expand to over {MAX_YAML_BYTES:,} characters; use fewer"
            raise _LimitExceededError(problem=problem, problem_mark=mark)
        return node

    def _measure_node(self, node: yaml.Node) -> tuple[int, int]:
        """Return the node's character count and depth with all aliases expanded."""
        if isinstance(node, yaml.ScalarNode):
            return max(1, len(node.value)), 0
        children = node.value if isinstance(node, yaml.SequenceNode) else [n for pair in node.value for n in pair]
        measurements = [self._measurements[child] for child in children]
        return 1 + sum(size for size, _ in measurements), 1 + max((depth for _, depth in measurements), default=0)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in keys:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
            keys.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(file: Traversable | Path, name: str | Path) -> Any:
    """Parse `file`. Raises `InputError`, which refers to the file as `name`, if it is invalid or too large."""
    with file.open("rb") as stream:
        content = stream.read(MAX_YAML_BYTES + 1)
    if len(content) > MAX_YAML_BYTES:
        raise InputError(f"{name} is over the limit of {MAX_YAML_BYTES:,} bytes; move its data to a separate file")
    try:
        return yaml.load(content, StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = error.problem if isinstance(error, _LimitExceededError) else f"this is not valid YAML ({error.problem})"
        raise InputError(f"{name}, line {line}: {cause}") from None
    except ValueError:
        raise InputError(f"{name} contains an invalid date or number; put it in quotes if it is text") from None
    except yaml.YAMLError:
        raise InputError(f"{name} cannot be read as YAML; save it as plain UTF-8 text") from None
