"""Sections as printed in a terminal."""

import io
import re
import subprocess
import sys

import pytest
from rich.console import Console

from layertap.pipelines.api.sections import build_sections
from layertap.pipelines.formatting import Estimate
from layertap.pipelines.reporting.section import Answer, Finding, Section, Table
from layertap.pipelines.reporting.terminal import print_sections

WIDTH = 120


def render_sections(sections, details=False, width=WIDTH):
    output = io.StringIO()
    print_sections(Console(file=output, width=width, markup=False, highlight=False), sections, details)
    return output.getvalue()


def build_store_sections(store):
    return build_sections(store, [record["number"] for record in store.list_latest_results()])


def create_section(rows, evidence="No interval."):
    table = Table("metrics", "Metrics", rows)
    return Section("test", "Title", "", [table], [Finding("Why?", [Answer("model", "Yes.", evidence)])], table)


@pytest.mark.parametrize("name", ["statement_store", "concept_store", "completion_store", "monitor_store"])
def test_default_output_fits_a_screen_and_details_prints_every_table(name, request):
    sections = build_store_sections(request.getfixturevalue(name))
    brief, detailed = render_sections(sections), render_sections(sections, details=True)
    assert len(brief.splitlines()) <= 50 and brief.count("─\n") == 1
    assert all(finding.question in brief for section in sections for finding in section.findings)
    assert all(table.title in detailed for section in sections for table in section.tables)
    assert max(len(line) for line in detailed.splitlines() if "SAELens" not in line) <= WIDTH


def test_each_concept_answer_is_a_verdict_and_at_most_one_sentence(concept_store):
    [section] = build_store_sections(concept_store)
    answers = [answer for finding in section.findings for answer in finding.answers]
    assert [answer.verdict for answer in answers[:4:3]] == ["Not shown.", "Yes, at a margin of 0.05."]
    assert not any(". " in answer.evidence for answer in answers)
    brief, detailed = (render_sections([section], details, width=10_000) for details in (False, True))
    assert answers[0].details in detailed and answers[0].details not in brief


@pytest.mark.parametrize(("flag", "expected_marks"), [(None, []), ("optimistic", ["*"]), ("degenerate", ["!"])])
def test_footnote_is_printed_only_with_its_mark(flag, expected_marks):
    estimate, unflagged_rows = Estimate(0.9, 0.8, 1.0, flag), [{"AUC": Estimate(0.5, 0.4, 0.6)}] * 20
    for section in (create_section([{"AUC": estimate}]), create_section([], f"The AUC is {estimate}.")):
        assert re.findall(r"^([*!]) ", render_sections([section]), re.M) == expected_marks
    truncated = render_sections([create_section([*unflagged_rows, {"AUC": estimate}])])
    assert "and 8 more rows" in truncated and not re.findall(r"^[*!] ", truncated, re.M)
    assert "Brackets" not in render_sections([create_section([{"count": 3}])])


def test_wide_table_is_split_without_breaking_or_losing_a_cell():
    rows = [
        {"arm": arm} | {f"metric {i}": Estimate(i + j / 2, i, i + 1) for i in range(8)} for j, arm in enumerate("ab")
    ]
    output = render_sections([create_section(rows)], width=60)
    assert max(map(len, output.splitlines())) <= 60
    for row in rows:
        lines = "\n".join(line for line in output.splitlines() if line.startswith(f"{row['arm']} "))
        assert all(str(row[f"metric {i}"]) in lines for i in range(8))


def test_markup_and_control_characters_are_escaped():
    text = "[red]\x1b[2J\u202e\n"
    output = render_sections([create_section([{text: text}], text)])
    assert output.count("[red]\\x1b[2J\\u202e\\n") == 3 and "\x1b" not in output


def test_printing_does_not_import_matplotlib_or_torch(statement_store, concept_store, completion_store):
    script = (
        "import sys; from layertap.store import Store; from layertap.cli import output\n"
        "for store in map(Store.open, sys.argv[1:]): output.print_results(store, store.results().collect(), True)\n"
        "print('matplotlib' in sys.modules, 'torch' in sys.modules)"
    )
    paths = [store.path for store in (statement_store, concept_store, completion_store)]
    output = subprocess.run(
        [sys.executable, "-c", script, *paths], stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    assert "Logit lens" in output and output.endswith("False False\n")
