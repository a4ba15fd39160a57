"""Describes the results of a layer sweep in sentences, for the terminal and the report."""

from collections.abc import Iterable, Sequence

from ...config.linear_probe import LinearProbeConfig
from ...formatting import Estimate, format_number, join_words
from ...reporting.section import Answer, Finding
from ..base import Result
from .headlines import Headline, HeadlineMetric, get_headline_metric, group_headlines

_MAX_DESCRIBED_ARMS = 2


def build_findings(results: Sequence[Result[LinearProbeConfig]], question: str) -> list[Finding]:
    """Return a finding that answers `question` for the first method and, if `config.fpr` is set, one on recall."""
    metric, fpr = get_headline_metric(results[0]), results[0].config.fpr
    transfer_title = "Across datasets and models" if results[0].config.test_model else "Across datasets"
    answers, recall_answers = [], []
    for subject, headlines in group_headlines(results, results[0].settings["methods"][0]).items():
        for title, is_transfer in (("Within a dataset", False), (transfer_title, True)):
            arms = [headline for headline in headlines if (headline.train != headline.test) == is_transfer]
            if sum(arm.score.value is not None for arm in arms) > _MAX_DESCRIBED_ARMS:
                answers.append(Answer(subject, *_summarize_arms(title, arms, metric)))
            else:
                answers += [Answer(subject, *_describe_arm(arm, metric)) for arm in arms]
        recall_answers += [Answer(subject, *_describe_recall(arm)) for arm in headlines if arm.recall != Estimate()]
    findings = [Finding(question, answers, "best")]
    if fpr:
        findings.append(
            Finding(f"What is the recall at a {100 * fpr:g}% false-positive rate?", recall_answers, "recall")
        )
    return findings


def _format_title(arm: Headline) -> str:
    return f"On {arm.test}" if arm.train == arm.test else f"From {arm.train} to {arm.test}"


def _list_unbeaten_baselines(arm: Headline, metric: HeadlineMetric) -> list[str]:
    """Return the baselines that the probe does not significantly exceed. Empty unless the probe is above chance."""
    is_unbeaten = {
        "length": arm.length.value is not None and arm.score.compare_to(arm.length.value) <= 0,
        "a bag of words": arm.difference.value is not None and arm.difference.compare_to(0) <= 0,
    }
    return [name for name in is_unbeaten if is_unbeaten[name] and arm.score.compare_to(metric.chance) > 0]


def _describe_arm(arm: Headline, metric: HeadlineMetric) -> tuple[str, str]:
    if arm.score.value is None:
        return f"{_format_title(arm)}: unknown.", f"There is {arm.score}."
    verdicts = {1: "above chance", 0: "not distinguishable from chance", -1: metric.below_chance_verdict}
    verdict = verdicts[arm.score.compare_to(metric.chance)]
    if baselines := _list_unbeaten_baselines(arm, metric):
        verdict += f", but not clearly better than {' or '.join(baselines)}"
    layer = "" if arm.layer is None else f" at layer {arm.layer}"
    evidence = f"The {metric.label} is {arm.score}{layer} on {arm.score.n:,} {arm.unit}"
    controls = {"shuffled labels give": arm.shuffled.value, "length alone gives": arm.length.value}
    if clauses := [f"{name} {format_number(value)}" for name, value in controls.items() if value is not None]:
        evidence += f"; {join_words(clauses)}"
    if arm.difference.value is not None:
        evidence += f". A bag of words gives {arm.bag_of_words}, a paired difference of {arm.difference:+z.3f}"
    return f"{_format_title(arm)}: {verdict}.", f"{evidence}."


def _summarize_arms(title: str, arms: list[Headline], metric: HeadlineMetric) -> tuple[str, str, str]:
    scored = sorted((arm for arm in arms if arm.score.value is not None), key=lambda arm: arm.score.value or 0)
    signs = [arm.score.compare_to(metric.chance) for arm in scored]
    other_counts = {metric.below_chance_verdict: signs.count(-1), "without enough data": len(arms) - len(scored)}
    counts = [f"{signs.count(1)} of {len(arms)} above chance"]
    counts += [f"{count} {kind}" for kind, count in other_counts.items() if count]
    lowest, highest = (f"{arm.score} ({arm.label})" for arm in (scored[0], scored[-1]))
    evidence, details = f"The {metric.label} runs from {lowest} to {highest}.", []
    if shuffled := _list_values(arm.shuffled for arm in scored):
        evidence += f" Shuffled labels give at most {format_number(max(shuffled))}."
    if baselines := _list_values(arm.bag_of_words for arm in scored):
        win_count = sum(arm.difference.compare_to(0) > 0 for arm in scored)
        evidence += (
            f" A bag of words gives {format_number(min(baselines))} to {format_number(max(baselines))}, and the probe "
            f"clearly beats it in {win_count} of {len(baselines)} paired comparisons."
        )
    if labels := [arm.label for arm in scored if "length" in _list_unbeaten_baselines(arm, metric)]:
        evidence += f" Not clearly better than length alone: {join_words(labels)}."
    if labels := [arm.label for arm in scored if "a bag of words" in _list_unbeaten_baselines(arm, metric)]:
        details.append(f"Not clearly better than a bag of words: {join_words(labels)}.")
    return f"{title}: {join_words(counts)}.", evidence, " ".join(details)


def _list_values(estimates: Iterable[Estimate]) -> list[float]:
    return [estimate.value for estimate in estimates if estimate.value is not None]


def _describe_recall(arm: Headline) -> tuple[str, str]:
    recall, rate = arm.recall, arm.false_positive_rate
    if recall.value is None:
        return f"{_format_title(arm)}: unknown.", f"There is {recall}."
    evidence = f"The recall is measured on {recall.n:,} positive {arm.unit}."
    if rate.value is not None:
        evidence += f" The threshold flags {rate:.1%} of the {rate.n:,} negative {arm.unit}."
    return f"{_format_title(arm)}: {recall:.1%}.", evidence
