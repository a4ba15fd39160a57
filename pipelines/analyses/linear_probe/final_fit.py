"""Fitting the probe that `probe --save` writes."""

from itertools import chain
from typing import Any

import numpy as np
import polars as pl

from .... import probes
from ....store import Dataset, Store
from ...config.saved_probe import SavedProbeMetadata
from ...datasets.text_hashes import hash_texts
from ...progress import Progress
from ..common.examples import Examples, load_examples
from ..common.features import LayerFeatures
from ..common.grouping import get_text_column
from .analysis import SweepJob
from .saved_probe import SavedProbe


class _SilentProgress(Progress):
    """Suppresses warnings, since the sweep has already reported them for the same rows."""

    def warn(self, message: str) -> None:
        pass


def fit_saved_probe(store: Store, job: SweepJob, layer: int | None) -> SavedProbe:
    """Fit the job's only method on its only training set, with a threshold if `config.fpr` is set.

    Raises:
        InsufficientDataError: There are too few negatives for `config.fpr`.
    """
    config, train_names = job.config, job.arm_names[0].train
    datasets = {name: job.datasets[name] for name in filter(None, [*train_names, config.control])}
    [(method, fit)] = job.create_fitters().items()
    # Grouping by near copies is slow, so skip it unless calibration or the fitter needs groups to split the rows.
    needs_groups = config.fpr or isinstance(fit, probes.SubsetFitter)
    row_config = config if needs_groups else config.model_copy(update={"group": "sequence_id"})
    examples = load_examples(store, datasets, row_config, _SilentProgress())
    labels, groups = examples.labels, probes.merge_groups(*examples.group_keys)
    example_features, controls, _ = examples.control_set or (examples.features, None, None)
    features, threshold = LayerFeatures(example_features, layer).get(fit), None
    if config.fpr:
        rows = np.arange(len(labels))
        probe, threshold = probes.fit_calibrated(features, labels, rows, groups, fit, config.fpr, controls, config.seed)
    else:
        probe = probes.fit_probe(fit, features, labels, groups)
    base_probe: Any = probe.token_probe if isinstance(probe, probes.AggregatingProbe) else probe
    dataset_metadata = examples.metadata[train_names[0]]
    model = store.get_model(dataset_metadata["model"])
    metadata = SavedProbeMetadata(
        model=model.name,
        revision=model.revision,
        dtype=model.dtype,
        layer=layer,
        top_k=examples.features.readers[0].top_k,
        method=method,
        trained_on=list(train_names),
        target=dataset_metadata["target"],
        classes=examples.classes,
        has_annotation=any(datasets[name].problem for name in train_names),
        pool=dataset_metadata["pool"],
        token_scope=examples.token_scope,
        class_distance=_measure_class_distance(base_probe, examples, layer),
        threshold=threshold and threshold.value,
        threshold_bounds=threshold and (threshold.low, threshold.high),
        **{name: getattr(config, name) for name in ("site", "where", "group", "aggregate", "center", "fpr", "control")},
    )
    sequence_ids = examples.table["sequence_id"]
    training_hashes = frozenset().union(*(_hash_dataset(store, datasets[name], sequence_ids) for name in train_names))
    control_hashes = _hash_dataset(store, datasets[config.control]) if config.control else None
    token_ids = example_features.find_token_ids() if layer is None else None
    return SavedProbe(base_probe, metadata, token_ids, training_hashes, control_hashes)


def _measure_class_distance(probe: probes.Probe, examples: Examples, layer: int | None) -> float | None:
    if layer is None or len(examples.classes or ()) != 2 or not isinstance(probe, probes.LinearProbe):
        return None
    projections = []
    for reader in examples.features.readers:
        values = np.concatenate([batch.read(layer) @ probe.direction for batch in reader.iter_batches()])
        projections.append(values - values.mean() if examples.features.center else values)
    sums = np.bincount(examples.labels, np.concatenate(projections))
    negative_mean, positive_mean = sums / np.bincount(examples.labels)
    return float(positive_mean - negative_mean)


def _hash_dataset(store: Store, dataset: Dataset, sequence_ids: pl.Series | None = None) -> frozenset[str]:
    """Return the hashes of the texts (for samples, the prompts) of `sequence_ids`, or of all sequences if None."""
    sequences = store.sequences(dataset.model, dataset.name)
    if sequence_ids is not None:
        sequences = sequences.filter(pl.col("sequence_id").is_in(sequence_ids.unique().implode()))
    batches = sequences.select(get_text_column(dataset)).collect_batches()
    row_hashes = (hash_texts(batch.to_series(), dataset.framing.conversations) for batch in batches)
    return frozenset(chain.from_iterable(chain.from_iterable(row_hashes)))
