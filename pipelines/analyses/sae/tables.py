"""Converts a training result to rows of the results table and to the detail tables."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import polars as pl

from ....probes import InsufficientDataError, mean_interval
from ....probes.metrics.means import ratio_interval
from ....probes.paired_features import Candidate, compare_features
from ....store import Dataset, Store
from ....store.views import CORRECT, INCORRECT, RESULTS
from ...config.sae import SaeConfig
from .job import TrainingJob, TrainingResult

_COMPARISON_ARM = f"{CORRECT}-{INCORRECT}"
_TOKENS_BEFORE, _TOKENS_AFTER = 12, 4
_EXTRA_COLUMNS = {
    **dict.fromkeys(("population", "grouped_by", "left_out", "saved", "site"), pl.String),
    **dict.fromkeys(("groups", "seed", "label_version", "n_features", "k", "steps", "massive_rows"), pl.Int64),
    "feature": pl.Int64,
    "p_value": pl.Float64,
    "confirmed": pl.Boolean,
}
_CANDIDATE_COLUMNS = {
    "feature": pl.Int64,
    **dict.fromkeys(("difference", "low", "high", "matched_difference", "p_value"), pl.Float64),
    "confirmed": pl.Boolean,
}
Row = dict[str, Any]


def build_result_tables(
    store: Store, dataset: Dataset, job: TrainingJob, result: TrainingResult, common: Row
) -> dict[str, pl.DataFrame]:
    """Return the tables `results`, `scores`, `features` and `contexts`. Every result row gets the `common` columns."""
    config, comparison = job.config, result.pair_differences
    rows, t_statistics, candidates = list(_compute_quality_metrics(result, config)), None, []
    active_features = result.features.filter(pl.col("density") > 0).sort("mean_activation", descending=True)["feature"]
    ranked_features = active_features.head(config.candidates).to_list()
    if len(comparison.pairs):
        try:
            t_statistics, candidates = compare_features(
                comparison.differences, comparison.is_confirming, config.candidates, config.resamples, config.seed
            )
        except InsufficientDataError as error:
            rows.append({"arm": _COMPARISON_ARM, "metric": "confirmed-features", "flag": str(error)})
        else:
            rows += _compute_comparison_metrics(comparison.pairs, candidates, config)
            ranked_features = [candidate.feature for candidate in candidates]

    ranks = pl.DataFrame(list(enumerate(ranked_features, 1)), {"rank": pl.Int64, "feature": pl.Int64}, orient="row")
    candidate_rows = [
        asdict(c) | asdict(c.difference) | {"difference": c.difference.value, "confirmed": c.confirmed}
        for c in candidates
    ]
    features = (
        # `choosing_t` is the t statistic that ranks the candidates, computed on the pairs that are not `confirming`.
        result.features.with_columns(choosing_t=pl.lit(None, pl.Float64) if t_statistics is None else t_statistics)
        .join(pl.DataFrame(candidate_rows, _CANDIDATE_COLUMNS), on="feature", how="left", maintain_order="left")
        .join(ranks, on="feature", how="left", maintain_order="left")
    )
    top_activations = ranks.select("feature", "rank").join(result.top_activations, on="feature")
    confirming_groups = comparison.pairs.filter("confirming")["group"].implode()
    common = common | result.hyperparameters._asdict() | {"site": config.site}
    common |= {"analysis": "sae", "layer": job.layer, "seed": config.seed, "massive_rows": result.massive_rows}
    return {
        "results": pl.DataFrame([common | row for row in rows], schema={**RESULTS, **_EXTRA_COLUMNS}),
        "scores": result.scores.with_columns(confirming=pl.col("group").is_in(confirming_groups)),
        "features": features,
        "contexts": _read_contexts(store, dataset, job.ranges, top_activations),
    }


def _compute_quality_metrics(result: TrainingResult, config: SaeConfig) -> Iterator[Row]:
    for held_out, prefix, density_column in ((True, "", "held_out_density"), (False, "training-", "density")):
        scores = result.scores.filter(held_out=held_out)
        variance, groups = scores["variance"], scores["group"]
        counts = {"n": scores["rows"].sum(), "groups": groups.n_unique()}
        explained = {name: variance - scores[f"{name}_error"] for name in ("autoencoder", "pca")}
        if held_out:
            explained["autoencoder-pca"] = scores["pca_error"] - scores["autoencoder_error"]
        for arm, numerators in explained.items():
            try:
                if not variance.sum():
                    raise InsufficientDataError("not enough data: all these rows are equal")
                estimate = asdict(ratio_interval(numerators, variance, groups, config.resamples, config.seed))
            except InsufficientDataError as error:
                estimate = {"flag": str(error)}
            yield {"arm": arm, "metric": f"{prefix}variance-explained", **estimate, **counts}
        dead_fraction = (result.features[density_column] == 0).mean()
        yield {"arm": "autoencoder", "metric": f"{prefix}dead-features", "value": dead_fraction, **counts}


def _compute_comparison_metrics(pairs: pl.DataFrame, candidates: list[Candidate], config: SaeConfig) -> Iterator[Row]:
    interval = asdict(mean_interval(pairs["length_difference"], pairs["group"], config.resamples, config.seed))
    yield {"arm": _COMPARISON_ARM, "metric": "length-difference", **interval, "groups": pairs["group"].n_unique()}
    confirming = pairs.filter("confirming")
    counts = {"n": len(candidates), "groups": confirming["group"].n_unique()}
    confirmed_count = sum(candidate.confirmed for candidate in candidates)
    yield {"arm": _COMPARISON_ARM, "metric": "confirmed-features", "value": confirmed_count, **counts}
    for candidate in candidates:
        row: Row = {"arm": f"feature {candidate.feature}", "metric": "feature-difference", "feature": candidate.feature}
        row |= {"p_value": candidate.p_value, "confirmed": candidate.confirmed}
        yield asdict(candidate.difference) | row | counts | {"n": len(confirming)}


def _read_contexts(store: Store, dataset: Dataset, ranges: pl.DataFrame, activations: pl.DataFrame) -> pl.DataFrame:
    """Replace the `row` index of `activations` with its sequence, position, label, token and surrounding text."""
    ranges = ranges[ranges["first_row"].search_sorted(activations["row"], "right") - 1]
    positions = ranges.select("sequence_id", position=pl.col("first") + activations["row"] - pl.col("first_row"))
    contexts = activations.drop("row", "sequence").hstack(positions)
    label = pl.col("label") if dataset.sampling else pl.lit(None, pl.String).alias("label")
    is_needed = pl.col("sequence_id").is_in(contexts["sequence_id"].implode())
    sequences = store.sequences(dataset.model, dataset.name).filter(is_needed).select("sequence_id", "token_ids", label)
    contexts = contexts.join(sequences.collect(), on="sequence_id")
    token_texts = dict(store.read_vocabulary(dataset.model).select("token_id", "token").iter_rows())
    texts = [
        tuple(
            "".join(token_texts.get(token, "") for token in tokens)
            for tokens in (ids[max(0, i - _TOKENS_BEFORE) : i], ids[i : i + 1], ids[i + 1 : i + 1 + _TOKENS_AFTER])
        )
        for ids, i in contexts.select("token_ids", "position").iter_rows()
    ]
    text_columns = pl.DataFrame(texts, dict.fromkeys(("before", "token", "after"), pl.String), orient="row")
    contexts = contexts.drop("token_ids").hstack(text_columns)
    return contexts.sort("rank", "activation", "sequence_id", descending=[False, True, False])
