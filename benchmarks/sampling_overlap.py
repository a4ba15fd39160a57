"""How long a GPU would idle in a real `sample` run, between decode steps and before the capture.

    python benchmarks/sampling_overlap.py tests/pipelines/answers/physics.jsonl

The sampler is a fake that replays real completions. Like the engine, it queues the next step before it yields,
so the device idles only if the caller takes longer than a step. Ray, detokenizing, the built-in labeler, commits and
the driver's work are real.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import polars as pl

from layertap import cluster, pipelines
from layertap.pipelines.stages import model_pipeline
from layertap.pipelines.stages.worker import ModelWorker

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Only its tokenizer and its shape are used.


class SamplingDone(Exception):
    """Ends the run at the capture's first batch, with the measurements."""


def create_worker_class(completions: list[str], max_rows: int, step_seconds: float) -> type[ModelWorker]:
    class FakeSampler:
        def __init__(self, model: Any, max_new_tokens: int, **_: Any) -> None:
            self._model, self._max_new_tokens = model, max_new_tokens
            self._requests: deque[Any] = deque()
            self.add, self.tokens_drawn = self._requests.append, 0

        def steps(self) -> Iterator[Any]:
            from layertap.pipelines.engine import Finished

            model, finished_by_step, row_count = self._model, defaultdict(list), 0
            model.step_end = model.step_end or time.monotonic()
            while self._requests or row_count:
                while self._requests and row_count < max_rows:
                    request = self._requests.popleft()
                    tokens = model.completions[request.seed % len(model.completions)]
                    finished = Finished(request.key, tokens[: self._max_new_tokens], len(tokens) > self._max_new_tokens)
                    finished_by_step[model.step_count + len(finished.tokens)].append(finished)
                    row_count += 1
                model.idle_seconds += max(0, (now := time.monotonic()) - model.step_end)
                time.sleep(max(0, model.step_end - now))
                model.step_end, model.step_count = max(now, model.step_end) + step_seconds, model.step_count + 1
                self.tokens_drawn, model.token_count = self.tokens_drawn + row_count, model.token_count + row_count
                for finished in finished_by_step.pop(model.step_count, ()):
                    row_count -= 1
                    yield finished
                yield None

    class FakeWorker(ModelWorker):
        def load_model(self, placement: cluster.Placement) -> None:
            from transformers import AutoTokenizer

            from layertap.pipelines.stages import sampling_loop

            sampling_loop.Sampler, tokenizer = FakeSampler, AutoTokenizer.from_pretrained(MODEL)
            token_ids = [(*ids, tokenizer.eos_token_id) for ids in tokenizer(completions)["input_ids"]]
            counters = dict.fromkeys(("step_end", "step_count", "token_count", "idle_seconds"), 0)
            self._model: Any = SimpleNamespace(stop_tokens=frozenset(), completions=token_ids, **counters)

        def capture_batches(self, assignment: Any) -> Iterator[Any]:
            busy_seconds, idle_seconds = self._model.step_count * step_seconds, self._model.idle_seconds
            raise SamplingDone(
                {
                    "tokens_per_second": round(self._model.token_count / (busy_seconds + idle_seconds)),
                    "busy_share": round(busy_seconds / (busy_seconds + idle_seconds), 3),
                    "row_occupancy": round(self._model.token_count / self._model.step_count / max_rows, 3),
                    "sampling_seconds": round(busy_seconds + idle_seconds, 1),
                    "seconds_until_capture": round(time.monotonic() - self._model.step_end, 2),
                }
            )

    return FakeWorker


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("completions", type=Path, help="JSON Lines with `completion` and `gold`")
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument("--rows", type=int, default=384, help="of a decode step")
    parser.add_argument("--step-ms", type=float, default=15)
    parser.add_argument("--until-pair", action="store_true")
    options = parser.parse_args()
    records = list(map(json.loads, options.completions.read_text().splitlines()))
    model_pipeline.ModelWorker = create_worker_class(
        [row["completion"] for row in records], options.rows, options.step_ms / 1000
    )
    with tempfile.TemporaryDirectory() as directory:
        prompts = pl.DataFrame(
            {"prompt": [f"Question {i}" for i in range(options.prompts)], "gold": records[0]["gold"]}
        )
        prompts.write_csv(file := f"{directory}/prompts.csv")
        cluster.connect(num_gpus=1)
        settings = {"prompt": "prompt", "gold": "gold", "layers": "0", "until_pair": options.until_pair}
        try:
            pipelines.sample(file, model=MODEL, store=f"{directory}/store", **settings)
        except SamplingDone as done:
            print(json.dumps(done.args[0]))


if __name__ == "__main__":
    main()
