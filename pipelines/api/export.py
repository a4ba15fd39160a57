"""The function that exports a subset of a store."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from ...store import SITES, CaptureSpec, Dataset, Store, commits
from ...store.backends.resolution import resolve_backend
from ...store.export import Subset, export_safetensors, export_store
from ..analyses.common.conditions import parse_condition
from ..config.base import parse_layers
from ..datasets.text_hashes import hash_texts
from ..errors import InputError
from ..progress import Progress
from .stores import PathLike, open_store, require_datasets

_SCHEMA = pl.Schema({"model": pl.String, "dataset": pl.String, "sequences": pl.Int64, "tokens": pl.Int64})


def export(
    store: PathLike | Store,
    output: PathLike,
    *,
    model: str | Sequence[str] | None = None,
    dataset: str | Sequence[str] | None = None,
    layers: int | str | Sequence[int] | None = None,
    sites: str | Sequence[str] | None = None,
    where: str | None = None,
    format: str = "store",
    progress: Progress | None = None,
) -> pl.DataFrame:
    """Copy the selected activations with their rows and current labels. No text or token of another row is copied.

    Args:
        store: The store, or its path or URL.
        output: A new or empty directory, or an s3:// URL if `format` is "store".
        model: One model or several. Default: all.
        dataset: One dataset or several. Default: all.
        layers: Such as 12, [0, 12] or "4-8". Default: those of each dataset's last capture.
        sites: Such as "residual,mlp_output". Default: those of each dataset's last capture.
        where: A SQL condition on the columns of sequences and tokens. A sequence's whole text is exported if any
            of its tokens matches.
        format: "store" for a self-contained store, or "safetensors" for activations.safetensors and tokens.parquet.
        progress: Receives progress and warnings.

    Returns:
        One row for each exported model and dataset, with its numbers of `sequences` and `tokens`.

    Raises:
        InputError: The selection is empty or includes a layer that was not captured, or `output` is not empty.
    """
    store, progress = open_store(store), progress or Progress()
    _check_output(output, format)
    with store.log.snapshot():
        datasets = _select_datasets(store, model, dataset)
        subsets = [
            _select_subset(store, entry, _select_capture(store, entry, layers, sites), where) for entry in datasets
        ]
        if not (subsets := [subset for subset in subsets if len(subset.sequences)]):
            raise InputError(f"no row meets where={where!r}" if where else "the chosen datasets have no rows")
        if format == "safetensors":
            token_counts = _write_safetensors(store, Path(output).expanduser(), subsets, progress)
        else:
            token_counts = _write_store(store, Store.create(output), subsets, progress)
    rows = [
        (subset.dataset.model, subset.dataset.name, len(subset.sequences), token_count)
        for subset, token_count in zip(subsets, token_counts, strict=True)
    ]
    return pl.DataFrame(rows, _SCHEMA, orient="row")


def _check_output(output: PathLike, format: str) -> None:
    if format not in ("store", "safetensors"):
        raise InputError(f"format={format!r} must be 'store' or 'safetensors'")
    backend = resolve_backend(output)
    if format == "safetensors" and not isinstance(backend.path, Path):
        raise InputError(f"format='safetensors' needs a local directory as its output, not {backend.path}")
    if backend.list_names("") or (isinstance(backend.path, Path) and backend.path.is_file()):
        raise InputError(f"the output {backend.path} already exists and is not an empty directory; choose a new path")


def _select_datasets(
    store: Store, models: str | Sequence[str] | None, names: str | Sequence[str] | None
) -> list[Dataset]:
    models, names = ([value] if isinstance(value, str) else list(value or ()) for value in (models, names))
    datasets = [entry for model in dict.fromkeys(models or [None]) for entry in require_datasets(store, model, None)]
    available = list(dict.fromkeys(entry.name for entry in datasets))
    if missing := [name for name in names if name not in available]:
        raise InputError(f"dataset={missing[0]!r} is not among the chosen models' datasets: {', '.join(available)}")
    return [entry for entry in datasets if not names or entry.name in names]


def _select_capture(store: Store, dataset: Dataset, layers: object, sites: str | Sequence[str] | None) -> CaptureSpec:
    try:
        chosen_layers = dataset.capture.layers if layers is None else parse_layers(layers)
    except ValueError as error:
        raise InputError(f"layers: {error}") from None
    if chosen_layers is None:  # "all"
        chosen_layers = list(range(store.get_model(dataset.model).n_layers))
    names = [sites] if isinstance(sites, str) else sites or dataset.capture.sites
    if not set(chosen_sites := [site.strip() for name in names for site in name.split(",")]) <= set(SITES):
        raise InputError(f"sites={chosen_sites} must be among {', '.join(SITES)}")
    capture = replace(dataset.capture, layers=chosen_layers, sites=chosen_sites)
    if not capture.site_layers:
        raise InputError(f"sites={chosen_sites} do not exist at layer 0, which has only the residual")
    # An earlier capture may have stored layers that the last one omits, so check the stored rows too.
    if not set(capture.site_layers) <= set(dataset.capture.site_layers):
        selection = store.select_rows(store.tokens(dataset.model, dataset.name))
        for site in capture.sites:
            available = sorted({*dataset.capture.get_layers(site), *selection.get_layers(site)})
            if missing := [layer for layer in capture.get_layers(site) if layer not in available]:
                raise InputError(
                    f"layers={missing} were not captured for dataset {dataset.name!r} of {dataset.model} "
                    f"at site={site} (available: {available})"
                )
    return capture


def _select_subset(store: Store, dataset: Dataset, capture: CaptureSpec, where: str | None) -> Subset:
    columns = store.scan_tokens(dataset).collect_schema().names()
    try:
        return Subset.select(store, dataset, capture, parse_condition(where, columns) if where else None)
    except pl.exceptions.PolarsError as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"where={where!r} cannot be applied to dataset {dataset.name!r}: {cause}") from None


def _write_store(store: Store, output: Store, subsets: list[Subset], progress: Progress) -> list[int]:
    with progress.stage("exporting", len(subsets)) as advance:
        token_counts = export_store(store, output, subsets, lambda: advance(1, 0))
    for dataset in output.list_datasets():
        if dataset.steering:  # Export only the hashes of exported prompts: the others could reveal training texts.
            vector, training_hashes = store.read_direction(dataset.steering.direction)
            prompt_hashes = hash_texts(output.read_inputs(dataset)["prompt"], dataset.framing.conversations)
            commits.add_direction(output, vector, sorted(set(training_hashes) & set().union(*prompt_hashes)))
    return token_counts


def _write_safetensors(store: Store, directory: Path, subsets: list[Subset], progress: Progress) -> list[int]:
    if len(models := {subset.dataset.model for subset in subsets}) > 1:
        raise InputError(f"format='safetensors' supports one model; choose --model from {', '.join(sorted(models))}")
    site_layers = subsets[0].capture.site_layers
    if any(subset.capture.site_layers != site_layers for subset in subsets):
        raise InputError("the datasets have different layers or sites; choose common ones with --layers and --sites")
    with progress.stage("exporting", len(site_layers)) as advance:
        tokens = export_safetensors(store, directory, subsets, site_layers, lambda: advance(1, 0))
    token_counts = dict(tokens.group_by("dataset").len().collect().iter_rows())
    return [token_counts.get(subset.dataset.name, 0) for subset in subsets]
