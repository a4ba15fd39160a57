"""Section blocks that quote prompts and completions. Only the HTML page shows them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

MAX_CHARACTERS = 6000
"""The page shows at most this many characters of one text."""


class Span(NamedTuple):
    """Consecutive characters with the same `variable_role` and `relation` annotations (see docs/problems.md)."""

    text: str
    role: str | None = None
    relation: str | None = None
    is_answer: bool = False


class Completion(NamedTuple):
    heading: str
    spans: Sequence[Span]
    omitted_characters: int = 0
    shared_spans: Sequence[Span] | None = None
    """The prefix that all completions of the comparison share. If it is set, a divergence marker follows it."""

    @classmethod
    def from_text(cls, heading: str, text: str) -> Completion:
        return cls(heading, [Span(text[:MAX_CHARACTERS])], max(0, len(text) - MAX_CHARACTERS))


class Comparison(NamedTuple):
    """Completions of one prompt, shown side by side."""

    title: str
    prompt: str
    completions: Sequence[Completion]
    note: str = ""
    gold: str = ""


@dataclass(frozen=True)
class Comparisons:
    name: str
    title: str
    rows: Sequence[Comparison]
    note: str = ""
    roles: Sequence[str] = ()
    relations: Sequence[str] = ()
    """`roles` and `relations` list the annotations that spans may have, in legend order."""


class ScoredText(NamedTuple):
    text: str
    score: float | None


class Transcript(NamedTuple):
    title: str
    note: str
    spans: Sequence[ScoredText]
    omitted_tokens_before: int = 0
    omitted_tokens_after: int = 0


@dataclass(frozen=True)
class Transcripts:
    """Transcripts on one color scale."""

    name: str
    title: str
    rows: Sequence[Transcript]
    classes: tuple[str, str]
    """The classes that negative and positive scores indicate."""
    is_open: bool = False

    @property
    def max_magnitude(self) -> float:
        return max((abs(span.score or 0) for row in self.rows for span in row.spans), default=0) or 1.0
