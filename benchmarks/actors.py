"""How busy many actors stay, and the driver's memory, in a real `capture` whose model only sleeps.

    python benchmarks/actors.py

Everything but the forward pass is real: planning, Ray, the workers' writes and their commits. The GPUs are logical
ones. Each actor is a process of about 100 MB. Busy is the share of the actors' time, from when the last has started
until the capture stage ends, that they spent in the model.
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import polars as pl
import psutil

from layertap import cluster, pipelines
from layertap.pipelines.progress import ProgressCallback
from layertap.pipelines.stages import model_pipeline
from layertap.pipelines.stages.capture_planning import CaptureAssignment
from layertap.pipelines.stages.worker import ModelWorker

MODEL, WIDTH = "openai-community/gpt2", 768  # Only its tokenizer and its shape are used.
TEXTS_PER_BATCH, WORDS = 4, 32


def create_worker_class(directory: Path, actors: int, seconds: float) -> type[ModelWorker]:
    class SleepingWorker(ModelWorker):
        def load_model(self, placement: cluster.Placement) -> None:
            # On a few cores the processes start one after another, where on a cluster they would start at once.
            self._log = Path(tempfile.mkstemp(dir=directory)[1])
            while len(list(directory.iterdir())) < actors:
                time.sleep(0.2)

        def capture_batches(self, assignment: CaptureAssignment) -> Iterator[Any]:
            for start in range(0, len(assignment), TEXTS_PER_BATCH):
                part, start_time = assignment.slice(start, start + TEXTS_PER_BATCH), time.time()
                rng = random.Random(part.sequences["tokens_key"][0])
                time.sleep(seconds * len(part) / TEXTS_PER_BATCH * rng.uniform(0.7, 1.3))
                with open(self._log, "a") as log:
                    print(start_time, time.time(), file=log)
                row_count = part.get_lengths().sum()
                shape, top_shape = (len(part.site_layers), row_count, WIDTH), (row_count, part.top_k)
                yield SimpleNamespace(
                    indices=list(range(start, start + len(part))),
                    residuals=np.random.default_rng(start).random(shape, np.float32),
                    top_ids=np.zeros(top_shape, np.int32),
                    top_logits=np.zeros(top_shape, np.float32),
                    logsumexp=np.zeros(row_count, np.float32),
                    next_logprob=np.zeros(row_count, np.float32),
                )

    return SleepingWorker


class MemoryMonitor(pipelines.Progress):
    """Records the driver's memory as each tenth of the capture is done, and when the stage ends."""

    def __init__(self) -> None:
        self.megabytes: dict[int, int] = {}
        self.end_time = 0.0

    @contextmanager
    def stage(self, title: str, total: int | None = None) -> Generator[ProgressCallback]:
        done = 0

        def advance(steps: int, tokens: int) -> None:
            nonlocal done
            done += steps
            if total and (tenth := 10 * done // total) not in self.megabytes:
                self.megabytes[tenth] = round(psutil.Process().memory_info().rss / 1e6)

        yield advance
        self.end_time = time.time()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--actors", type=int, default=64)
    parser.add_argument("--batches", type=int, default=120, help="for each actor")
    parser.add_argument("--seconds", type=float, default=0.5, help="that a batch takes, give or take 30%%")
    parser.add_argument("--layers", default="0", help="to keep, of 0 to 12")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch_directory:
        (logs := Path(scratch_directory, "logs")).mkdir()
        count = options.actors * options.batches * TEXTS_PER_BATCH
        pl.DataFrame({"text": [f"{i}{' word' * WORDS}" for i in range(count)]}).write_csv(
            file := f"{scratch_directory}/t.csv"
        )
        model_pipeline.ModelWorker, monitor = (
            create_worker_class(logs, options.actors, options.seconds),
            MemoryMonitor(),
        )
        cluster.connect(num_gpus=options.actors)
        settings = {"layers": options.layers, "top_k": 1, "dtype": "float32", "progress": monitor}
        result = pipelines.capture(file, text="text", model=MODEL, store=f"{scratch_directory}/store", **settings)
        status = result.status.row(0, named=True)
        assert (status["captured"], status["lacking"]) == (count, 0)
        actor_intervals = [np.loadtxt(log, ndmin=2) for log in logs.iterdir()]
        assert len(actor_intervals) == options.actors, "an actor was replaced"
    intervals = np.concatenate(actor_intervals)
    seconds = monitor.end_time - intervals.min()
    idle = {
        "before_first_batch": np.mean([values.min() - intervals.min() for values in actor_intervals]),
        "between_batches": np.mean([(values[1:, 0] - values[:-1, 1]).sum() for values in actor_intervals]),
        "after_last_batch": np.mean([monitor.end_time - values.max() for values in actor_intervals]),
    }
    metrics = {
        "actors": options.actors,
        "seconds": round(seconds, 1),
        "busy": round(np.diff(intervals).sum() / seconds / options.actors, 3),
        "idle": {when: round(values / seconds, 3) for when, values in idle.items()},
        "tokens": status["tokens"],
        "stored_gb": round(status["bytes"] / 1e9, 2),
        "driver_mb_by_tenth": list(monitor.megabytes.values()),
    }
    print(json.dumps(metrics))


if __name__ == "__main__":
    main()
