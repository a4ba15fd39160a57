"""Answers the paper's six questions in sentences, from the result rows.

Bands are simultaneous over the layers, so they remain valid at a layer that was selected for its value.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

import polars as pl

from ....probes.groups import MIN_GROUPS
from ....store.views import CORRECT, INCORRECT
from ...formatting import Estimate
from .curves import HYPOTHESES, get_no_verdict_reason
from .results import ConceptResult, MetricRow, find_nearest_layer, find_peak, split_results

_MIN_SILHOUETTE = 0.3
"""The silhouette above which the paper considers a middle layer to have clusters."""
_SCALINGS = ("raw", "standardized")
_NO_VERDICT, _UNDECIDED = "no verdict", "undecided"


class Answer(NamedTuple):
    question: str
    lines: list[str]


class _Finding(NamedTuple):
    verdict: str | None
    """A short phrase, such as "yes", that is compared between models. None if there is not enough data."""
    evidence: str


def answer_questions(rows: pl.DataFrame) -> list[Answer]:
    """Return the six answers for the `rows` of `read_concept_rows`, or an empty list if there are no rows."""
    if not (results := split_results(rows)):
        return []

    def format_lines(assess: Callable[[ConceptResult], _Finding]) -> list[str]:
        return [f"{r.title} ({r.pairs} pairs): {'. '.join(filter(None, assess(r)))}." for r in results]

    datasets = dict.fromkeys(result.dataset for result in results)
    comparisons = [f"{name}: {_compare_models([r for r in results if r.dataset == name])}." for name in datasets]
    return [
        Answer("Are the relations between variables represented?", format_lines(_assess_relations)),
        Answer("Does a symbol represent its role, whatever its name?", format_lines(_assess_roles)),
        Answer("Do variables form clusters?", format_lines(_assess_clusters)),
        Answer("Is the representation worse when the answer is wrong?", format_lines(_assess_hypotheses)),
        Answer("Are the findings consistent across model sizes?", comparisons),
        Answer("Does a bias for some names show in the representation?", format_lines(_assess_name_bias)),
    ]


def _build_finding(verdict: str, row: MetricRow, evidence: str) -> _Finding:
    """Return a finding with `verdict`, or with no verdict and the reason if `row` covers too few pairs."""
    reason = get_no_verdict_reason(row["groups"])
    return _Finding(None, f"{reason}. {evidence}") if reason else _Finding(verdict, evidence)


def _format_value(row: MetricRow) -> str:
    # A gap gets three decimals, because two may not show whether its bound exceeds the margin.
    return format(Estimate.from_row(row), ".3f" if row["side"] == "gap" else ".2f")


def _format_with_layer(row: MetricRow) -> str:
    return f"{_format_value(row)} at layer {row['layer']}"


def _merge_verdicts(raw: str, standardized: str) -> str:
    return raw if raw == standardized else f"{raw} (standardized: {standardized})"


def _mask_layers_above(curve: list[MetricRow], threshold: float) -> list[bool]:
    """Return whether each row's `low` exceeds `threshold` and, if `curve` includes layer 0, that layer's `high`."""
    threshold = max(threshold, curve[0]["high"]) if curve[0]["layer"] == 0 else threshold
    return [row["low"] > threshold for row in curve]


def _assess_relations(result: ConceptResult) -> _Finding:
    curves = [result.get_curve("relation-probe", "relations", side) for side in (CORRECT, INCORRECT)]
    if not curves[0]:
        return _Finding(None, result.get_skip_reason("relation-probe"))
    baselines = [result.get_curve("relation-probe", "token-identity", side)[0] for side in (CORRECT, INCORRECT)]
    masks = (_mask_layers_above(curve, row["high"]) for curve, row in zip(curves, baselines, strict=True))
    is_above = list(map(all, zip(*masks, strict=True)))
    peak = find_peak(curves[0])
    incorrect = find_nearest_layer(curves[1], peak["layer"])
    baseline_clause = " and layer 0" if curves[0][0]["layer"] == 0 else ""
    evidence = (
        f"Macro-F1 over {', '.join(peak['classes'])} peaks at {_format_with_layer(peak)} "
        f"(incorrect side {_format_value(incorrect)}), against {_format_value(baselines[0])} from the token alone. "
        f"It exceeds that{baseline_clause} on both sides at {sum(is_above)} of {len(is_above)} layers"
    )
    if control := result.get_curve("relation-probe", "control-task"):
        evidence += f"; the control task scores {_format_value(find_nearest_layer(control, peak['layer']))}"
    verdict = "yes" if any(is_above) else "not shown"
    return _build_finding(verdict, min(peak, incorrect, key=itemgetter("groups")), evidence)


def _assess_roles(result: ConceptResult) -> _Finding:
    if not (curve := result.get_curve("invariance", "rename-minus-unrelated")):
        return _Finding(None, result.get_skip_reason("invariance"))
    verdicts, sentences = zip(*(_assess_invariance(result, scaling) for scaling in _SCALINGS), strict=True)
    if not result.get_curve("invariance", "role-swap"):
        sentences += ("There is no role-swap to separate the role from the name",)
    return _build_finding(_merge_verdicts(*verdicts), curve[0], ". ".join(sentences))


def _assess_invariance(result: ConceptResult, scaling: str) -> tuple[str, str]:
    rename, unrelated, minus_unrelated, minus_role_swap = (
        result.get_curve("invariance", arm, scaling=scaling)
        for arm in ("rename", "unrelated", "rename-minus-unrelated", "rename-minus-role-swap")
    )
    # Names of one role may have similar embeddings (h and H), so the difference must exceed that at layer 0.
    is_above, peak, verdict = _mask_layers_above(minus_unrelated, 0), find_peak(rename), "at least in part"
    evidence = (
        f"{scaling.capitalize()}, the rename cosine is {rename[0]['value']:.2f} at layer {rename[0]['layer']}, "
        f"peaks at {_format_with_layer(peak)} (unrelated variables "
        f"{_format_value(find_nearest_layer(unrelated, peak['layer']))}) and ends at {rename[-1]['value']:.2f}"
    )
    if minus_role_swap and (reason := get_no_verdict_reason(minus_role_swap[-1]["groups"])):
        evidence += f", where rename minus role-swap is {_format_value(minus_role_swap[-1])} ({reason})"
    elif minus_role_swap:
        last, dominant = minus_role_swap[-1], "neither"
        if last["low"] > 0:
            verdict, dominant = "yes", "the role"
        elif last["high"] < 0:
            verdict, dominant = "in part", "the name"
        evidence += f", where {dominant} dominates: rename minus role-swap is {_format_value(last)}"
    baseline_clause = " by more than at layer 0" if minus_unrelated[0]["layer"] == 0 else ""
    evidence += f". It exceeds unrelated variables{baseline_clause} at {sum(is_above)} of {len(is_above)} layers"
    return verdict if any(is_above) else "not shown", evidence


def _assess_clusters(result: ConceptResult) -> _Finding:
    def get_middle_layers(analysis: str, arm: str, scaling: str = "raw") -> list[MetricRow]:
        curve = result.get_curve(analysis, arm, scaling=scaling, metric="silhouette")
        return [row for row in curve if 0.25 <= row["layer"] / max(curve[-1]["layer"], 1) <= 0.75] or curve

    def get_verdict(curve: list[MetricRow]) -> str:
        if any(row["low"] > _MIN_SILHOUETTE for row in curve):
            return "yes"
        return "no" if all(row["high"] < _MIN_SILHOUETTE for row in curve) else _UNDECIDED

    raw, standardized = (get_middle_layers("role-clusters", "roles", scaling) for scaling in _SCALINGS)
    if not raw:
        return _Finding(None, result.get_skip_reason("role-clusters"))
    peak = find_peak(raw)
    shuffled, kmeans, rand_index = (
        find_nearest_layer(result.get_curve("role-clusters", arm, metric=metric), peak["layer"])["value"]
        for arm, metric in (("shuffled", "silhouette"), ("k-means", "silhouette"), ("k-means", "ari"))
    )
    evidence = (
        f"In the middle layers, where the paper's threshold is {_MIN_SILHOUETTE}, the silhouette by role "
        f"({', '.join(peak['classes'])}) reaches {_format_with_layer(peak)} (shuffled roles {shuffled:.2f}; "
        f"k-means {kmeans:.2f}, with an adjusted Rand index of {rand_index:.2f}) and "
        f"{_format_value(find_peak(standardized))} standardized"
    )
    if (first_row := result.get_curve("role-clusters", "roles")[0])["layer"] == 0:
        evidence += f", against {first_row['value']:.2f} from the raw tokens at layer 0"
    if categories := get_middle_layers("category-clusters", "categories"):
        evidence += f". By category it reaches {_format_value(find_peak(categories))}"
    return _build_finding(_merge_verdicts(get_verdict(raw), get_verdict(standardized)), peak, evidence)


def _format_hypothesis(result: ConceptResult, name: str, scaling: str) -> str:
    """Format the verdict and the largest gap. If that gap's bounds do not imply the verdict, add a gap that does."""
    row, key = result.get_hypothesis(name, scaling), HYPOTHESES[name]
    if row["value"] is None:
        return row["flag"]
    text = f"{row['verdict'] or row['flag']}, with a largest gap of {_format_with_layer(row)}"
    bound = {"supported": "low", "undecided": "high"}.get(row["verdict"])
    if bound and row[bound] <= row["margin"]:
        gaps = result.get_curve(key.analysis, key.arm, "gap", scaling)
        text += f" and {_format_with_layer(max(gaps, key=itemgetter(bound)))}"
    return text


def _assess_hypotheses(result: ConceptResult) -> _Finding:
    raw, standardized = ([result.get_hypothesis(name, s)["verdict"] for name in HYPOTHESES] for s in _SCALINGS)
    sentences = []
    for name, raw_verdict, standardized_verdict in zip(HYPOTHESES, raw, standardized, strict=True):
        sentences.append(f"{name.replace('-', ' ').capitalize()}: {_format_hypothesis(result, name, 'raw')}")
        if raw_verdict != standardized_verdict:
            sentences[-1] += f" (standardized: {_format_hypothesis(result, name, 'standardized')})"
    best_layer, first_layer, length, logprob = (
        result.get_curve("correctness-probe", arm)[0]
        for arm in ("best-layer", "residuals", "length", "log-probability")
    )
    sentences.append(
        f"A probe identifies the correct side of a pair with an AUC of {_format_value(best_layer)}, against "
        f"{_format_with_layer(first_layer)}, {_format_value(length)} from length and {_format_value(logprob)} from "
        "log-probability"
    )
    verdicts = (
        "yes" if "supported" in v else "no" if set(v) == {"rejected"} else _UNDECIDED for v in (raw, standardized)
    )
    verdict = f"{_merge_verdicts(*verdicts)}, at a margin of {result.get_hypothesis('binding-failure')['margin']:g}"
    return _Finding(verdict if any(raw) else None, ". ".join(sentences))


def _compare_models(results: list[ConceptResult]) -> str:
    names = [result.model.rpartition("/")[2] for result in results]
    if len(results) < 2:
        return (
            f"{_NO_VERDICT}. This needs two models with at least {MIN_GROUPS} pairs each, and only {names[0]} has "
            "results; add another with --model"
        )
    topics = {"Relations": _assess_relations, "Roles": _assess_roles, "Clusters": _assess_clusters}
    sentences, agreements = [], []
    for topic, assess in (topics | {"Worse when wrong": _assess_hypotheses}).items():
        verdicts = [assess(result).verdict for result in results]
        # An undecided verdict neither agrees nor disagrees with another.
        if len(decided := [verdict for verdict in verdicts if verdict and _UNDECIDED not in verdict]) > 1:
            agreements.append(len(set(decided)) == 1)
        by_model = {"each": verdicts[0]} if len(set(verdicts)) == 1 else dict(zip(names, verdicts, strict=True))
        sentences.append(f"{topic}: {'; '.join(f'{v or _NO_VERDICT} for {name}' for name, v in by_model.items())}")
    for name, result in zip(names, results, strict=True):
        # Raw cosines are not comparable between models, so report each with its `unrelated` baseline.
        rename, unrelated = (result.get_curve("invariance", arm) for arm in ("rename", "unrelated"))
        if rename and unrelated:
            peak = find_peak(rename)
            baseline = f"unrelated variables {find_nearest_layer(unrelated, peak['layer'])['value']:.2f}"
            sentences.append(f"The rename cosine of {name} peaks at {_format_value(peak)} ({baseline})")
    summary = f"{sum(agreements)} of {len(agreements)} verdicts agree"
    if not agreements:
        summary = f"{_NO_VERDICT}, as no question is decided for two models"
    models = " and ".join(f"{name} ({result.pairs} pairs)" for name, result in zip(names, results, strict=True))
    return f"{summary}. This compares {models}. {'. '.join(sentences)}"


def _assess_name_bias(result: ConceptResult) -> _Finding:
    p_value_rows = result.get_curve("name-bias", "all", metric="p-value")
    accuracies = sorted((row for row in result.get_accuracies() if row["value"] is not None), key=itemgetter("value"))
    if not (p_value_rows and accuracies):
        return _Finding(None, result.get_skip_reason("name-bias"))
    worst, best, p_value = accuracies[0], accuracies[-1], p_value_rows[0]["value"]
    evidence = (
        f"Accuracy ranges from {_format_value(worst)} with ({worst['arm']}) to {_format_value(best)} with "
        f"({best['arm']}), p = {p_value:.2g} by permutation"
    )
    verdict = "no bias in behaviour is shown" if p_value > 0.05 else "behaviour is biased"
    curves = [result.get_curve("name-bias", row["arm"], metric="rename-cosine") for row in (worst, best)]
    if not all(curves):
        return _Finding(verdict, f"{evidence}. Comparing their rename cosines needs {MIN_GROUPS} pairs with each")
    layer = find_peak(result.get_curve("invariance", "rename"))["layer"]
    worst, best = (find_nearest_layer(curve, layer) for curve in curves)
    evidence += f". At layer {layer} their rename cosines are {_format_value(worst)} and {_format_value(best)}"
    if p_value <= 0.05 and not get_no_verdict_reason(min(worst["groups"], best["groups"])):
        qualifier = "" if worst["high"] < best["low"] else "not shown to be "
        verdict += f", and the worst names are {qualifier}less invariant than the best"
    return _Finding(verdict, evidence)
