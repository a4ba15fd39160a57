"""The report's text and files, checked against planted signals and the results table."""

import csv
import html
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from PIL import Image

from layertap import pipelines
from layertap.pipelines import Progress
from layertap.pipelines.analyses.concepts.questions import answer_questions
from layertap.pipelines.analyses.runner import read_result
from layertap.pipelines.analyses.token_probe.published import PublishedMetrics
from layertap.pipelines.api.report import refresh_report
from layertap.pipelines.api.report_contents import read_contents
from layertap.pipelines.reporting.charts import BLUE, RED, CurveChart
from layertap.pipelines.reporting.drawing import draw_chart
from layertap.pipelines.reporting.drawing.layout import use_chart_style
from layertap.pipelines.reporting.html import index_figures
from layertap.store import Store, commits

FORMAT_1_STORE = Path(__file__).parents[2] / "store" / "formats" / "1"


def read_page_text(directory):
    page = re.sub(r"<style.*?</style>|<[^>]*>", "", Path(directory, "report.html").read_text("utf-8"), flags=re.S)
    return " ".join(html.unescape(page).split())


def read_findings(store):
    return {f.question: f.answers for section in read_contents(store).sections for f in section.findings}


def read_figures(store):
    return index_figures(read_contents(store).sections)


def get_result_row(store, **columns):
    [row] = store.results().filter(**columns).collect().to_dicts()
    return row


def format_row(row):
    return f"{row['value']:.3f} [{row['low']:.3f}, {row['high']:.3f}]"


def copy_store(store, tmp_path):
    return Store.open(shutil.copytree(store.path, tmp_path / "copy"))


def test_findings_come_first_and_match_the_planted_signal(statement_store):
    findings = read_page_text(statement_store.path).partition("Brackets show")[0]
    assert "statement is false? Figure 1 Yes for arithmetic and capitals; not shown for hard_capitals." in findings
    assert "transfer to capitals? Figure 2 No, it inverts." in findings
    assert "transfer to hard_capitals? Figure 2 Not reliably." in findings
    assert "Yes for arithmetic; the reverse for capitals; not shown for hard_capitals." in findings
    for analysis, arm in (("token-probe", "arithmetic->capitals"), ("within-format", "capitals->capitals")):
        assert format_row(get_result_row(statement_store, analysis=analysis, arm=arm, metric="auc")) in findings
    single_split = get_result_row(statement_store, arm="arithmetic->capitals", metric="single-split-auc")
    assert f"The paper's single split gives {format_row(single_split)}." in findings
    lowest_row = (
        statement_store.results().filter(analysis="best-layer", metric="auc").sort("value").collect().row(0, named=True)
    )
    assert f"The AUC runs from {format_row(lowest_row)} ({lowest_row['arm'].replace('->', ' → ')})" in findings


def test_published_values_are_credited_and_shown_only_for_builtin_datasets(statement_store):
    transfer = read_figures(statement_store)["token-probe-transfer"]
    bars = {chart.title: [(bar.estimate.value, bar.is_published) for bar in chart.bars] for chart in transfer.charts}
    auc = get_result_row(statement_store, analysis="token-probe", arm="arithmetic->capitals", metric="auc")["value"]
    assert bars["arithmetic → capitals"] == [(auc, False), (0.649, True), (0.982, True)]
    assert [published for _, published in bars["arithmetic → hard_capitals"]] == [False]
    assert "not computed here" in transfer.caption and "Is Model-Dependent" in transfer.caption


def test_histogram_scores_reproduce_the_single_split_auc(statement_store):
    [chart] = read_figures(statement_store)["token-probe-scores"].charts
    _, true_scores, false_scores = chart.rows[1]
    auc = (true_scores[:, None] > false_scores).mean() + (true_scores[:, None] == false_scores).mean() / 2
    assert auc == pytest.approx(
        get_result_row(statement_store, analysis="token-probe", arm="arithmetic->capitals", metric="single-split-auc")[
            "value"
        ]
    )


def test_heat_map_rows_are_the_training_datasets(statement_store):
    [chart] = read_figures(statement_store)["probes-best"].charts
    with use_chart_style("test"):
        [axes] = draw_chart(chart).axes
    train_names, test_names = (
        [label.get_text() for label in axis.get_ticklabels()] for axis in (axes.yaxis, axes.xaxis)
    )
    assert (axes.get_ylabel(), len(axes.texts)) == ("trained on", 9)
    for cell in axes.texts:
        test, train = cell.get_position()
        value = get_result_row(
            statement_store, analysis="best-layer", metric="auc", arm=f"{train_names[train]}->{test_names[test]}"
        )["value"]
        assert cell.get_text() == f"{value:.2f}"


def test_curves_and_bands_match_the_result_rows_of_their_side(concept_store):
    [chart] = read_figures(concept_store)["concepts-relations"].charts
    with use_chart_style("test"):
        [axes] = draw_chart(chart).axes
    bands = [np.unique(band.get_paths()[0].vertices[:, 1]).tolist() for band in axes.collections]
    for side, color in (("correct", BLUE), ("incorrect", RED)):
        rows = concept_store.results().filter(arm="relations", side=side).sort("layer").collect()
        [line] = [line for line in axes.lines if line.get_color() == color]
        assert np.asarray(line.get_xydata()).tolist() == [list(row) for row in rows.select("layer", "value").rows()]
        assert sorted({*rows["low"], *rows["high"]}) in bands


def test_concept_report_starts_with_six_answers_and_exports_the_verdicts(concept_store):
    findings, expected = read_findings(concept_store), answer_questions(concept_store.results().collect())
    assert list(findings)[:6] == [answer.question for answer in expected]
    [answer] = findings["Is the representation worse when the answer is wrong?"]
    assert (answer.subject, answer.verdict) == ("planted, farmer (100 pairs)", "Yes, at a margin of 0.05.")
    assert expected[3].lines[0].endswith(answer.details) and "Binding failure: supported" in answer.details
    verdicts = pl.read_csv(concept_store.path / "report" / "tables" / "concepts-verdicts.csv")
    assert verdicts["verdict"].to_list() == ["supported"] * 3
    gap = get_result_row(concept_store, analysis="hypothesis", arm="relation-collapse")
    assert verdicts.select("largest gap", "largest gap: low").row(2) == (gap["value"], gap["low"])


def test_published_concept_rows_are_shown_only_for_builtin_problems(concept_store, two_model_store):
    def list_sources(store):
        return [row["source"] for row in read_contents(store).sections[0].blocks[-1].rows]

    assert list_sources(concept_store) == ["this store", *["published"] * 3]
    assert list_sources(two_model_store) == ["this store"] * 2


def test_models_are_disambiguated_without_paths_and_few_pairs_get_no_verdict(two_model_store, tmp_path):
    pipelines.report(two_model_store, out=tmp_path / "report.html")
    assert "/home/me" not in (tmp_path / "report.html").read_text("utf-8")
    contents = read_contents(two_model_store)
    assert contents.notices == ["In farmer, the models differ in max_new_tokens, so they are not directly comparable."]
    subjects = [answer.subject for answer in contents.sections[0].findings[3].answers]
    assert subjects == ["final (large), farmer (40 pairs)", "final (small), farmer (20 pairs)"]
    verdicts = [row["verdict"] for row in contents.sections[0].blocks[0].rows]
    assert verdicts == ["supported"] * 3 + ["no verdict: 20 pairs, fewer than 30"] * 3


def test_a_setting_that_only_the_second_model_has_is_reported_as_a_difference(two_model_store, tmp_path):
    store = copy_store(two_model_store, tmp_path)
    dataset = store.list_datasets()[1]
    sampling = replace(dataset.sampling, stop=["END"])
    framing = replace(dataset.framing, prefill="So")
    commits.add_dataset(store, replace(dataset, sampling=sampling, framing=framing), store.read_inputs(dataset))
    assert "the models differ in prefill, max_new_tokens and stop" in read_contents(store).notices[-1]


def test_lens_finding_links_to_the_takeover_figure(completion_store, monkeypatch):
    details = Store.details
    is_taken_over = pl.col("layer") >= pl.when(arm="correct").then(1).otherwise(2)

    def read_planted_details(*arguments):
        table = details(*arguments)
        return table.with_columns(taken_over=is_taken_over) if "taken_over" in table else table

    monkeypatch.setattr(Store, "details", read_planted_details)
    sections = read_contents(completion_store).sections
    takeover_chart, _ = index_figures(sections)[f"lens-{sections[0].findings[0].figure_name}"].charts
    assert isinstance(takeover_chart, CurveChart)
    shares = {curve.label: {row["layer"]: row["value"] for row in curve.rows} for curve in takeover_chart.curves[:2]}
    assert shares == {"correct runs": {0: 0, 1: 1, 2: 1}, "incorrect runs": {0: 0, 1: 0, 2: 1}}


def test_imported_completions_are_not_attributed_to_the_model(completion_store, concept_store):
    assert ["were imported" in read_page_text(store.path) for store in (completion_store, concept_store)] == [
        True,
        False,
    ]


def test_token_probe_on_user_files_has_no_published_values(statement_store):
    result = read_result(
        statement_store, statement_store.results().filter(analysis="token-probe").collect()["result"][0]
    )
    assert not PublishedMetrics([replace(result, datasets=result.datasets[2:])]).build_table().rows


def test_pairs_show_token_roles_and_where_they_diverge(concept_store):
    [pairs] = next(section for section in read_contents(concept_store).sections if section.name == "pairs").blocks
    assert (len(pairs.rows), pairs.note) == (3, "3 of 100 pairs")
    correct, incorrect = pairs.rows[0].completions
    assert [span.text for span in correct.shared_spans] == [span.text for span in incorrect.shared_spans] == [" Well"]
    assert correct.spans[0].text.startswith(" Then:") and incorrect.spans[0].text.startswith(" Now:")
    roles = {(span.text, span.role) for span in correct.spans if span.role}
    assert roles == {("x", "length"), ("y", "width"), ("A", "area"), ("P", "param")}
    assert {span.text for span in incorrect.spans if span.relation == "bound"} == {">"}


def test_fixture_stores_cover_every_figure(statement_store, concept_store, completion_store):
    figure_ids = [list(read_figures(store)) for store in (statement_store, concept_store, completion_store)]
    assert figure_ids[0] == [
        *(f"token-probe-{name}" for name in ("within", "transfer", "matrix", "scores", "period")),
        *(f"probes-{name}" for name in ("best", "layers", "cosines")),
    ]
    concepts = ("gaps", "relations", "invariance", "clusters", "correctness", "names")
    assert figure_ids[1] == [*(f"concepts-{name}" for name in concepts), "labels-shares"]
    assert figure_ids[2] == [
        "lens-takeover", "lens-final", "lens-first", "patch-layers", "sae-quality", "sae-differences", "labels-shares",
    ]  # fmt: skip


@pytest.mark.parametrize("name", ["statement_store", "concept_store", "completion_store"])
def test_every_panel_and_table_is_also_a_file_and_no_local_path_is_shown(name, request):
    store = request.getfixturevalue(name)
    page, directory = (store.path / "report.html").read_text("utf-8"), store.path / "report"
    svg_files = list(directory.glob("figures/*.svg"))
    assert len(svg_files) == page.count("panel narrow")
    for svg_file in svg_files:
        assert ElementTree.parse(svg_file).getroot().tag.endswith("svg")
        with Image.open(svg_file.with_suffix(".png")) as image:
            assert image.width > 800 and image.convert("L").getextrema()[0] < 64
    assert {file.stem for file in directory.glob("tables/*.csv")} == {
        *re.findall(r'id="([\w-]+)-table"', page),
        "results",
    }
    csv_rows = pl.read_csv(directory / "tables" / "results.csv", infer_schema_length=None)
    assert csv_rows["value"].to_list() == store.results().collect()["value"].to_list()
    for text in (page, *(file.read_text("utf-8") for file in directory.glob("tables/*"))):
        assert str(store.path.parent) not in text and "pytest-" not in text


def test_csv_tables_escape_spreadsheet_formulas(statement_store):
    with open(statement_store.path / "report" / "tables" / "token-probe-worst.csv", encoding="utf-8") as file:
        assert {row["statement"][:2] for row in csv.DictReader(file)} == {"'="}


def test_a_stale_result_is_named_and_its_figures_are_removed(concept_store, tmp_path):
    store = copy_store(concept_store, tmp_path)
    (user_file := store.path / "report" / "figures" / "custom.svg").write_text("")
    with pytest.warns(UserWarning):
        pipelines.relabel(store, regex=r"(\d+)")
    assert refresh_report(store, Progress()) == f"{store.path}/report.html"
    assert "stale results are omitted" in read_page_text(store.path) and "failure" not in read_page_text(store.path)
    assert user_file.exists() and not list(store.path.glob("report/*/concepts-*"))


def test_results_remain_after_activations_are_dropped(concept_store, tmp_path):
    pipelines.drop(store := copy_store(concept_store, tmp_path), dataset="farmer")
    assert "since been dropped" in read_contents(store).notices[0]
    assert read_findings(store) == read_findings(concept_store)


def test_probes_with_different_settings_get_separate_sections(add_planted_dataset, tmp_path):
    classes, rng = np.arange(90) % 3, np.random.default_rng(0)
    columns = {
        "text": [f"{i:02d}" for i in range(90)],
        "kind": np.array(["a", "b", "c"])[classes],
        "tens": np.arange(90) // 2,
    }
    store = add_planted_dataset(
        tmp_path / "store", "texts", columns, rng.standard_normal((1, 90, 3)) + 3 * np.eye(3)[classes]
    )
    pipelines.report(store)
    assert "has no current result" in read_page_text(store.path)
    rows = pipelines.probe(store, target="kind", resamples=100)
    pipelines.probe(store, target="kind", resamples=100, group="tens")
    pipelines.report(store)
    auc = rows.filter(analysis="linear-probe", metric="auc").row(0, named=True)
    expected = (
        f"Can “kind” be read from the residual stream? Figure 1 On texts: above chance. The AUC is {format_row(auc)}"
    )
    assert expected in read_page_text(store.path) and "residual stream? (group=tens) Figure 2" in read_page_text(
        store.path
    )


def test_a_target_that_spells_yes_in_several_ways_has_two_classes(add_planted_dataset, tmp_path):
    columns = {"text": [f"{i:02d}" for i in range(40)], "true": ["Yes", "no", "yes ", "NO"] * 10}
    residuals = np.random.default_rng(0).standard_normal((1, 40, 2)) + 9 * (np.arange(40) % 2)[:, None]
    store = add_planted_dataset(tmp_path, "texts", columns, residuals)
    pipelines.probe(store, target="true", resamples=100)
    assert "Classes: 0 and 1." in read_contents(store).sections[0].description
    assert get_result_row(store, analysis="linear-probe", metric="auc")["value"] == 1


def test_current_report_is_not_rewritten_and_matplotlib_is_not_imported(completion_store):
    modified_at = (completion_store.path / "report.html").stat().st_mtime_ns
    script = (
        "import sys; from layertap.store import Store; from layertap.pipelines.api import report;"
        "print(report.refresh_report(Store.open(sys.argv[1]), None), 'matplotlib' in sys.modules)"
    )
    output = subprocess.run(
        [sys.executable, "-c", script, completion_store.path], capture_output=True, text=True
    ).stdout
    assert output == f"{completion_store.path}/report.html False\n"
    assert (completion_store.path / "report.html").stat().st_mtime_ns == modified_at


def test_a_report_that_cannot_be_written_does_not_fail_a_run(tmp_path):
    store = copy_store(Store.open(FORMAT_1_STORE), tmp_path)
    (store.path / "report").write_text("")
    with pytest.warns(UserWarning, match="the results are stored, but the report was not updated"):
        assert refresh_report(store, Progress()) is None


def test_report_command_reads_a_read_only_format_1_store_without_modifying_it(run_cli, read_files, tmp_path):
    store = copy_store(Store.open(FORMAT_1_STORE), tmp_path)
    (store.path / "log").chmod(0o555)
    files_before, failure = read_files(store.path), run_cli("report", store.path)
    assert failure.code == 1 and failure.err.count("\n") == 1 and "add --out DIRECTORY" in failure.err
    output = run_cli("report", store.path, "--out", tmp_path / "output", "--json")
    assert json.loads(output.out) == {"report": str(tmp_path / "output" / "report.html")}
    assert "Matched pairs" in read_page_text(tmp_path / "output") and list(tmp_path.glob("output/report/figures/*.png"))
    assert run_cli("report", store.path, "--out", tmp_path / "page-only" / "page.html").code == 0
    assert list(read_files(tmp_path / "page-only")) == ["page.html"] and read_files(store.path) == files_before
    process = run_cli("report", tmp_path / "none")
    assert process.code == 1 and process.err.count("\n") == 1 and "is not a layertap store" in process.err
