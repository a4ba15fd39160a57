"""The settings of a study, grouped by the stage that reads them."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, SerializeAsAny, ValidationInfo, model_validator

from .base import (
    ActivationSite,
    AnalysisConfig,
    BaseConfig,
    CliOption,
    Layers,
    Names,
    OptionalColumn,
    ScalarAsList,
    Seed,
    Unique,
)
from .steering import InterventionConfig

AnswerTypeSetting = Literal["auto", "number", "math", "choice", "text"]
_WILDCARD = re.compile(r"[*?]|\[.+?\]")


def is_glob(path: Path) -> bool:
    """Return whether `path` has wildcards. The name of an existing file is literal."""
    return bool(_WILDCARD.search(str(path))) and not path.expanduser().exists()


def _validate_positions(value: str) -> str:
    if not re.fullmatch(r"all|last|last:[1-9]\d*|assistant|completion|span:.*\S.*", value):
        raise ValueError(f"must be all, last, last:N, assistant, completion or span:COLUMN, not {value!r}")
    return value


def _validate_regex(value: str) -> str:
    try:
        re.compile(value)
    except re.error as error:
        raise ValueError(f"{value!r} is not a valid regular expression ({error})") from None
    return value


def _parse_pair(value: Any) -> tuple[str, ...]:
    parts = value.split(",") if isinstance(value, str) else value
    names = tuple(str(part).strip() for part in parts) if isinstance(parts, list | tuple) else ()
    if len(names) != 2 or names[0] == names[1] or not all(names):
        raise ValueError(f"must name two different classes, such as refusal,compliance, not {value!r}")
    return names


def _split_commas(values: list[Any]) -> list[str]:
    return [part.strip() for value in values for part in str(value).split(",")]


def _sort_sites(sites: list[str]) -> list[str]:
    return [site for site in get_args(ActivationSite) if site in sites]


def _validate_analysis(values: Any, info: ValidationInfo) -> Any:
    """Validate an entry of `analyses`. The validation context maps each registered kind to its config class."""
    if isinstance(values, AnalysisConfig):
        return values
    config_classes = info.context or {}
    kind = values.get("kind") if isinstance(values, dict) else None
    if str(kind) not in config_classes:
        raise ValueError(f"expected a mapping with a `kind` of {', '.join(config_classes)}, not {values!r}")
    return config_classes[kind].model_validate(values)


_Sites = Annotated[list[ActivationSite], BeforeValidator(_split_commas), ScalarAsList, AfterValidator(_sort_sites)]


class DatasetConfig(BaseConfig):
    """One entry of a study's `datasets`."""

    file: Path | None = None
    """A CSV, TSV, JSON, JSON Lines or Parquet file, or a directory or glob of them. With `split`, a dataset id."""
    split: str | None = None
    """Read the file argument as a Hugging Face dataset, and use this split, such as test or train[:500]."""
    subset: str | None = None
    """The Hugging Face dataset's configuration, if it has several."""
    builtin: Literal["arithmetic", "capitals", "hard_capitals"] | None = None
    """A built-in set of statements, instead of a file."""
    problem: str | None = None
    """A problem to paraphrase, instead of a file: farmer, ball, or a YAML file."""
    domains: int | None = Field(default=None, ge=1)
    """Use only the problem's first N domains."""
    values: int | None = Field(default=None, ge=1)
    """Use only the problem's first N sets of values."""
    name: Annotated[str, Field(pattern=r"^[^+>]+$")] | None = None
    """The dataset's name in the store. By default, the file's stem."""
    text: OptionalColumn = None
    """The column of texts or conversations to teacher-force."""
    prompt: OptionalColumn = None
    """The column of prompts or conversations to sample from."""
    gold: OptionalColumn = None
    """The column of gold answers: numbers, expressions, option letters or texts, or lists of accepted ones."""
    answer_type: AnswerTypeSetting | None = None
    """Overrides the study's `answer_type` for this dataset."""
    completions: OptionalColumn = None
    """The column of existing completions, to label and capture instead of sampling."""
    group: OptionalColumn = None
    """Rows with the same value in this column always share a fold or split."""

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if sum(source is not None for source in (self.file, self.builtin, self.problem)) != 1:
            raise ValueError("set exactly one of `file`, `builtin` and `problem`")
        if (self.domains or self.values) and not self.problem:
            raise ValueError("`domains` and `values` require `problem`")
        if (self.subset and not self.split) or (self.split and not self.file):
            raise ValueError("a Hugging Face dataset needs `file` for its id and `split`")
        if self.file and (self.text is None) == (self.prompt is None):
            raise ValueError("set either `text` or `prompt` to the name of a column of `file`")
        if not self.file and (self.text or self.prompt):
            raise ValueError("`text` and `prompt` require `file`")
        if (self.gold or self.completions) and not self.prompt:
            raise ValueError("`gold` and `completions` require `prompt`")
        return self

    @property
    def dataset_name(self) -> str:
        """`name` or, if it is unset, a name derived from `file`, `builtin` or `problem`."""
        path = Path(str(self.file or self.builtin or self.problem))
        if self.split:
            parts = filter(None, (path.name.partition("@")[0], self.subset, self.split))
            return self.name or re.sub(r"[^\w.]+", "-", "-".join(parts)).strip("-")
        stem = (Path(path.stem) if path.suffix.lower() == ".gz" else path).stem
        if self.file and is_glob(path):  # train-*.csv is named train, and data/*.csv is named data.
            names = (_WILDCARD.sub("", name).strip("-_. ") for name in (stem, *reversed(path.resolve().parent.parts)))
            stem = next(filter(None, names))
        return self.name or (stem if stem.strip(".") else path.resolve().name)


class CaptureConfig(BaseConfig):
    """How inputs are formatted, and which activations are stored."""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The model's precision. auto is the checkpoint's, or float32 on a CPU that is slow in that dtype."""
    framings: Annotated[list[Literal["auto", "raw", "chat"]], ScalarAsList, Unique, CliOption("--framing")] = Field(
        default=["auto"], min_length=1
    )
    """raw tokenizes the input as is; chat applies the chat template. auto is raw for plain texts, otherwise chat."""
    instruction: str | None = None
    """Prepended to each text or prompt. For texts in the chat framing, it is the user's turn."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Variables for the chat template, such as enable_thinking."""
    strip_period: bool = False
    """Remove a final period from each text."""
    positions: Annotated[str, AfterValidator(_validate_positions)] = "all"
    """Tokens to store: all, last, last:N, assistant, completion, or span:COLUMN for a substring or [start, end]."""
    layers: Layers = None
    """Layers to store, such as 0,12 or 4-8. By default, all."""
    sites: _Sites = Field(default=["residual"], min_length=1, exclude_if=lambda sites: sites == ["residual"])
    """What to store at each layer, separated by commas. The *_output sites are what a block adds to the residual."""
    # The flag is not --top-k, which would be mistaken for top-k sampling.
    top_k: Annotated[int, CliOption("--top-k-logits")] = Field(default=50, ge=0)
    """Number of largest logits to store at each token. With 0, the forward pass stops at the deepest of `layers`."""

    @model_validator(mode="after")
    def _validate_sites(self) -> Self:
        if self.layers == [0] and self.sites != ["residual"]:
            raise ValueError(f"sites={self.sites} need a layer above 0, since layers=[0] has only the residual")
        return self

    @property
    def span_column(self) -> str | None:
        return self.positions.removeprefix("span:") if self.positions.startswith("span:") else None


class SamplingConfig(BaseConfig):
    k: Annotated[int, CliOption("-k")] = Field(default=32, ge=1)
    """Maximum number of samples for each prompt."""
    temperature: float = Field(default=0.7, ge=0)
    """Sampling temperature. 0 is greedy."""
    top_p: float = Field(default=0.95, gt=0, le=1)
    """Nucleus sampling threshold."""
    max_new_tokens: int = Field(default=512, ge=1)
    """Maximum length of a completion. Raising it continues the truncated samples."""
    stop: (
        Annotated[list[Annotated[str, Field(min_length=1)]], ScalarAsList, AfterValidator(lambda s: sorted(set(s)))]
        | None
    ) = None
    """Strings that end a sample."""
    prefill: str | None = None
    """The start of the assistant's turn, which each sample continues."""
    until_pair: bool = False
    """Stop sampling a prompt once it has a sample of each class of `pair`."""
    min_samples: int = Field(default=4, ge=1)
    """With `until_pair`, the number of samples of a prompt in each round."""
    seed: Seed = 42
    """Seed of the samples' random streams, and of each analysis that sets no seed."""
    capture: Literal["pairs", "all"] | None = None
    """Samples to teacher-force. By default pairs, or all if there is no `gold` and no `labeler`."""


class LabelerConfig(BaseConfig):
    answer_type: AnswerTypeSetting = "auto"
    """How an answer is compared with the gold answer. auto infers it from each dataset's gold answers."""
    tolerance: float = Field(default=1e-9, ge=0, lt=1)
    """Relative tolerance of a correct numeric answer: 0.01 is 1%."""
    regex: Annotated[str, AfterValidator(_validate_regex)] | None = None
    """Extract the answer from this pattern's last match (its first group, if it has one)."""
    labeler: Annotated[str | None, CliOption(metavar="FILE.py:FUNCTION")] = None
    """A custom labeler, as file.py:function."""
    pair: Annotated[
        Annotated[tuple[str, str], BeforeValidator(_parse_pair)] | None, CliOption(metavar="POSITIVE,NEGATIVE")
    ] = None
    """The two classes of a matched pair, the positive one first. By default correct,incorrect."""
    label_seconds: float = Field(default=10, gt=0)
    """Timeout of the labeler on one sample, in seconds."""


class ExecutionConfig(BaseConfig):
    """Where the work runs. These settings do not affect any result."""

    workers: int | None = Field(default=None, ge=1)
    """Number of model actors. By default one for each GPU or, without GPUs, one for each node."""
    gpus_per_worker: int | None = Field(default=None, ge=0)
    """GPUs for each actor; 0 runs on CPUs. By default one, or more if the model does not fit."""
    address: str | None = None
    """The address of an existing Ray cluster. By default RAY_ADDRESS, or else an embedded Ray."""
    commit_seconds: float = Field(default=30, ge=0)
    """Seconds between a worker's commits. A crash loses at most this much work."""


class StudyConfig(ExecutionConfig, LabelerConfig, InterventionConfig, SamplingConfig, CaptureConfig):
    """The top level of a study file."""

    models: Annotated[Names, CliOption("--model", metavar="MODEL")] = Field(min_length=1)
    """Hub ids (name@revision pins a revision) or directories, of models or PEFT adapters."""
    datasets: list[DatasetConfig] = Field(min_length=1)
    """The texts or prompts."""
    analyses: list[Annotated[SerializeAsAny[AnalysisConfig], BeforeValidator(_validate_analysis)]] = []
    """The analyses to run on the stored activations."""
