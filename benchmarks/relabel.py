"""Times `layertap relabel`, start-up included, on six datasets of 200 prompts with 32 samples each.

    python benchmarks/relabel.py tests/pipelines/answers/physics.jsonl
    python benchmarks/relabel.py math.jsonl --math-verify 1

The store is synthetic, with a token for every three characters. If the file has `gold` answers, each prompt takes one
row, and half of its samples get a random last digit, so that a prompt has up to ten different claims. Otherwise the
samples cycle through the file, and the gold answer is 100.
"""

import argparse
import itertools
import json
import logging
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import polars as pl

from layertap.store import CaptureSpec, Dataset, Framing, Model, SamplingParams, Source, Store, commits
from layertap.store.keys import compute_digest
from layertap.store.views import SEQUENCES

MODEL_COUNT, PROBLEM_COUNT, PROMPT_COUNT, K, MAX_NEW_TOKENS = 3, 2, 200, 32, 512


class Prompt(NamedTuple):
    gold: str
    samples: list[dict]


def build_prompts(rows: list[dict]) -> list[Prompt]:
    generator, prompts = random.Random(0), []
    for index in range(MODEL_COUNT * PROBLEM_COUNT * PROMPT_COUNT):
        if "gold" not in (row := rows[index % len(rows)]):
            prompts.append(Prompt("100", [rows[(index * K + i) % len(rows)] for i in range(K)]))
            continue
        variants = (re.sub(r"\d(?=\D*\Z)", str(generator.randrange(10)), row["completion"]) for _ in range(K // 2))
        prompts.append(Prompt(str(row["gold"]), [row] * (K // 2) + [row | {"completion": text} for text in variants]))
    return prompts


def count_correct_with_math_verify(prompt: Prompt) -> int:
    import math_verify

    logging.disable(logging.WARNING)
    gold = math_verify.parse(f"${prompt.gold}$")
    return sum(math_verify.verify(gold, math_verify.parse(sample["completion"])) for sample in prompt.samples)


def time_math_verify(prompts: list[Prompt], stride: int) -> float:
    """Seconds for all prompts on every core, extrapolated from each `stride`-th. Start-up is not counted."""
    with ProcessPoolExecutor() as pool:
        list(pool.map(count_correct_with_math_verify, prompts[1:9]))
        start = time.perf_counter()
        list(pool.map(count_correct_with_math_verify, subset := prompts[::stride]))
        return (time.perf_counter() - start) * len(prompts) / len(subset)


def populate_store(store: Store, all_prompts: list[Prompt]) -> None:
    batches = itertools.batched(all_prompts, PROMPT_COUNT, strict=True)
    sampling = SamplingParams(
        seed=0, temperature=1, top_p=1, k=K, max_new_tokens=MAX_NEW_TOKENS, until_pair=False, min_samples=4
    )
    capture = CaptureSpec(positions="all", layers=[0], top_k=50, samples="pairs")
    for name in (f"model-{i}" for i in range(MODEL_COUNT)):
        model = Model(name, compute_digest(name), None, "bfloat16", 1, 8, 9, None, False, "2027-01-01")
        commits.add_model(store, model, pl.DataFrame({"token_id": [0], "token": "a", "is_special": False}))
        for problem in (f"problem-{i}" for i in range(PROBLEM_COUNT)):
            keys, batch = [compute_digest(problem, i) for i in range(PROMPT_COUNT)], next(batches)
            prompts = pl.DataFrame(
                {
                    "prompt": keys,
                    "prompt_id": keys,
                    "draw_key": keys,
                    "gold_text": [prompt.gold for prompt in batch],
                    "gold": pl.Series([None] * PROMPT_COUNT, dtype=pl.Float64),
                    "in_reasoning": False,
                }
            )
            prompts = prompts.with_columns(
                token_ids=pl.lit(list(range(60)), SEQUENCES["token_ids"]),
                token_roles=pl.lit(None, SEQUENCES["token_roles"]),
            )
            commits.add_dataset(
                store, Dataset(name, problem, Source(), Framing(), None, sampling, capture, problem), prompts
            )
            draws = []
            for i in range(PROMPT_COUNT * K):
                sample = batch[i // K].samples[i % K]
                text, truncated = sample["completion"], sample.get("truncated", False)
                tokens = list(range(MAX_NEW_TOKENS if truncated else min(MAX_NEW_TOKENS, len(text) // 3)))
                key = compute_digest(problem, "sample", i)
                draws.append(
                    {"draw_key": keys[i // K], "sample": i % K, "sample_key": key, "tokens_key": key, "text": text}
                    | {"completion_ids": tokens, "token_ends": tokens, "truncated": truncated}
                )
            commits.add_samples(store, model.weights, draws)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("completions", type=Path, help="JSON Lines with `completion`, and `truncated` or `gold`")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--math-verify", type=int, metavar="STRIDE", help="also time it, on each STRIDE-th prompt")
    options = parser.parse_args()
    prompts = build_prompts([json.loads(line) for line in options.completions.read_text().split("\n") if line])
    with tempfile.TemporaryDirectory() as directory:
        populate_store(store := Store.create(directory), prompts)
        seconds = []
        for repeat in range(options.repeats):
            start = time.perf_counter()
            # Another tolerance each time, so that each run commits a label version.
            command = [sys.executable, "-m", "layertap.cli", "relabel", directory, f"--tolerance={repeat + 1}e-9"]
            subprocess.run(command, check=True, capture_output=True)
            seconds.append(time.perf_counter() - start)
        samples = store.samples().collect()
    print(
        f"{samples['label'].count():,} samples of {samples['text'].str.len_chars().mean():,.0f} characters on average"
    )
    print(f"median {statistics.median(seconds):.1f} s of", ", ".join(f"{s:.1f}" for s in seconds), flush=True)
    if options.math_verify:
        peer_seconds = time_math_verify(prompts, options.math_verify)
        print(f"Math-Verify loop {peer_seconds:.1f} s: {peer_seconds / statistics.median(seconds):.1f} times as long")


if __name__ == "__main__":
    main()
