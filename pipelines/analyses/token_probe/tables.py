"""The result tables of the token probe."""

import numpy as np
import polars as pl

from .... import probes
from ....probes.metrics.bootstrap import subtract_intervals
from ....probes.model_selection.arms import Arm
from ...config.token_probe import TokenProbeConfig
from ..base import ResultTables
from ..common.examples import Examples
from ..common.result_tables import ResultTableBuilder, RowKey, Scores
from .training import TrainingOutput

_WORST_PER_CLASS = 5


def build_tables(
    examples: Examples, outputs: dict[str, TrainingOutput], vocabulary: pl.DataFrame, config: TokenProbeConfig
) -> ResultTables:
    """Return the tables `results`, `scores`, `refits`, `tokens` (the selected ones) and `worst` (misranked examples).

    `outputs` maps each training dataset to its output, in the order of `examples.metadata`.
    """
    builder = ResultTableBuilder(examples, config)
    for name, output in outputs.items():
        _add_arms(builder, name, output)
        for analysis, scores in output.controls.items():
            key = RowKey(name, {"analysis": analysis, "arm": f"{name}->{name}", "method": "token-probe"})
            if _check_group_count(builder, key, scores):
                builder.add_scores(key, scores, {"auc": scores.compute_interval(config)})
    _add_period_mass(builder, {name: output.arms[name] for name, output in outputs.items()}, vocabulary)
    tables = builder.build()
    tokens = pl.concat(output.tokens for output in outputs.values())
    tokens = tokens.join(vocabulary, on="token_id", how="left", maintain_order="left")
    worst = _select_worst(tables["scores"], (examples.classes or [])[1], config.seed)
    return tables | {"tokens": tokens.select("train", "token_id", "token", "d"), "worst": worst}


def _check_group_count(builder: ResultTableBuilder, key: RowKey, scores: Scores) -> bool:
    """Return whether `scores` has enough groups. If not, add an `auc` row with the reason and no value."""
    try:
        probes.require_groups(scores.labels, scores.groups)
    except probes.InsufficientDataError as error:
        builder.add_metric(key, "auc", None, flag=str(error), n=len(scores.rows))
        return False
    return True


def _add_arms(builder: ResultTableBuilder, name: str, output: TrainingOutput) -> None:
    """Add the arms that train on dataset `name`. `auc` averages all splits, and `single-split-auc` uses the first."""
    config, first_split, mean_aucs = builder.config, output.splits[0], {}
    for test in sorted(first_split, key=lambda test: test != name):
        key = RowKey(test, {"analysis": "token-probe", "arm": f"{name}->{test}"})
        if not _check_group_count(builder, key, first_split[test]):
            continue
        refits, splits = output.refits[test], [split[test] for split in output.splits]
        mean_aucs[test] = builder.add_refit_metric(key, splits, refits)
        for seed, scores in enumerate(splits, config.seed):
            intervals = {"single-split-auc": scores.compute_interval(config)} if seed == config.seed else {}
            builder.add_scores(RowKey(test, {**key.columns, "split": seed}), scores, intervals)
        builder.add_baseline(key, output.baselines[test], {"token-probe": (None, first_split[test])})
        aucs = np.array([probes.roc_auc_score(scores.labels, scores.values) for scores in splits])
        statistics = {"mean": aucs.mean(), "sd": aucs.std(ddof=1), "min": aucs.min(), "max": aucs.max()}
        for statistic, value in statistics.items():
            builder.add_metric(key, f"split-{statistic}", float(value), n=len(aucs))
        if test != name and name in mean_aucs:
            gap = subtract_intervals(mean_aucs[name], mean_aucs[test])
            builder.add_metric(key, "transfer-gap", gap, refits=len(refits.aucs))
            _add_single_split_gap(builder, key, first_split[name], first_split[test], refits.arm)


def _add_single_split_gap(builder: ResultTableBuilder, key: RowKey, within: Scores, transfer: Scores, arm: Arm) -> None:
    # `arm` is the transfer arm. Its group ids span both datasets, so a group in both is resampled as one unit.
    config, within_groups = builder.config, arm.train_groups[np.searchsorted(arm.train, within.rows)]
    sides = (within.labels, within.values, within_groups), (transfer.labels, transfer.values, transfer.groups)
    gap = probes.auc_difference_interval(*sides, config.resamples, config.seed, config.intervals)
    builder.add_metric(key, "single-split-gap", gap)


def _add_period_mass(builder: ResultTableBuilder, arms: dict[str, Arm], vocabulary: pl.DataFrame) -> None:
    """Add the metrics of P(next token is "."). `arms` maps each dataset name to its cross-validation arm."""
    examples, resampling = builder.examples, (builder.config.resamples, builder.config.seed)
    period_ids = vocabulary.filter(pl.col("token").str.strip_chars() == ".")["token_id"].to_numpy()
    mass = examples.features.read(None, period_ids).sum(axis=1, dtype=np.float64)
    for name, arm in arms.items():
        scores = Scores.from_arm(arm, examples.labels, mass[arm.test])
        is_true = scores.labels == 1
        intervals = {
            "mean-true": probes.mean_interval(scores.values[is_true], scores.groups[is_true], *resampling),
            "mean-false": probes.mean_interval(scores.values[~is_true], scores.groups[~is_true], *resampling),
            "gap": probes.mean_difference_interval(is_true, scores.values, scores.groups, *resampling),
            "auc": scores.compute_interval(builder.config),
        }
        builder.add_scores(RowKey(name, {"analysis": "period-mass", "arm": name}), scores, intervals)


def _select_worst(scores: pl.DataFrame, positive_class: str, split: int) -> pl.DataFrame:
    """Return each arm's true examples with the lowest scores and false examples with the highest."""
    if "split" not in scores.columns:
        scores = scores.with_columns(split=pl.lit(None, pl.Int64))
    error = pl.when(pl.col("target") == positive_class).then(-pl.col("score")).otherwise("score")
    return (
        scores.filter(analysis="token-probe", split=split)
        .filter(error.rank("ordinal", descending=True).over("arm", "target") <= _WORST_PER_CLASS)
        .sort(pl.col("arm").rle_id(), "target", -error)
        .select("arm", "dataset", "sequence_id", "target", "score")
    )
