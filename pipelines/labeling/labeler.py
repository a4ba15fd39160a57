"""Labels one completion with the built-in grader, a regex or the user's function."""

import hashlib
import importlib
import inspect
import math
import numbers
import re
import sys
import types
import uuid
from collections.abc import Callable, Generator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from ...store import Dataset, Store
from ...store.keys import compute_digest
from ...store.views import CORRECT, DEFAULT_PAIR, INCORRECT, LABELS, OFF_TOPIC, ClassPair
from ..answers.choices import parse_letters
from ..answers.gold import AnswerType, find_invalid_gold, get_gold_value, infer_answer_type
from ..answers.grading import NO_CLAIM, Grade, contains_gold, grade_completion, grade_extracted
from ..answers.reasoning import closes_reasoning
from ..answers.values import read_number
from ..config.study import AnswerTypeSetting, LabelerConfig, StudyConfig
from ..errors import InputError
from .timeout import TimeoutInterrupt, enforce_timeout

LABELER_VERSION = 4
"""Increment in any release that changes a label of the built-in or the regex labeler. The next run then relabels."""

MAX_CLASS_NAME_LENGTH = 100
_OPTIONAL_ARGUMENTS = ("gold", "gold_text", "truncated", "prompt")
"""The arguments after the text that a user's function receives if its signature names them."""


class LabelerInput(NamedTuple):
    sequence_id: str
    sample: int
    prompt: str
    text: str
    truncated: bool
    gold: float | None
    gold_text: str | None
    in_reasoning: bool = False
    """Whether the prompt has opened a reasoning block."""

    def __str__(self) -> str:
        return f"sample {self.sample} of the prompt {self.prompt[:40]!r} (sequence_id {self.sequence_id})"


class SampleLabel(NamedTuple):
    sequence_id: str
    gold_text: str | None
    label: str | None
    answer: float | None
    answer_start: int | None
    answer_end: int | None
    holds_gold: bool | None
    """For an off-topic sample, whether its text contains the gold answer."""
    answer_text: str | None = None
    """The claimed answer, unless the answer type is `number`."""


@dataclass(frozen=True)
class Labeler:
    tolerance: float
    regex: str | None
    function: str | None
    """file.py:name, with the file's absolute path."""
    source: bytes | None
    """The content of the function's file, which is sent to the workers and never stored."""
    timeout_seconds: float
    is_tolerance_explicit: bool = True
    pair: ClassPair = DEFAULT_PAIR
    answer_type: AnswerTypeSetting = "auto"
    """The configured answer type, which may be `auto`. `resolved_type` is the one in effect."""
    dataset_answer_types: Mapping[str, AnswerTypeSetting] = field(default_factory=dict, compare=False)
    """A study's overrides of `answer_type`, by dataset name."""
    resolved_type: AnswerType | None = None
    """The answer type of a dataset with gold answers, which `resolve_for_dataset` sets."""
    load_id: uuid.UUID = field(default_factory=uuid.uuid4, compare=False)
    """Part of `_load_function`'s cache key, so that a long-lived worker reloads the file for each command."""

    @classmethod
    def from_config(cls, config: LabelerConfig) -> Self:
        function = source = None
        if config.labeler is not None:
            if config.regex is not None:
                raise InputError("pass a regex or a labeler function, not both")
            file, _, name = config.labeler.rpartition(":")
            if not file or not name.isidentifier():
                raise InputError(f"the labeler {config.labeler!r} must be written as file.py:function")
            path = Path(file).expanduser().resolve()
            try:
                function, source = f"{path}:{name}", path.read_bytes()
            except OSError as error:
                raise InputError(f"the labeler's file {path} cannot be read: {error.strerror}") from None
        is_explicit = "tolerance" in config.model_fields_set
        pair = config.pair or DEFAULT_PAIR
        labeler = cls(config.tolerance, config.regex, function, source, config.label_seconds, is_explicit, pair)
        datasets = config.datasets if isinstance(config, StudyConfig) else []
        overrides = {dataset.dataset_name: dataset.answer_type for dataset in datasets if dataset.answer_type}
        return replace(labeler, answer_type=config.answer_type, dataset_answer_types=overrides)

    def resolve_for_dataset(self, store: Store, dataset: Dataset) -> Self:
        """Return a copy with `resolved_type` set. Unless `is_tolerance_explicit`, use `dataset.problem`'s tolerance."""
        problem = None if self.is_tolerance_explicit else dataset.problem
        tolerance = problem["tolerance"] if problem else self.tolerance
        setting = self.dataset_answer_types.get(dataset.framing.source_name, self.answer_type)
        gold_texts = store.read_inputs(dataset)["gold_text"].drop_nulls().unique().to_list() if dataset.sampling else []
        if setting != "auto" and (invalid := find_invalid_gold(gold_texts, setting)):
            raise InputError(f"{dataset.name}: {invalid[1]}")
        resolved = _resolve_answer_type(setting, gold_texts) if gold_texts else None
        return replace(self, tolerance=tolerance, answer_type=setting, resolved_type=resolved)

    def validate(self) -> None:
        """Load the user's function in this process, so that an error in its file is raised before any work."""
        if self.function:
            _load_function(self.function, self.source, self.load_id)

    def to_record(self) -> dict[str, Any]:
        """Return the `labeler` field of a label version."""
        record: dict[str, Any] = {"tolerance": self.tolerance, "regex": self.regex, "function": self.function}
        if self.resolved_type:
            record |= {"answer_type": self.resolved_type}
        if self.answer_type != "auto":
            record |= {"answer_type_setting": self.answer_type}
        if self.pair != DEFAULT_PAIR:
            record |= {"pair": list(self.pair)}
        if self.function:
            return record | {"source_sha256": hashlib.sha256(self.source or b"").hexdigest()}
        return record | {"version": LABELER_VERSION}

    def compute_config_digest(self) -> str:
        """Return a digest of the user's settings. It does not depend on the file's path or on LABELER_VERSION."""
        name = self.function and self.function.rpartition(":")[2]
        pair = () if self.pair == DEFAULT_PAIR else self.pair
        answer_type = () if self.answer_type == "auto" else (self.answer_type,)
        return compute_digest(self.tolerance, self.regex, name, self.source and self.source.hex(), *pair, *answer_type)

    def label_sample(self, sample: LabelerInput) -> SampleLabel:
        """Grade one sample. The gold answer is parsed from `gold_text`, since a stored `gold` may be outdated."""
        gold_text = sample.gold_text or ""
        answer_type = self.resolved_type or _resolve_answer_type(self.answer_type, [gold_text])
        if self.function:
            self.validate()  # Loading the file may import large libraries, so it is outside the sample's timeout.
            with self._guard_user_code(sample):
                returned = self._call_function(sample, answer_type)
            grade = returned if isinstance(returned, Grade) else self._grade_returned(returned, sample, answer_type)
        elif self.regex is not None:
            with self._guard_user_code(sample):
                span = _find_last_capture(self.regex, sample, answer_type)
            grade = grade_extracted(sample.text, *span, gold_text, answer_type, self.tolerance) if span else NO_CLAIM
        elif sample.in_reasoning and sample.truncated and not closes_reasoning(sample.text):
            grade = NO_CLAIM
        else:
            grade = grade_completion(sample.text, sample.truncated, gold_text, answer_type, self.tolerance)
        holds_gold = None
        if grade.label == OFF_TOPIC and gold_text:
            holds_gold = contains_gold(sample.text, gold_text, answer_type, self.tolerance)
        text = None if answer_type == "number" else grade.text
        return SampleLabel(
            sample.sequence_id, sample.gold_text, grade.label, grade.value, grade.start, grade.end, holds_gold, text
        )

    @contextmanager
    def _guard_user_code(self, sample: LabelerInput) -> Generator[None]:
        """Apply the timeout to the user's regex or function, and convert its errors to `InputError`."""
        try:
            with enforce_timeout(self.timeout_seconds, exit_on_hang=self.function is not None):
                yield
        except TimeoutInterrupt:
            raise InputError(
                f"the labeler took over {self.timeout_seconds:g} s on {sample}; fix it or increase label_seconds"
            ) from None
        except (Exception, SystemExit) as error:
            cause = str(error).partition("\n")[0][:200]
            raise InputError(f"the labeler failed on {sample}: {type(error).__name__}: {cause}") from None

    def _call_function(self, sample: LabelerInput, answer_type: AnswerType) -> Grade | str:
        """Return the function's label as a `Grade`, or the answer that it extracted as text."""
        function, names = _load_function(self.function, self.source, self.load_id)
        value = get_gold_value(sample.gold_text) if sample.gold_text and answer_type == "number" else None
        arguments = sample._asdict() | {"gold": sample.gold_text if value is None else value}
        returned = function(sample.text, **{name: arguments[name] for name in names})
        if returned is None:
            return NO_CLAIM
        if isinstance(returned, bool | np.bool_):
            return Grade(CORRECT if returned else INCORRECT)
        if isinstance(returned, str):
            return returned if self._is_answer(returned, sample, answer_type) else Grade(_check_class_name(returned))
        if not isinstance(returned, numbers.Number):
            raise TypeError(f"it returned {returned!r}, not a number, a text, True, False or None")
        number = float(returned)
        return repr(number).removesuffix(".0") if math.isfinite(number) else NO_CLAIM

    def _is_answer(self, returned: str, sample: LabelerInput, answer_type: AnswerType) -> bool:
        """Return whether the string `returned` is an answer to compare with the gold answer, not a class name."""
        if sample.gold_text is None or returned in (*self.pair, *LABELS):
            return False
        if answer_type == "number":
            return read_number(returned) is not None
        if answer_type == "choice":
            return parse_letters(returned) is not None
        return set(self.pair) <= set(LABELS)  # Any string could be a math or text answer.

    def _grade_returned(self, answer: str, sample: LabelerInput, answer_type: AnswerType) -> Grade:
        if sample.gold_text is None or (answer_type == "choice" and parse_letters(answer) is None):
            raise InputError(
                f"the labeler returned the number {answer} on {sample}, whose gold answer is {sample.gold_text!r}; "
                "return True, False or a string"
            )
        grade = grade_extracted(answer, 0, len(answer), sample.gold_text, answer_type, self.tolerance)
        return grade._replace(start=None, end=None)


@dataclass(frozen=True)
class NullLabeler:
    pair: ClassPair

    def validate(self) -> None:
        pass

    def label_sample(self, sample: LabelerInput) -> SampleLabel:
        return SampleLabel(sample.sequence_id, sample.gold_text, None, None, None, None, None)


def resolve_default_labeler(store: Store, dataset: Dataset) -> Labeler:
    return Labeler.from_config(LabelerConfig()).resolve_for_dataset(store, dataset)


def is_class_name(text: str) -> bool:
    return 0 < len(text) <= MAX_CLASS_NAME_LENGTH and text.isprintable()


def _check_class_name(text: str) -> str:
    if not is_class_name(name := text.strip()):
        raise ValueError(f"it returned {text[:40]!r}; a class name is one line of 1-{MAX_CLASS_NAME_LENGTH} characters")
    return name


def format_labeler(record: dict[str, Any]) -> str:
    """Format the `labeler` field of a label version for display."""
    pair = f", pair {','.join(record['pair'])}" if "pair" in record else ""
    if "file" in record:
        return f"file {record['file']}{' merged with earlier labels' if record['merged'] else ''}{pair}"
    source_name = record["function"] or (f"regex {record['regex']}" if record["regex"] is not None else "built-in")
    answer_type = record.get("answer_type", "number")
    suffix = "" if answer_type == "number" else f", answer type {answer_type}"
    return f"{source_name}{pair}, tolerance {record['tolerance']:g}{suffix}"


def _resolve_answer_type(setting: AnswerTypeSetting, cells: list[str]) -> AnswerType:
    return infer_answer_type(cells) if setting == "auto" else setting


def _find_last_capture(regex: str, sample: LabelerInput, answer_type: AnswerType) -> tuple[int, int] | None:
    """Return the span of the first group (or group 0) of the last match that truncation cannot have shortened."""
    for match in reversed(list(re.finditer(regex, sample.text))):
        group = next((i for i, text in enumerate(match.groups(), 1) if text is not None), 0)
        is_at_end = re.fullmatch(r"[.,]?", sample.text[match.end(group) :])
        if answer_type == "choice" or not (sample.truncated and is_at_end):
            return match.span(group)
    return None


@lru_cache(maxsize=4)
def _load_function(function: str, source: bytes, load_id: uuid.UUID) -> tuple[Callable[..., Any], list[str]]:
    """Execute `source`, and return the function and the _OPTIONAL_ARGUMENTS that its signature names."""
    file, _, name = function.rpartition(":")
    directory, previous_modules = Path(file).parent, set(sys.modules)
    module = sys.modules[f"labeler_{load_id.hex}"] = types.ModuleType(f"labeler_{load_id.hex}")
    module.__file__ = file
    if str(directory) not in sys.path:  # Like a script, it may import modules in its directory.
        sys.path.append(str(directory))
    importlib.invalidate_caches()
    try:
        exec(compile(source, file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"the labeler's file {file} fails to load: {type(error).__name__}: {error}") from None
    finally:  # Unload the modules imported from `directory`, since they may be edited before the next load.
        for imported in set(sys.modules) - previous_modules:
            package_path = directory / imported.partition(".")[0]
            module_path = str(getattr(sys.modules[imported], "__file__", ""))
            if module_path.startswith((f"{package_path}.py", f"{package_path}/")):
                del sys.modules[imported]
    user_function = getattr(module, name, None)
    if not callable(user_function):
        raise InputError(f"{file} defines no function {name!r}")
    signature = inspect.signature(user_function)
    parameters = [argument for argument in _OPTIONAL_ARGUMENTS if argument in list(signature.parameters)[1:]]
    try:
        signature.bind("", **dict.fromkeys(parameters))
    except TypeError:
        raise InputError(
            f"{function} must take the text first, then any of {', '.join(_OPTIONAL_ARGUMENTS)} by name"
        ) from None
    return user_function, parameters
