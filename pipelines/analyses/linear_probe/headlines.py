"""Reads each arm's headline from a linear-probe result: its AUC or R² at the selected layer, with its controls."""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from ...formatting import Estimate
from ..base import Result

IS_SWEEP_ROW = pl.col("analysis").str.ends_with("-probe") & (pl.col("analysis") != "calibrated-probe")


class HeadlineMetric(NamedTuple):
    name: str
    """The value of the `metric` column."""
    label: str
    chance: float
    below_chance_verdict: str


AUC, R2 = HeadlineMetric("auc", "AUC", 0.5, "inverted"), HeadlineMetric("r2", "R²", 0, "below chance")


class Headline(NamedTuple):
    """The metrics of one method on one arm. A metric that the result lacks is an empty `Estimate`."""

    train: str
    test: str
    layer: int | None
    unit: str
    """The unit of `score.n`: "tokens" or "sequences"."""
    score: Estimate
    shuffled: Estimate
    length: Estimate
    bag_of_words: Estimate
    difference: Estimate
    """`score` minus `bag_of_words`, paired."""
    single_fit: Estimate
    """For a transfer arm, `score` with an interval that covers only test variance, not the variance of refitting."""
    recall: Estimate
    false_positive_rate: Estimate

    @property
    def arm(self) -> str:
        return f"{self.train}->{self.test}"

    @property
    def label(self) -> str:
        return self.test if self.train == self.test else f"{self.train} → {self.test}"


def get_headline_metric(result: Result) -> HeadlineMetric:
    return R2 if result.config.is_regression else AUC


def read_headlines(result: Result, method: str) -> list[Headline]:
    """Return each arm's metrics at the layer selected on the training folds, or at the only layer."""
    metric = get_headline_metric(result).name
    scores = result.select_rows(method=method, metric=metric)
    headline_rows, *control_rows = (
        {row["arm"]: row for row in rows.iter_rows(named=True)}
        for rows in (
            pl.concat([scores.filter(IS_SWEEP_ROW), scores.filter(analysis="best-layer")]),
            scores.filter(analysis="shuffled-control"),
            result.select_rows(analysis="length-baseline"),
            result.select_rows(analysis="bag-of-words"),
            scores.filter(analysis="bag-of-words-difference"),
            *(
                result.select_rows(method=method, metric=m)
                for m in (f"single-fit-{metric}", "recall", "false-positive-rate")
            ),
        )
    )
    headlines = []
    for train_names, test in result.settings["arms"]:
        train = "+".join(train_names)
        row = headline_rows[f"{train}->{test}"]
        unit = "tokens" if row["pool"] == "none" else "sequences"
        controls = (Estimate.from_row(rows.get(row["arm"], {})) for rows in control_rows)
        headlines.append(Headline(train, test, row["layer"], unit, Estimate.from_row(row), *controls))
    return headlines


def group_headlines(results: Sequence[Result], method: str) -> dict[str, list[Headline]]:
    """Return the headlines by `Result.subject`. If an arm is in several results, the last one is used."""
    by_subject: dict[str, dict[str, Headline]] = {}
    for result in results:
        by_subject.setdefault(result.subject, {}).update({h.arm: h for h in read_headlines(result, method)})
    return {subject: list(by_arm.values()) for subject, by_arm in by_subject.items()}
