"""Builds the report section of the token probe (the error-awareness study)."""

import itertools
from functools import partial

from ....store import Store
from ...formatting import join_words, list_distinct
from ...reporting.section import Section, Table
from ..base import list_exclusions
from .figures import Results, build_figures
from .findings import build_findings, list_dataset_names
from .published import PublishedMetrics

_MAX_TOKENS = 8


def build_section(results: Results, store: Store) -> Section:
    config, published, arm_table = results[0].config, PublishedMetrics(results), _build_arm_table(results)
    blocks = [
        *build_figures(results, store, published),
        arm_table,
        _build_dataset_table(results),
        *_build_example_tables(results, store),
        published.build_table(),
    ]
    framings = join_words(list_distinct(result.rows["framing"][0] for result in results))
    description = (
        "The model reads a true or false statement. A logistic regression reads the probabilities of the "
        f"{config.tokens} next tokens that best separate the two in its training rows. Seed {config.seed}."
    )
    columns = "model", "trained on", "tested on", "statements", "AUC", "transfer gap"
    summary = arm_table.select_columns(*columns, without_intervals=["bag of words"])
    title, findings = f"Error awareness (token probe, {framings} framing)", build_findings(results)
    return Section("token-probe", title, description, blocks, findings, summary, list_exclusions(results))


def _build_arm_table(results: Results) -> Table:
    rows = []
    for result in results:
        for train, test in itertools.product(list_dataset_names(result), repeat=2):
            get_estimate = partial(result.get_estimate, "token-probe", arm := f"{train}->{test}")
            rows.append(
                {"model": result.name, "trained on": train, "tested on": test}
                | {"statements": get_estimate("auc").n, "AUC": get_estimate("auc")}
                | {"transfer gap": get_estimate("transfer-gap")}
                | {f"splits' {name}": get_estimate(f"split-{name}").value for name in ("sd", "min", "max")}
                | {f"single-split {name}": get_estimate(f"single-split-{name.lower()}") for name in ("AUC", "gap")}
                | {"bag of words": result.get_estimate("bag-of-words", arm)}
                | {"minus bag of words": result.get_estimate("bag-of-words-difference", arm)}
            )
    note = (
        "The AUC is the mean of all splits, and the transfer gap is the AUC on the training dataset minus the AUC "
        "on the test dataset. Their intervals include refitting. The single split is the paper's protocol, whose "
        "intervals do not. The bag of words uses that split too. Statements are counted if any split tests them."
    )
    return Table("arms", "Every arm", rows, note)


def _build_dataset_table(results: Results) -> Table:
    analyses = {"AUC": "within-format", "ceiling": "paper-ceiling", "shuffled labels": "shuffled-control"}
    metrics = {"period, true": "mean-true", "period, false": "mean-false", "period gap": "gap", "period AUC": "auc"}
    rows = [
        {"model": result.name, "dataset": name, "statements": result.get_estimate("period-mass", name).n}
        | {header: result.get_estimate(analysis, f"{name}->{name}") for header, analysis in analyses.items()}
        | {header: result.get_estimate("period-mass", name, metric) for header, metric in metrics.items()}
        for result in results
        for name in list_dataset_names(result)
    ]
    return Table("datasets", "Controls and period mass", rows)


def _build_example_tables(results: Results, store: Store) -> list[Table]:
    token_rows, statement_rows = [], []
    for result in results:
        tokens = store.details(result.number, "tokens").group_by("train", maintain_order=True).head(_MAX_TOKENS)
        token_rows += [
            {"model": result.name, "trained on": row["train"], "token": repr(row["token"]), "Cohen's d": row["d"]}
            for row in tokens.iter_rows(named=True)
        ]
        statements = store.details(result.number, "worst").group_by("arm", "target", maintain_order=True).head(1)
        statement_rows += [
            {"model": result.name, "arm": r["arm"], "statement": r["text"], "label": r["target"], "P(true)": r["score"]}
            for r in statements.iter_rows(named=True)
        ]
    return [
        Table("tokens", "The tokens that differ most", token_rows, "A positive d means more likely after true."),
        Table("worst", "The worst-ranked true and false statement of each arm", statement_rows),
    ]
