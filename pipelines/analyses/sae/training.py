"""Runs on the actor: fits the PCA baseline, trains the autoencoder and scores every row."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import polars as pl
import torch
from torch import Tensor

from ....probes import InsufficientDataError
from ....probes.autoencoder import Autoencoder, PrincipalComponents
from ....probes.autoencoder_training import Trainer
from .hyperparameters import Hyperparameters, resolve_hyperparameters
from .job import PROGRESS_STEPS, TrainingJob, TrainingResult
from .pair_differences import PairDifferences
from .stream import ActivationStream, Chunk
from .top_activations import TopActivations

_ERROR_COLUMNS = ["variance", "autoencoder_error", "pca_error"]


def train_autoencoder(job: TrainingJob, device: torch.device) -> Iterator[int | TrainingResult]:
    """Yield the progress, from 0 to `PROGRESS_STEPS`, and then the result."""

    def upload(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(device)

    stream, seed = ActivationStream(job), job.config.seed
    ranges, means = _compute_means(stream, job)
    parameters = resolve_hyperparameters(job.config, int(ranges.filter(held_out=False)["rows"].sum()), means.shape[1])
    training_chunks = (upload(chunk.values[~chunk.is_held_out]) for chunk in stream.iter_chunks())
    pca = PrincipalComponents.fit(training_chunks, upload(means[0]), parameters.k)
    if pca.variance <= 1e-10 * pca.mean.square().sum():
        raise InsufficientDataError(f"all training rows are equal at layer {job.layer}; choose another --layer")

    examples = upload(next(stream.iter_training_batches(parameters.n_features, seed + 1)))
    trainer = Trainer(examples, pca.mean, pca.variance, parameters.k, parameters.steps, parameters.learning_rate, seed)
    del examples
    for step, batch in enumerate(islice(stream.iter_training_batches(parameters.batch, seed), parameters.steps)):
        trainer.step(upload(batch))
        if not step % max(1, parameters.steps // PROGRESS_STEPS):
            yield step * PROGRESS_STEPS // parameters.steps
    scorer = _Scorer(ranges, trainer.build_autoencoder(), pca, upload(means))
    del trainer

    for chunk in stream.iter_chunks():
        scorer.add_chunk(chunk)
    yield scorer.build_result(parameters, massive_rows=job.selection.size - int(ranges["rows"].sum()))


def _compute_means(stream: ActivationStream, job: TrainingJob) -> tuple[pl.DataFrame, np.ndarray]:
    """Return `job.ranges` with `rows`, its count of streamed rows, and the training and held-out means [2, width]."""
    row_counts, sums = np.zeros(len(job.ranges), np.int64), np.zeros((2, job.selection.width))
    for chunk in stream.iter_chunks():
        np.add.at(row_counts, chunk.ranges, 1)
        sums += [chunk.values[mask].sum(axis=0, dtype=np.float64) for mask in (~chunk.is_held_out, chunk.is_held_out)]
    split_sizes = np.bincount(job.ranges["held_out"].to_numpy(), row_counts)
    if not split_sizes[1]:
        raise InsufficientDataError("not enough data: every held-out row has a massive norm; capture more positions")
    return job.ranges.with_columns(rows=row_counts), (sums / split_sizes[:, None]).astype(np.float32)


class _Scorer:
    """Accumulates squared errors and feature statistics over chunks in row order, using the final float32 weights."""

    def __init__(self, ranges: pl.DataFrame, autoencoder: Autoencoder, pca: PrincipalComponents, means: Tensor) -> None:
        self._ranges, self._autoencoder, self._pca, self._means = ranges, autoencoder, pca, means
        self._feature_count = len(autoencoder.encoder)
        self._sequences = ranges["sequence_id"].rle_id().to_numpy()
        self._squared_errors = np.zeros((len(_ERROR_COLUMNS), len(ranges)))
        self._active_counts, self._activation_sums = np.zeros((2, 2, self._feature_count))
        """Each is [2, features]: the training split, then the held-out split."""
        self._top_activations = TopActivations(self._feature_count)
        self._pair_differences = PairDifferences(ranges, self._feature_count)

    def add_chunk(self, chunk: Chunk) -> None:
        values, splits = torch.from_numpy(chunk.values).to(self._means.device), chunk.is_held_out.astype(np.intp)
        codes = self._autoencoder.encode(values)
        means = self._means[torch.from_numpy(splits)]
        predictions = means, self._autoencoder.decode(*codes), self._pca.reconstruct(values)
        for sums, prediction in zip(self._squared_errors, predictions, strict=True):
            np.add.at(sums, chunk.ranges, (values - prediction).square().sum(1).double().cpu().numpy())
        features, activations = (code.cpu().numpy() for code in codes)
        self._pair_differences.add_rows(chunk.ranges, features, activations)

        is_active = activations > 0
        rows, features, activations = is_active.nonzero()[0], features[is_active], activations[is_active]
        bins = splits[rows] * self._feature_count + features
        for sums, weights in ((self._active_counts, None), (self._activation_sums, activations)):
            sums += np.bincount(bins, weights, sums.size).reshape(sums.shape)
        sequences = self._sequences[chunk.ranges[rows]]
        self._top_activations.add_activations(chunk.rows[rows], sequences, features, activations)

    def build_result(self, hyperparameters: Hyperparameters, massive_rows: int) -> TrainingResult:
        ranges = self._ranges.hstack(pl.DataFrame(self._squared_errors, _ERROR_COLUMNS, orient="col"))
        sequences = ranges.filter(pl.col("rows") > 0).group_by("sequence_id", "group", "held_out", maintain_order=True)
        split_sizes = np.bincount(ranges["held_out"].to_numpy(), ranges["rows"].to_numpy())
        features = {
            "feature": np.arange(self._feature_count),
            "density": self._active_counts[0] / split_sizes[0],
            "held_out_density": self._active_counts[1] / split_sizes[1],
            "mean_activation": self._activation_sums[0] / split_sizes[0],
        }
        return TrainingResult(
            hyperparameters=hyperparameters,
            weights={name: x.cpu().numpy() for name, x in vars(self._autoencoder).items() if isinstance(x, Tensor)},
            massive_rows=massive_rows,
            scores=sequences.agg(pl.col("rows", *_ERROR_COLUMNS).sum()),
            features=pl.DataFrame(features),
            top_activations=self._top_activations.to_table(),
            pair_differences=self._pair_differences,
        )
