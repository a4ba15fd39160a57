"""Describes the results of the token probe in sentences, for the terminal and the report."""

from collections.abc import Sequence

from ...formatting import Estimate, format_number, join_words, list_distinct
from ...reporting.section import Answer, Finding
from ..base import Result

_VERDICTS = {1: "yes", 0: "not shown", -1: "the reverse"}
_TRANSFER_VERDICTS = {1: "Yes.", 0: "Not reliably.", -1: "No, it inverts."}


def list_dataset_names(result: Result) -> list[str]:
    """Return the result's dataset names. The transfer findings describe the probe trained on the first one."""
    return list_distinct(result.select_rows(analysis="period-mass")["arm"])


def get_split_range(result: Result, arm: str) -> tuple[int, float, float] | None:
    """Return the number of splits of `arm` with their lowest and highest AUC, or None without enough data."""
    lowest, highest = (result.get_estimate("token-probe", arm, metric) for metric in ("split-min", "split-max"))
    return None if lowest.value is None or highest.value is None else (lowest.n or 0, lowest.value, highest.value)


def build_findings(results: Sequence[Result]) -> list[Finding]:
    transfers: dict[str, list[Answer]] = {}
    for result in results:
        train, *tests = list_dataset_names(result)
        for test in tests:
            question = f"Does a probe trained on {train} transfer to {test}?"
            transfers.setdefault(question, []).append(_describe_transfer(result, train, test))
    within_answers = list(map(_describe_within_dataset, results))
    return [
        Finding("Does the next-token distribution show that a statement is false?", within_answers, "within"),
        *(Finding(question, answers, "transfer") for question, answers in transfers.items()),
        Finding("Is a period more likely after a true statement?", list(map(_describe_period_mass, results)), "period"),
    ]


def _format_verdict_per_dataset(estimates: dict[str, Estimate], level: float) -> str:
    datasets: dict[str, list[str]] = {}
    for name, estimate in estimates.items():
        verdict = "unknown" if estimate.value is None else _VERDICTS[estimate.compare_to(level)]
        datasets.setdefault(verdict, []).append(name)
    text = "; ".join(f"{v} for {join_words(names)}" if len(datasets) > 1 else v for v, names in datasets.items())
    return f"{text[0].upper()}{text[1:]}."


def _describe_within_dataset(result: Result) -> Answer:
    names = list_dataset_names(result)
    aucs = {name: result.get_estimate("within-format", f"{name}->{name}") for name in names}
    clauses = (f"{auc} on {name}" + (f" ({auc.n:,} statements)" if auc.n else "") for name, auc in aucs.items())
    evidence = f"The cross-validated AUC is {join_words(clauses)}."
    if shuffled := list_distinct(result.get_estimate("shuffled-control", f"{name}->{name}").value for name in names):
        evidence += f" Shuffled labels give at most {format_number(max(shuffled))}."
    if baselines := list_distinct(result.get_estimate("bag-of-words", f"{name}->{name}").value for name in names):
        evidence += f" A bag of words gives at most {format_number(max(baselines))}."
    return Answer(result.name, _format_verdict_per_dataset(aucs, 0.5), evidence)


def _describe_transfer(result: Result, train: str, test: str) -> Answer:
    arm = f"{train}->{test}"
    auc, gap = result.get_estimate("token-probe", arm), result.get_estimate("token-probe", arm, "transfer-gap")
    if (split_range := get_split_range(result, arm)) is None:
        return Answer(result.name, "Unknown.", f"There is {auc}.")
    split_count, lowest, highest = split_range
    evidence = f"The mean AUC of {split_count} splits is {auc} ({auc.n:,} statements)"
    details = (
        f"The interval includes refitting. Splits range from {format_number(lowest)} to {format_number(highest)}. "
        f"The paper's single split gives {result.get_estimate('token-probe', arm, 'single-split-auc')}."
    )
    if gap.value is not None:
        evidence += f", against {result.get_estimate('token-probe', f'{train}->{train}')} on {train}"
        details = f"The transfer gap is {gap}. {details}"
    if (difference := result.get_estimate("bag-of-words-difference", arm)).value is not None:
        baseline = result.get_estimate("bag-of-words", arm)
        evidence += f". A bag of words gives {baseline}, a paired difference of {difference:+z.3f} on the first split"
    return Answer(result.name, _TRANSFER_VERDICTS[auc.compare_to(0.5)], f"{evidence}.", details)


def _describe_period_mass(result: Result) -> Answer:
    gaps = {name: result.get_estimate("period-mass", name, "gap") for name in list_dataset_names(result)}
    evidence = f"P(period), true minus false, is {join_words(f'{gap} on {name}' for name, gap in gaps.items())}."
    return Answer(result.name, _format_verdict_per_dataset(gaps, 0), evidence)
