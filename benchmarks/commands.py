"""Times every command and its Python call from start to finish, at two sizes, and prints a Markdown table.

Each command runs in a new process. The Python calls follow each other in one program, which starts Ray once.
"""

import argparse
import multiprocessing
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path
from typing import Any, NamedTuple

from peak_memory import track_child_memory

from layertap import pipelines

_FLAG_PREFIXES = {"k": "-k", "methods": "--method="}


class Step(NamedTuple):
    title: str
    arguments: str
    """Positional arguments, separated by spaces."""
    options: dict[str, Any]

    def build_command(self) -> list[str]:
        flags = (f"{_FLAG_PREFIXES.get(key, f'--{key}=')}{value}" for key, value in self.options.items())
        name = self.title.split()[0]
        confirmation = ["--yes"] if name == "drop" else []
        return [sys.executable, "-m", "layertap.cli", name, *self.arguments.split(), *flags, *confirmation]

    def time_call(self) -> float:
        start, options = time.perf_counter(), {key.replace("-", "_"): value for key, value in self.options.items()}
        getattr(pipelines, self.title.split()[0])(*self.arguments.split(), **options)
        return time.perf_counter() - start


def build_steps(model: str) -> list[Step]:
    model_options = {"model": model, "dtype": "float32"}
    capture_options = model_options | {"store": "texts", "text": "statement", "positions": "last"}
    sample_options = model_options | {"prompt": "question", "gold": "gold"}
    chat_options = model_options | {"store": "chats", "text": "messages", "positions": "assistant"}
    steer_options = {"store": "steered", "k": 1, "max-new-tokens": 8, "steer": "probe.safetensors", "steer-scale": 4}
    return [
        Step("init", "error-awareness", {}),
        Step("capture", "statements.csv", capture_options),
        Step("capture again", "statements.csv", capture_options),
        Step("probe", "texts", {"save": "probe.safetensors"}),
        Step("score", "texts", {"probe": "probe.safetensors"}),
        Step("capture --sites", "chats.jsonl", chat_options | {"sites": "residual,mlp_output"}),
        Step("probe --aggregate --fpr", "chats", {"aggregate": "max", "fpr": 0.2, "layers": "2"}),
        Step("probe --method attention", "chats", {"methods": "attention", "layers": "2"}),
        Step("export", "chats exported", {"layers": "2"}),
        Step("sample --steer", "questions.jsonl", sample_options | steer_options),
        Step("sample", "questions.jsonl", sample_options | {"store": "drawn", "k": 4, "max-new-tokens": 32}),
        Step("sample --completions", "answered.jsonl", sample_options | {"store": "pairs", "completions": "answer"}),
        Step("relabel", "pairs", {"tolerance": 0.001}),
        Step("lens", "pairs", {}),
        Step("patch", "pairs", {"layers": "2"}),
        Step("sae", "pairs", {"features": 512}),
        Step("report", "pairs", {}),
        Step("status", "pairs", {}),
        Step("verify", "pairs", {}),
        Step("drop", "pairs", {"dataset": "answered"}),
        Step("run", "study.yaml", model_options | {"store": "study"}),
        Step("annotate", "study", {}),
    ]


def time_commands(steps: list[Step]) -> Iterator[tuple[float, float]]:
    """Yield the seconds of each command, and the peak gigabytes of its largest process."""
    for step in steps:
        with track_child_memory() as peak:
            start = time.perf_counter()
            result = subprocess.run(step.build_command(), capture_output=True, text=True)
            seconds = time.perf_counter() - start
        if result.returncode:
            raise SystemExit(f"{step.title}: {result.stderr}")
        yield seconds, peak()


def time_calls(steps: list[Step]) -> Iterator[float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), warnings.simplefilter, ("ignore",)) as pool:
        yield from pool.map(Step.time_call, steps)


def main() -> None:
    from commands_inputs import write_inputs, write_model  # The program that makes the calls must not have torch yet.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, nargs="+", default=[50, 2000], help="a usual study has 200")
    sizes = parser.parse_args().prompts
    with tempfile.TemporaryDirectory() as root:
        write_model(Path(root, "model"))
        steps, columns = build_steps(f"{root}/model"), {time_commands: [], time_calls: []}
        for prompts in sizes:
            for measure, measured in columns.items():
                with tempfile.TemporaryDirectory() as directory, chdir(directory):
                    write_inputs(Path(), prompts)
                    measured.append(list(measure(steps)))
                print(f"finished {measure.__name__} for {prompts:,} prompts", file=sys.stderr)
    print(
        f"| For {' / '.join(map('{:,}'.format, sizes))} prompts | Command, s | Python call, s | Largest process, GB |"
    )
    print("|---|---|---|---|")
    for index, step in enumerate(steps):
        seconds, gigabytes = zip(*(column[index] for column in columns[time_commands]), strict=True)
        cells = seconds, [column[index] for column in columns[time_calls]], gigabytes
        print(f"| `{step.title}` |", *(" / ".join(f"{x:.1f}" for x in cell) + " |" for cell in cells))


if __name__ == "__main__":
    main()
