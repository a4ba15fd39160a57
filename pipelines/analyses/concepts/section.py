"""The section on the concept probes."""

import re
from collections.abc import Sequence

import polars as pl

from ....store import Store
from ...config.concepts import ConceptsConfig
from ...formatting import Estimate
from ...reporting.section import Answer, Finding, Section, Table
from ..base import Result, list_builtin_datasets
from ..common.model_overlay import build_overlay_figure
from .curves import HYPOTHESES, MIN_PAIRS_FOR_VERDICT
from .figures import SCALING_LINE_STYLES, NamedResults, build_figures
from .questions import answer_questions
from .results import build_comparison_table, split_results

_FIGURE_NAMES = ("relations", "invariance", "clusters", "gaps", None, "names")
"""The figure that shows the evidence for each of the six questions."""
_OVERLAY_CURVES = {
    "relation macro-F1": ("relation-probe", "relations"),
    "rename cosine": ("invariance", "rename"),
    "role silhouette": ("role-clusters", "roles"),
}
_PAPER_TITLE, _PAPER_MAX_GAP = "Concept Probing in Large LLMs", 0.14
_SENTENCE_END, _MAX_VERDICT_LENGTH = re.compile(r"(?<=\.) "), 100


def build_section(results: Sequence[Result[ConceptsConfig]], store: Store) -> Section:
    rows, config = pl.concat([result.rows for result in results], how="diagonal_relaxed"), results[0].config
    named_results = dict(zip((result.name for result in results), split_results(rows), strict=True))
    tokens = "after its two sides diverge" if config.tokens == "diverged" else "except the first"
    description = (
        "Each probe reads the residual stream of a correct and an incorrect completion of the same prompts, at every "
        f"token of a pair {tokens}. Bands resample the prompts, and are simultaneous over the layers of a curve. "
        f"The method follows “{_PAPER_TITLE}”."
    )
    verdicts = _build_verdict_table(named_results, config.margin)
    overlay_metrics = {
        y_label: lambda result, key=key: named_results[result.name].get_curve(*key)
        for y_label, key in _OVERLAY_CURVES.items()
    }
    blocks = [
        verdicts,
        *build_figures(named_results, config.margin),
        build_overlay_figure(results, store, overlay_metrics, "Raw residuals of the correct side."),
        _build_name_table(named_results),
        _build_model_table(rows, list_builtin_datasets(results)),
    ]
    summary = verdicts.select_columns("model", "hypothesis", "verdict", "standardized", "largest gap", "at layer")
    findings = _build_findings(rows, named_results)
    return Section("concepts", "Concepts on correct and incorrect runs", description, blocks, findings, summary)


def _build_findings(rows: pl.DataFrame, results: NamedResults) -> list[Finding]:
    subjects = [f"{r.title} ({r.pairs} pairs)" for r in results.values()] + [r.dataset for r in results.values()]

    def parse_answer(line: str, figure_name: str | None) -> Answer:
        subject = next((subject for subject in subjects if line.startswith(f"{subject}: ")), "")
        text = line.removeprefix(subject).lstrip(":, ")
        sentences = _SENTENCE_END.split(text[:1].upper() + text[1:])
        verdict = sentences.pop(0) if len(sentences) > 1 and len(sentences[0]) <= _MAX_VERDICT_LENGTH else "No verdict."
        # For question 4, the first sentence of evidence covers one of three hypotheses, so it goes in `details`.
        evidence = "" if figure_name == "gaps" else sentences.pop(0)
        return Answer(subject, verdict, evidence, " ".join(sentences))

    return [
        Finding(answer.question, [parse_answer(line, figure_name) for line in answer.lines], figure_name)
        for answer, figure_name in zip(answer_questions(rows), _FIGURE_NAMES, strict=True)
    ]


def _build_verdict_table(results: NamedResults, margin: float) -> Table:
    rows = []
    for name, result in results.items():
        for hypothesis, key in HYPOTHESES.items():
            raw, standardized = (result.get_hypothesis(hypothesis, scaling) for scaling in SCALING_LINE_STYLES)
            upper_bounds = [row["high"] for row in result.get_curve(key.analysis, key.arm, "gap", metric=key.metric)]
            rows.append(
                {"model": name, "hypothesis": hypothesis.replace("-", " "), "verdict": raw["verdict"] or raw["flag"]}
                | {"standardized": standardized["scaling"] and standardized["verdict"]}
                | {"largest gap": Estimate.from_row(raw) if raw["value"] is not None else None}
                | {"at layer": raw["layer"], "upper bound": max(upper_bounds, default=None), "pairs": raw["groups"]}
            )
    note = (
        "Each hypothesis predicts a drop on the incorrect side. It is supported if the band of the gap is above "
        f"{margin:g} at some layer, rejected if it is below at every layer, and otherwise undecided. A verdict needs "
        f"{MIN_PAIRS_FOR_VERDICT} pairs. The paper has no threshold and rejects with gaps of up to {_PAPER_MAX_GAP}"
        f"{', so this rule is stricter' if margin <= _PAPER_MAX_GAP else ''}."
    )
    return Table("verdicts", "Verdicts on the three failure hypotheses", rows, note, is_open=True)


def _build_name_table(results: NamedResults) -> Table:
    rows = [
        {"model": name, "names": r["arm"], "accuracy": Estimate.from_row(r), "samples": r["n"], "prompts": r["groups"]}
        for name, result in results.items()
        for r in result.get_accuracies()
    ]
    return Table("names", "Accuracy by variable names", rows)


def _build_model_table(rows: pl.DataFrame, builtin_datasets: list[str]) -> Table:
    comparison = build_comparison_table(rows)
    comparison = comparison.filter((pl.col("source") != "published") | pl.col("problem").is_in(builtin_datasets))
    note = "Values are measured on raw residuals and, except for the gaps, on the correct side."
    if "published" in comparison["source"]:
        note += f" Published rows were not computed here. They are quoted from “{_PAPER_TITLE}”, whose prompts differ."
    return Table("summary", "Across models", comparison.to_dicts(), note, is_open=True, number_format="z.2f")
