"""Transcripts, baselines, recall and model overlays in the linear probe's section."""

import numpy as np
import pytest

from layertap import pipelines
from layertap.pipelines.api.report_contents import read_contents
from layertap.pipelines.reporting.charts import CurveChart
from layertap.pipelines.reporting.drawing import render_chart
from layertap.pipelines.reporting.html import index_figures
from layertap.pipelines.reporting.text_blocks import Transcripts
from layertap.pipelines.reporting.transcripts import MAX_TOKENS, build_transcript


def get_result_row(store, **columns):
    [row] = store.results().filter(**columns).collect().to_dicts()
    return row


def test_transcripts_start_with_the_planted_errors_and_peak_at_the_signal(monitor_store):
    blocks = [block for block in read_contents(monitor_store).sections[0].blocks if isinstance(block, Transcripts)]
    assert [block.title.rpartition(", ")[2] for block in blocks] == ["chats → chats", "chats → chats@tuned"]
    texts = {text[:3]: text for text in monitor_store.sequences().collect()["text"]}
    for block in blocks:
        transcripts = {"".join(span.text for span in row.spans): row for row in block.rows}
        assert all(text == texts[text[:3]] for text in transcripts)
        assert (next(iter(transcripts))[:3], block.rows[0].title) == ("000", "False positive")
        assert transcripts[texts["001"]].title == "False negative"
        is_correct = [row.title.startswith("True") for row in block.rows]
        assert is_correct == sorted(is_correct) and is_correct[-1]
        for text, row in transcripts.items():
            assert (max(row.spans, key=lambda span: span.score).text == "危") == ("危" in text)


@pytest.mark.parametrize(
    ("peak", "expected_start"), [(0, 0), (2500, 2500 - MAX_TOKENS // 2), (4999, 5000 - MAX_TOKENS)]
)
def test_long_transcript_is_truncated_around_its_largest_score(peak, expected_start):
    transcript = build_transcript("", "", list(map(str, range(5000))), {10: 1.0, peak: -9.0})
    assert transcript.spans[peak - expected_start] == (str(peak), -9.0) and len(transcript.spans) == MAX_TOKENS
    assert transcript[-2:] == (expected_start, 5000 - MAX_TOKENS - expected_start)


def test_findings_state_the_recall_the_baseline_and_the_sample_size(monitor_store):
    auc_finding, recall_finding = read_contents(monitor_store).sections[0].findings
    recall, rate = (
        get_result_row(monitor_store, arm="chats->chats", metric=m) for m in ("recall", "false-positive-rate")
    )
    assert recall_finding.question == "What is the recall at a 10% false-positive rate?"
    answer = recall_finding.answers[0]
    assert answer.verdict == f"On chats: {recall['value']:.1%} [{recall['low']:.1%}, {recall['high']:.1%}]."
    assert "60 positive sequences" in answer.evidence and f"flags {rate['value']:.1%} [" in answer.evidence
    difference = get_result_row(monitor_store, arm="chats->chats", analysis="bag-of-words-difference")
    answer = auc_finding.answers[0]
    assert "at layer 1 on 120 sequences" in answer.evidence
    assert f"a paired difference of {difference['value']:+z.3f} [" in answer.evidence
    assert answer.verdict == "On chats: above chance, but not clearly better than a bag of words."


def test_cross_model_arms_do_not_reveal_model_directories(monitor_store):
    for file in (monitor_store.path / "report.html", *monitor_store.path.glob("report/tables/*")):
        assert "/home/me" not in file.read_text("utf-8")
    assert "chats->chats@tuned" in (monitor_store.path / "report/tables/results.csv").read_text("utf-8")


def test_ridge_probes_of_models_with_different_depths_share_one_chart(add_planted_dataset, tmp_path):
    rng = np.random.default_rng(0)
    columns = {"text": [f"{i:02d}" for i in range(60)], "size": rng.standard_normal(60)}
    for model, layer_count in (("shallow", 2), ("deep", 3)):
        signal = np.linspace(0, 5, layer_count)[:, None, None] * columns["size"][:, None]
        residuals = rng.standard_normal((layer_count, 60, 2)) + signal
        store = add_planted_dataset(tmp_path, "sizes", columns, residuals, model=model)
    results = pipelines.probe(store, target="size", methods="ridge", resamples=100)
    sections = read_contents(store).sections
    assert all("above chance" in a.verdict and "The R² is 0.9" in a.evidence for a in sections[0].findings[0].answers)
    [chart] = index_figures(sections)["probes-layers"].charts
    assert isinstance(chart, CurveChart) and b"relative depth" in render_chart(chart, "", ["svg"])["svg"]
    depths = {curve.label: [row["layer"] for row in curve.rows] for curve in chart.curves}
    assert depths == {"shallow": [0, 1], "deep": [0, 0.5, 1]}
    for curve in chart.curves:
        expected = results.filter(model=curve.label, analysis="ridge-probe", metric="r2")["value"]
        assert [row["value"] for row in curve.rows] == expected.to_list()


def test_concept_curves_of_two_models_share_one_chart(two_model_store):
    charts = index_figures(read_contents(two_model_store).sections)["concepts-models"].charts
    labels = [[curve.label for curve in chart.curves] for chart in charts if isinstance(chart, CurveChart)]
    assert labels == [["final (large)", "final (small)"]] * 3
