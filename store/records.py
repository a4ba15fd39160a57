"""Typed views of the log records that describe models, datasets and labels."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from .keys import compute_digest

type Record = dict[str, Any]
type TableReference = dict[str, Any]
"""The `path` and `crc32c` of a Parquet file."""
type SiteLayer = int | tuple[str, int]
"""A layer of a site: an int for a layer of the residual stream, and (site, layer) for any other site."""

RESIDUAL = "residual"
SITES = (RESIDUAL, "attention_output", "mlp_output")
SELECTED_POSITIONS = "selected"
"""The `positions` of a dataset that was exported with a condition on tokens."""

_OPTIONAL = {"optional": True}
"""Marks a field that is not serialized at its default, so that adding it changes no existing record or digest."""


def make_site_layer(site: str, layer: int) -> SiteLayer:
    return layer if site == RESIDUAL else (site, layer)


def split_site_layer(site_layer: SiteLayer) -> tuple[str, int]:
    return site_layer if isinstance(site_layer, tuple) else (RESIDUAL, site_layer)


def get_table_references(record: Record) -> list[TableReference]:
    if record["kind"] == "result":
        return list(record["tables"].values())
    return [record[name] for name in ("table", "vocabulary") if name in record] + record.get("parts", [])


@dataclass(frozen=True)
class _RecordFields:
    """A field is serialized under its name, or under `metadata["key"]`. `metadata["parse"]` reads a nested record."""

    @classmethod
    def from_record(cls, record: Record) -> Self:
        values = {}
        for entry in fields(cls):
            if (key := entry.metadata.get("key", entry.name)) in record:
                parse = record[key] is not None and entry.metadata.get("parse")
                values[entry.name] = parse(record[key]) if parse else record[key]
        return cls(**values)

    def to_record(self) -> Record:
        return {
            entry.metadata.get("key", entry.name): value.to_record() if isinstance(value, _RecordFields) else value
            for entry in fields(self)
            if (value := getattr(self, entry.name)) != entry.default or "optional" not in entry.metadata
        }


@dataclass(frozen=True)
class Adapter(_RecordFields):
    """A PEFT adapter and the version of its base model."""

    revision: str
    base: str | None
    """None if the base weights are in the adapter's directory."""
    base_revision: str
    base_stamp: str | None
    """`Model.stamp` of the base model: a digest of its directory listing, or None for a hub model."""


@dataclass(frozen=True)
class Model(_RecordFields):
    name: str
    revision: str
    """The hub commit, or a hash of the directory's files. For an adapter, a digest that includes the base's."""
    stamp: str | None
    """A digest of the directory's file names, sizes and mtimes, to avoid rehashing files. None for a hub model."""
    dtype: str
    n_layers: int
    """The block count plus one: layer 0 is the input to the first block."""
    width: int
    vocabulary_size: int
    context: int | None
    """The maximum sequence length in tokens, if known."""
    has_chat_template: bool
    date: str
    """The date on which the model was added. Chat templates receive it as the current date."""
    adapter: Adapter | None = field(default=None, metadata={"parse": Adapter.from_record})
    bos_token_id: int | None = None
    """The tokenizer's BOS token id, or -1 if it has none. None in a record written by version 0.2.0."""

    @property
    def weights(self) -> str:
        """A digest that identifies the weights. Activations and samples are stored under this key."""
        return compute_digest(self.revision, self.dtype)


@dataclass(frozen=True)
class Source(_RecordFields):
    """The origin of a dataset's rows."""

    file: str = ""
    location_key: str = field(default="", metadata={"key": "place"})
    """A digest of the resolved path, which distinguishes an edited file from another file of the same name."""
    column: str = ""
    sha256: str | None = None
    subset: str | None = field(default=None, metadata=_OPTIONAL)
    split: str | None = field(default=None, metadata=_OPTIONAL)
    problem: dict[str, Any] | None = field(default=None, metadata=_OPTIONAL)

    def to_record(self) -> Record:
        return super().to_record() | ({"subset": self.subset} if self.split else {})


@dataclass(frozen=True)
class Framing(_RecordFields):
    """The settings that convert a row's text to token ids."""

    style: str = "raw"
    instruction: str | None = None
    conversations: bool = False
    row_kwargs: bool = field(default=False, metadata=_OPTIONAL)
    """Whether the input rows have their own chat template variables, which override `chat_template_kwargs`."""
    chat_template_kwargs: dict[str, Any] | None = field(default=None, metadata=_OPTIONAL)
    prefill: str | None = field(default=None, metadata=_OPTIONAL)
    source_name: str = field(default="", metadata={"key": "of"})
    """The dataset's name without the framing suffix."""
    revision: str = ""
    date: str = ""
    """`revision` and `date` are those of the `Model` whose tokenizer was used."""
    version: int | None = field(default=None, metadata=_OPTIONAL)
    """The tokenization version. None means 1."""


@dataclass(frozen=True)
class SamplingParams(_RecordFields):
    seed: int
    temperature: float
    top_p: float
    k: int
    max_new_tokens: int
    until_pair: bool
    min_samples: int
    stop: list[str] | None = field(default=None, metadata=_OPTIONAL)


@dataclass(frozen=True)
class ExternalCompletions(_RecordFields):
    """The input columns of completions that were sampled elsewhere."""

    columns: dict[str, str] = field(metadata={"key": "given"})


def _parse_sampling(record: Record) -> SamplingParams | ExternalCompletions:
    return (ExternalCompletions if "given" in record else SamplingParams).from_record(record)


@dataclass(frozen=True)
class CaptureSpec(_RecordFields):
    """The activations that were last requested for a dataset."""

    positions: str = "all"
    layers: list[int] = field(default_factory=list)
    top_k: int = 0
    samples: str | None = None
    """Which samples are captured: "pairs" or "all". None for texts."""
    sites: Sequence[str] = field(default=(RESIDUAL,), metadata=_OPTIONAL)

    def __post_init__(self) -> None:
        # The order in which sites were listed must not affect equality or digests.
        object.__setattr__(self, "sites", tuple(sorted(set(self.sites), key=SITES.index)))

    def get_layers(self, site: str = RESIDUAL) -> list[int]:
        """Return the requested layers of `site`. Layer 0 precedes the first block, so it has only the residual."""
        return [layer for layer in self.layers if site in self.sites and (layer > 0 or site == RESIDUAL)]

    @property
    def site_layers(self) -> list[SiteLayer]:
        return [make_site_layer(site, layer) for site in self.sites for layer in self.get_layers(site)]

    @property
    def has_span_ranges(self) -> bool:
        """Whether the sequences' `span_ranges` column lists the positions."""
        return self.positions.partition(":")[0] in ("span", SELECTED_POSITIONS)

    @property
    def is_suffix(self) -> bool:
        """Whether `positions` is all, last or last:N."""
        return self.positions.partition(":")[0] in ("all", "last")


@dataclass(frozen=True)
class Steering(_RecordFields):
    """The intervention under which a dataset is sampled and captured."""

    direction: str
    """The key for `Store.read_direction`."""
    layer: int | None
    """None if the direction is ablated at every layer."""
    scale: float
    positions: str
    """The steered positions: "all" or "completion"."""
    sweep: str
    """The name that the datasets of one sweep share."""
    is_control: bool
    """Whether `direction` is the random control direction."""
    unit: str
    """A description of the magnitude at scale 1, such as "the distance between the class means"."""

    @property
    def dataset_name(self) -> str:
        """`SWEEP=SCALE`, or `SWEEP.random=SCALE` for the control."""
        scale = np.format_float_positional(self.scale, trim="-")
        return f"{self.sweep}{'.random' if self.is_control else ''}={scale}"

    def extend_key(self, key: str, prompt_length: int = 0) -> str:
        """Combine a `draw_key` or `tokens_key` with the steering settings. At scale 0, return `key` unchanged."""
        start = prompt_length if self.positions == "completion" else None
        return compute_digest(key, self.direction, self.layer, self.scale, start) if self.scale else key


@dataclass(frozen=True)
class Dataset(_RecordFields):
    """One version of a dataset, tokenized for one model."""

    model: str
    name: str
    source: Source = field(metadata={"parse": Source.from_record})
    framing: Framing = field(metadata={"parse": Framing.from_record})
    group: str | None
    """The column by which analyses group rows by default."""
    sampling: SamplingParams | ExternalCompletions | None = field(metadata={"parse": _parse_sampling})
    """None for texts."""
    capture: CaptureSpec = field(metadata={"parse": CaptureSpec.from_record})
    content: str
    """A digest of the rows and of every other field that affects results."""
    steering: Steering | None = field(default=None, metadata=_OPTIONAL | {"parse": Steering.from_record})

    @property
    def kind(self) -> str:
        return "prompts" if self.sampling_params else "completions" if self.sampling else "texts"

    @property
    def problem(self) -> dict[str, Any] | None:
        """The definition of the problem that the prompts paraphrase, if any."""
        return self.source.problem

    @property
    def sampling_params(self) -> SamplingParams | None:
        """None unless layertap samples the completions."""
        return self.sampling if isinstance(self.sampling, SamplingParams) else None


@dataclass(frozen=True)
class Labels(_RecordFields):
    """One version of a dataset's labels."""

    version: int
    model: str
    dataset: str
    labeler: dict[str, Any]
    study_labeler: str | None
    """A digest of the study's labeler settings. A rerun keeps labels from `relabel` unless this digest has changed."""
    table: TableReference
