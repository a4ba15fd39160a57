"""How close a capture comes to the rate of its slowest stage: the model, compression or storage.

    python benchmarks/write_pipeline.py disk 150:300 250:250 800:200 inf:inf
    python benchmarks/write_pipeline.py s3 70:140 90:90 400:80

Each case is MODEL_RATE:STORAGE_RATE, in MB/s of uncompressed residuals; `inf` sets no limit, and the storage's own
rate is then measured. The model is a fake that sleeps and then yields real bfloat16 residuals. The Ray actor, its
assignments, compression, writes and commits are real. A limited disk delays each fsync until a device of that rate
would have written the file. S3 is the tests' SeaweedFS on loopback, in a separate network namespace, with 30 ms
added to each request and the same limit.
"""

import argparse
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import polars as pl

from layertap import cluster
from layertap.pipelines import Progress
from layertap.pipelines.stages.capture_planning import CaptureAssignment
from layertap.pipelines.stages.worker import ModelWorker, WorkerEvent
from layertap.store import Store
from layertap.store.compression import BLOCK_BYTES
from layertap.store.shards import CHUNK_BYTES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQUENCE_TOKENS, TOP_K, ASSIGNMENT_COUNT = 512, 20, 3
S3_LATENCY_SECONDS = 0.03
ROOT = Path(__file__).resolve().parents[1]


def compute_residuals() -> np.ndarray:
    """The bfloat16 bits [layers, SEQUENCE_TOKENS, width] of the README's first tokens."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    token_ids = AutoTokenizer.from_pretrained(MODEL)((ROOT / "README.md").read_text())["input_ids"][:SEQUENCE_TOKENS]
    with torch.inference_mode():
        output = AutoModel.from_pretrained(MODEL, dtype="bfloat16")(
            torch.tensor([token_ids]), output_hidden_states=True
        )
    return torch.cat(output.hidden_states).view(torch.uint16).numpy()


class RateLimiter:
    """A device that serves transfers one after another."""

    def __init__(self, bytes_per_second: float) -> None:
        self._bytes_per_second, self._lock, self._idle_at = bytes_per_second, threading.Lock(), 0.0

    def reserve_bytes(self, byte_count: int) -> float:
        """Return the `time.monotonic()` at which the transfer ends."""
        with self._lock:
            self._idle_at = max(self._idle_at, time.monotonic()) + byte_count / self._bytes_per_second
            return self._idle_at


def sleep_until(deadline: float) -> None:
    time.sleep(max(0, deadline - time.monotonic()))


class FakeWorker(ModelWorker):
    def __init__(self, store: Any, placement: cluster.Placement, residuals_file: Path, batch_bytes: float) -> None:
        residuals = np.load(residuals_file)
        self._batch_sequences = max(1, round(batch_bytes / residuals.nbytes))
        self._residuals = np.tile(residuals, (1, self._batch_sequences, 1))  # Chunks are compressed independently.
        self._real_fsync = os.fsync
        record: Any = SimpleNamespace(weights="fake", dtype="bfloat16")
        super().__init__(store, record, None, placement, commit_seconds=30)

    def load_model(self, placement: cluster.Placement) -> None:
        pass

    def set_rates(self, rates: tuple[float, float]) -> list[None]:
        self._model_rate, limiter = rates[0], RateLimiter(rates[1])

        def fsync(descriptor: Any) -> None:
            deadline = limiter.reserve_bytes(os.fstat(descriptor).st_size)
            self._real_fsync(descriptor)
            sleep_until(deadline)

        os.fsync = fsync
        return []

    def capture_batches(self, assignment: CaptureAssignment) -> Iterator[Any]:
        for start in range(0, len(assignment), self._batch_sequences):
            indices = range(start, min(start + self._batch_sequences, len(assignment)))
            residuals = self._residuals[:, : len(indices) * SEQUENCE_TOKENS]
            time.sleep(residuals.nbytes / self._model_rate)
            logits = np.zeros((residuals.shape[1], TOP_K), np.float32)
            summaries = {"top_ids": logits.view(np.int32), "logsumexp": logits[:, 0], "next_logprob": logits[:, 0]}
            yield SimpleNamespace(indices=list(indices), residuals=residuals, top_logits=logits, **summaries)

    def measure_compression(self, repeat_count: int) -> Iterator[tuple[float, float]]:
        """Yield the uncompressed bytes per second without any writes, and the compressed share of the size."""
        chunk_rows = CHUNK_BYTES // self._residuals[0, 0].nbytes
        rows, block_rows = (
            self._residuals.reshape(-1, self._residuals.shape[2]),
            BLOCK_BYTES // CHUNK_BYTES * chunk_rows,
        )
        blocks = [rows[stop - block_rows : stop] for stop in range(block_rows, len(rows), block_rows)] * repeat_count

        def encode_block(block: np.ndarray) -> int:
            with self._compressor.encode_block([block], chunk_rows) as (content, _):
                return len(content)

        start, byte_count = time.perf_counter(), sum(block.nbytes for block in blocks)
        compressed_bytes = sum(self._compressor.executor.map(encode_block, blocks))
        yield byte_count / (time.perf_counter() - start), compressed_bytes / byte_count

    def measure_storage(self, byte_count: float) -> Iterator[float]:
        """Yield the bytes per second of plain durable writes of 16 MB each, 16 at a time."""
        content, storage = os.urandom(2**24), self._store.backend
        names = [f"scratch/{index}" for index in range(max(16, int(byte_count / len(content))))]
        start = time.perf_counter()
        with ThreadPoolExecutor(16) as executor:
            list(executor.map(lambda name: storage.write(name, content), names))
        yield len(names) * len(content) / (time.perf_counter() - start)
        storage.remove_directory("scratch")


def start_s3(stack: ExitStack, directory: Path) -> Callable[[float], None]:
    """Return the function that sets the server's bytes per second."""
    from s3_cases import run_server

    relay = stack.enter_context(run_server(directory, volume_count=200))

    def set_rate(bytes_per_second: float) -> None:
        limiter = RateLimiter(bytes_per_second)
        relay.fault = lambda request: sleep_until(
            limiter.reserve_bytes(int(request.headers.get("Content-Length", 0))) + S3_LATENCY_SECONDS
        )

    return set_rate


def run_case(
    actors: cluster.ActorPool, store: Store, residuals: np.ndarray, seconds: float, stage_rates: dict[str, float]
) -> dict[str, Any]:
    """Capture what the slowest stage alone would take `seconds` for, timed until the last commit is reported."""
    slowest_stage = min(stage_rates, key=stage_rates.__getitem__)
    sequence_count = round(seconds * stage_rates[slowest_stage] / residuals.nbytes)
    sequence = {"token_ids": [0], "ranges": [{"first": 0, "stop": SEQUENCE_TOKENS}]}
    sequences = pl.DataFrame([sequence | {"tokens_key": f"{index:032x}"} for index in range(sequence_count)])
    assignment = CaptureAssignment(tuple(range(len(residuals))), TOP_K, sequences)
    earlier_count, start = len(store.list_units()), time.perf_counter()
    events: list[WorkerEvent] = list(actors.run("capture", assignment.split(ASSIGNMENT_COUNT)))
    rate = sequence_count * residuals.nbytes / (time.perf_counter() - start)
    units = store.list_units()[earlier_count:]
    assert sum(len(unit["spans"]) for unit in units) == sequence_count and not any(event.note for event in events)
    for unit in units:
        store.backend.remove_directory(unit["path"])
    return {
        "stage_mb_s": {
            stage: round(stage_rate / 1e6) for stage, stage_rate in stage_rates.items() if stage_rate < np.inf
        },
        "slowest_stage": slowest_stage,
        "capture_mb_s": round(rate / 1e6),
        "share": round(rate / stage_rates[slowest_stage], 3),
        "gb": round(sequence_count * residuals.nbytes / 1e9, 1),
        "units": len(units),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("storage", choices=["disk", "s3"])
    parser.add_argument("cases", nargs="+", metavar="MODEL_RATE:STORAGE_RATE")
    parser.add_argument("--seconds", type=float, default=60, help="that the slowest stage alone needs for a case")
    parser.add_argument("--batch-mb", type=float, default=128)
    parser.add_argument("--directory", type=Path, help="on the disk to measure; by default TMPDIR")
    parser.add_argument("--residuals", type=Path, help="a .npy file that caches them, for a host without the model")
    options = parser.parse_args()
    sys.path.append(str(ROOT / "tests/store"))
    if options.storage == "s3" and "IN_NAMESPACES" not in os.environ:
        from test_s3 import ISOLATION_COMMAND

        environment = {k: v for k, v in os.environ.items() if not k.startswith("AWS_") and "_proxy" not in k.lower()}
        os.execvpe(
            ISOLATION_COMMAND[0],
            [*ISOLATION_COMMAND, sys.executable, *sys.argv],
            environment | {"IN_NAMESPACES": "1", "HF_HUB_OFFLINE": "1"},
        )
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.directory)))
        if not (residuals_file := options.residuals or directory / "residuals.npy").exists():
            np.save(residuals_file, compute_residuals())
        set_s3_rate = start_s3(stack, directory) if options.storage == "s3" else None
        store = Store.create("s3://bucket/store" if set_s3_rate else directory / "store")
        cluster.connect(num_gpus=1)  # A logical GPU, so that the actor compresses as one that drives a GPU does.
        stack.callback(cluster.disconnect)
        executor = cluster.Executor(None, Progress())
        placement = executor.plan_placement(workers=1)
        create_worker = partial(FakeWorker, store.path, placement, residuals_file.resolve(), options.batch_mb * 1e6)
        actors = stack.enter_context(executor.create_actor_pool(create_worker, placement))
        *_, (compression_rate, compressed_share) = actors.run("measure_compression", [1, 8])  # The first warms up.
        print(json.dumps({"cores": placement.threads, "compressed_share": round(compressed_share, 3)}))
        for case in options.cases:
            model_rate, storage_rate = (float(rate) * 1e6 for rate in case.split(":"))
            if set_s3_rate:
                set_s3_rate(storage_rate * compressed_share)
            list(actors.run("set_rates", [(model_rate, storage_rate * compressed_share)]))
            [written_rate] = actors.run("measure_storage", [min(2 * storage_rate, 2e9)])
            plain_rate = written_rate / compressed_share  # Shows whether the storage can reach the limit at all.
            storage_rate = storage_rate if storage_rate < np.inf else plain_rate
            stage_rates = {"model": model_rate, "compression": compression_rate, "storage": storage_rate}
            result = run_case(actors, store, np.load(residuals_file), options.seconds, stage_rates)
            result["plain_writes_mb_s"] = round(plain_rate / 1e6)
            print(json.dumps({"storage": options.storage, "case": case} | result), flush=True)


if __name__ == "__main__":
    main()
