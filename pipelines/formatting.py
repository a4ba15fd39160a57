"""Text formatting for estimates, numbers and lists, shared by messages, the terminal and the report."""

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

_FLAG_MARKS = {"optimistic": "*", "degenerate": "!"}
_FOOTNOTES = {
    "*": "Near 0 or 1, a percentile interval is optimistic.",
    "!": "The interval is degenerate: every resample gave the same value.",
}
_INTERVAL = re.compile(r" ?\[[-+\d.,%]+, [-+\d.,%]+\]([*!]?)")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class Estimate(NamedTuple):
    """A metric with its 95% interval, as in a row of the results table. If `value` is None, `flag` is the reason.

    A format spec applies to the value and to both bounds: `f"{estimate:.0%}"` is `62% [52%, 71%]`.
    """

    value: float | None = None
    low: float | None = None
    high: float | None = None
    flag: str | None = None
    n: int | None = None

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Estimate:
        return cls(*map(row.get, cls._fields))

    def compare_to(self, level: float) -> int:
        """Return 1 if the whole interval is above `level`, -1 if it is below, and otherwise 0."""
        return 0 if self.low is None or self.high is None else (self.low > level) - (self.high < level)

    def __format__(self, spec: str) -> str:
        if self.value is None:
            return self.flag or ""
        if self.low is None or self.high is None:
            return format_number(self.value, spec)
        mark = _FLAG_MARKS.get(self.flag or "", "")
        return f"{format_number(self.value, spec)} {format_bounds(self.low, self.high, spec)}{mark}"

    def __str__(self) -> str:
        return format(self)


def format_number(value: float, spec: str = "") -> str:
    """Format `value` with `spec`. The default is three decimals, or one decimal if `abs(value)` is at least 100."""
    return format(value, spec or ("z.3f" if abs(value) < 100 else ",.1f"))


def format_value(value: object, spec: str = "") -> str:
    """Format a table cell. `spec` applies to floats and estimates."""
    if isinstance(value, Estimate):
        return format(value, spec)
    if isinstance(value, float):
        return format_number(value, spec)
    return "" if value is None else f"{value:,}" if type(value) is int else str(value)


def format_bounds(low: float, high: float, spec: str = "") -> str:
    return f"[{format_number(low, spec)}, {format_number(high, spec)}]"


def protect_intervals(text: str) -> str:
    """Put non-breaking spaces into the intervals in `text`, so that line wrapping does not split them."""
    return _INTERVAL.sub(lambda match: match[0].replace(" ", "\xa0"), text)


def list_footnotes(text: str) -> list[str]:
    """Return the footnotes that explain the intervals in `text` and the marks (`*` or `!`) that follow them."""
    marks = set(_INTERVAL.findall(text))
    footnotes = [f"{mark} {footnote}" for mark, footnote in _FOOTNOTES.items() if mark in marks]
    return ["Brackets show 95% confidence intervals over groups of rows.", *footnotes] if marks else []


def format_ranges(values: Iterable[int]) -> str:
    """Format ascending integers as on the command line, such as `0-2,5`."""
    groups = itertools.groupby(enumerate(values), lambda pair: pair[1] - pair[0])
    ranges = ([value for _, value in group] for _, group in groups)
    return ",".join(f"{first}-{rest[-1]}" if rest else str(first) for first, *rest in ranges)


def format_settings(settings: Mapping[str, Any], separator: str = "=") -> str:
    """Format the settings that are not None as `name=value`, with lists as on the command line."""

    def format_setting(name: str, value: Any) -> str:
        if isinstance(value, list):
            value = format_ranges(value) if name == "layers" else ",".join(map(str, value))
        return f"{name}{separator}{value}"

    return ", ".join(format_setting(name, value) for name, value in settings.items() if value is not None)


def join_words(words: Iterable[str]) -> str:
    """Join one or more words as `a, b and c`."""
    *leading_words, last_word = words
    return f"{', '.join(leading_words)} and {last_word}" if leading_words else last_word


def list_distinct[T](values: Iterable[T | None]) -> list[T]:
    """Return the distinct values other than None, in order of first appearance."""
    return [value for value in dict.fromkeys(values) if value is not None]


def escape_control_characters(text: object, keep: str = "") -> str:
    """Backslash-escape terminal control, bidirectional control and invalid XML characters, except those in `keep`."""
    return _CONTROL_CHARACTER.sub(
        lambda match: match[0] if match[0] in keep else match[0].encode("unicode_escape").decode(), str(text)
    )
