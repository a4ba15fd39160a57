"""Describes the result of a sparse autoencoder in sentences, for the terminal and the report."""

import polars as pl

from ...formatting import Estimate
from .tables import Row

_PCA_COMPARISONS = {1: "more than", -1: "less than", 0: "not clearly more or less than"}
_OVERFITTING_MARGIN = 0.05


def describe_result(rows: pl.DataFrame) -> list[str]:
    """Describe the `rows` of one result in sentences, starting with the verdict."""
    metrics = {(row["arm"], row["metric"]): row for row in rows.iter_rows(named=True)}
    difference = Estimate.from_row(metrics["autoencoder-pca", "variance-explained"])
    pca_comparison = _PCA_COMPARISONS[difference.compare_to(0)]
    confirmed = metrics.get(("correct-incorrect", "confirmed-features"))
    if confirmed and (count := confirmed["value"]) is not None:
        subject = {0: "No feature was", 1: "One feature was"}.get(count, f"{count:.0f} features were")
        verdict = f"{subject} confirmed to differ between correct and incorrect runs."
    elif difference.value is None:
        verdict = "There is too little data to score the autoencoder."
    else:
        verdict = f"Of the held-out variance, the autoencoder explains {pca_comparison} PCA."
    sentences = [verdict, *_describe_reconstruction(metrics, pca_comparison)]
    if confirmed:
        sentences.append(_describe_candidates(confirmed, rows.filter(metric="feature-difference").to_dicts()))
    return sentences


def _describe_reconstruction(metrics: dict[tuple[str, str], Row], pca_comparison: str) -> list[str]:
    sae, pca = (metrics[arm, "variance-explained"] for arm in ("autoencoder", "pca"))
    site = "" if sae.get("site") in (None, "residual") else f" ({sae['site']})"
    subject = f"At layer {sae['layer']}{site}, an autoencoder with {sae['k']} of {sae['n_features']:,} features active"
    if sae["value"] is None:
        return [f"{subject} was trained, but not scored ({sae['flag']})."]
    sentences = [
        f"{subject} explains {Estimate.from_row(sae):.1%} of the variance of {sae['n']:,} held-out tokens, "
        f"{pca_comparison} the {pca['value']:.1%} of {sae['k']} principal components."
    ]
    training = metrics["autoencoder", "training-variance-explained"]
    if training["value"] is not None and training["value"] > sae["high"] + _OVERFITTING_MARGIN:
        sentences.append(
            f"It explains {training['value']:.1%} on its {training['n']:,} training tokens, so it overfits."
        )
    dead, held_out_dead = (metrics["autoencoder", f"{prefix}dead-features"]["value"] for prefix in ("training-", ""))
    sentences.append(
        f"{dead:.1%} of its features fire on no training token, and {held_out_dead:.1%} on no held-out one."
    )
    return sentences


def _describe_candidates(confirmed_count: Row, candidates: list[Row]) -> str:
    if confirmed_count["value"] is None:
        return f"Correct and incorrect runs were not compared ({confirmed_count['flag']})."
    if not candidates:
        return "No feature differed between correct and incorrect runs on the prompts that select the candidates."
    prefix = f"Of the {len(candidates)} features that best separated correct from incorrect runs on some pairs,"
    test = f"confirmed on {candidates[0]['n']:,} other pairs (at equal length, Holm-corrected p < 0.05)"
    if not (confirmed := [row for row in candidates if row["confirmed"]]):
        return f"{prefix} none was {test}. That does not rule out a small difference."
    text = f"{prefix} {len(confirmed)} {'was' if len(confirmed) == 1 else 'were'} {test}."
    for side, sign in (("correct", 1), ("incorrect", -1)):
        if features := [str(row["feature"]) for row in confirmed if sign * row["value"] > 0]:
            text += f" Stronger on {side} runs: {'features' if len(features) > 1 else 'feature'} {', '.join(features)}."
    return text
