"""The manual's examples run, and its links and options exist."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import typer

from layertap.cli.main import app
from layertap.pipelines.api.study_files import load_study
from layertap.pipelines.config.study import LabelerConfig
from layertap.pipelines.labeling.labeler import Labeler, LabelerInput
from layertap.store import Store

DOCS = Path(__file__).parents[1] / "docs"
PAGES = [
    DOCS.parent / "README.md",
    DOCS.parent / "CHANGELOG.md",
    DOCS.parent / "CONTRIBUTING.md",
    *sorted(DOCS.glob("*.md")),
]


def read_code_blocks(page, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", (DOCS / page).read_text(), re.S)


def read_first_block(page, language):
    return read_code_blocks(page, language)[0]


@pytest.fixture
def use_tiny_model(tiny_model, questions_file, tmp_path, monkeypatch):
    """Change to a directory with the examples' input files. Returns a function that substitutes the tiny model."""
    for name in ("cities", "animals"):
        rows = [(f"{name} {i} is {'ab'[label]}", label, i) for i in range(30) for label in (0, 1)]
        pl.DataFrame(rows, ["statement", "label", "city"], orient="row").write_csv(tmp_path / f"{name}.csv")
    pl.read_csv(questions_file).write_ndjson(tmp_path / "problems.jsonl")
    monkeypatch.chdir(tmp_path)
    return lambda text: re.sub(r"HuggingFaceTB/[\w.-]+", tiny_model, text)


def test_the_readme_probe_example_writes_a_transfer_result_and_a_report(use_tiny_model, run_cli):
    commands = use_tiny_model(read_code_blocks(PAGES[0], "sh")[2]).splitlines()
    assert [run_cli(*shlex.split(line)[1:]).code for line in commands] == [0, 0, 0]
    best_auc = Store.open("runs/truth").results().filter(arm="cities->animals", metric="auc").collect()["value"].max()
    assert best_auc == 1
    assert "cities → animals" in Path("runs/truth/report.html").read_text("utf-8")


def test_the_readme_sampling_example_writes_lens_results(use_tiny_model, run_cli):
    sample_command, *other_commands = use_tiny_model(read_code_blocks(PAGES[0], "sh")[3]).splitlines()
    for line in (f"{sample_command} --max-new-tokens 12", *other_commands):  # The tiny model's context is short.
        assert (process := run_cli(*shlex.split(line)[1:])).code == 0, process.err
    assert len(Store.open("runs/problems").results().filter(analysis="lens").collect())


def test_the_readme_chat_example_trains_a_monitor(use_tiny_model, run_cli):
    rng = np.random.default_rng(0)

    def draw_text(letters):
        return "".join(rng.choice(list(letters), 8))

    for name, labels in {"train": [0, 1] * 30, "test": [0, 1] * 30, "benign": [0] * 120}.items():
        chats = [
            [{"role": "user", "content": draw_text("klmnopqrs")}, {"role": "assistant", "content": draw_text(letters)}]
            for letters in (("abcdef", "defghi")[label] for label in labels)
        ]
        pl.DataFrame({"messages": chats, "label": labels}).write_ndjson(f"{name}.jsonl")
    for line in use_tiny_model(read_code_blocks(PAGES[0], "sh")[4]).splitlines():
        assert (process := run_cli(*shlex.split(line)[1:])).code == 0, process.err
    assert Store.open("runs/chats").results().filter(metric="recall").collect()["value"].item() > 0.5
    assert "ranscripts" in Path("runs/chats/report.html").read_text("utf-8")


def test_the_python_capture_example_returns_probe_results(use_tiny_model):
    exec(use_tiny_model(read_first_block("capturing.md", "python")), namespace := {})
    assert namespace["results"].filter(metric="auc")["value"].max() == 1


def test_the_answer_examples_return_the_documented_values():
    imports, _, *lines = read_first_block("answers.md", "python").splitlines()
    exec(imports, namespace := {})
    for call, comment in (line.split("  # ") for line in lines):
        assert repr(eval(call, namespace)) == comment.split(":")[0]


def test_the_engine_samples_and_captures(capsys):
    exec(read_first_block("engine.md", "python"), namespace := {})
    assert f"[31, {len(namespace['sequences'][0])}, 576]" in capsys.readouterr().out.replace("(", "[").replace(")", "]")


def test_the_custom_probe_example_finds_a_planted_signal(add_planted_dataset, tmp_path, monkeypatch, capsys):
    labels = np.arange(100) % 2
    residuals = np.random.default_rng(0).standard_normal((19, 100, 8)) + labels[:, None]
    columns = {"text": list(map(str, range(100))), "label": labels, "city": np.arange(100) // 2}
    add_planted_dataset(tmp_path / "runs" / "cities", "cities", columns, residuals)
    monkeypatch.chdir(tmp_path)
    exec(read_first_block("probes.md", "python"))
    assert float(re.search(r"value=([\d.]+)", capsys.readouterr().out)[1]) > 0.9


def test_the_labeler_example_labels_multiple_choice_answers(tmp_path):
    (tmp_path / "labeler.py").write_text(read_first_block("relabeling.md", "python"))
    labeler = Labeler.from_config(LabelerConfig(labeler=f"{tmp_path}/labeler.py:label"))
    sample_labels = [
        labeler.label_sample(LabelerInput("id", 0, "", text, False, None, "B"))
        for text in ("Not A but (B).", "C", "Hm")
    ]
    assert [sample_label.label for sample_label in sample_labels] == ["correct", "incorrect", "off_topic"]


def test_the_study_page_has_a_valid_example(tmp_path):
    (tmp_path / "study.yaml").write_text(read_first_block("studies.md", "yaml"))
    assert load_study(tmp_path / "study.yaml", {}).datasets[0].file == tmp_path / "cities.csv"


def test_the_reference_is_current():
    expected = runpy.run_path(str(DOCS / "generate_reference.py"))["generate_reference"]()
    assert (DOCS / "reference.md").read_text("utf-8") == expected, "run: python docs/generate_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.is_file(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_commands_parse(page):
    commands = typer.main.get_command(app).commands
    for line in re.findall(
        r"(?:^|&& )layertap (.*)", "".join(read_code_blocks(page, "sh|bash")).replace("\\\n", ""), re.M
    ):
        name, *arguments = shlex.split(line, comments=True)
        with commands[name].make_context(name, arguments) as context:
            assert context.params
