"""Measures the peak memory and time of planning a capture: reading, tokenizing, registering and assigning the texts.

Each size runs in a new process with a new store. The tokenizer maps one word to one token, and no weights load.
"""

import argparse
import multiprocessing
import resource
import string
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl

VOCABULARY_SIZE = 5000
SHARD_TOKENS = 5_000_000


def generate_words() -> list[str]:
    """Return distinct words of four letters, so that a token takes five bytes, about as in English text."""
    letters = np.random.default_rng(0).choice(list(string.ascii_lowercase), (2 * VOCABULARY_SIZE, 4))
    return list(dict.fromkeys(map("".join, letters)))[:VOCABULARY_SIZE]


def write_model(directory: Path) -> None:
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["a", *generate_words()])}, unk_token="a"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(directory)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY_SIZE + 1, num_hidden_layers=2, max_position_embeddings=2**20
    )
    config.save_pretrained(directory)


def write_shards(directory: Path, token_count: int, text_length: int, extension: str, is_single_file: bool) -> None:
    words, generator = pl.Series(generate_words()), np.random.default_rng(1)
    directory.mkdir()
    for index, start in enumerate(range(0, token_count, SHARD_TOKENS)):
        row_count = min(SHARD_TOKENS, token_count - start) // text_length
        tokens = words[generator.integers(VOCABULARY_SIZE, size=row_count * text_length)]
        texts = tokens.reshape((row_count, text_length)).arr.join(" ")
        shard = pl.DataFrame({"text": texts, "label": generator.integers(2, size=row_count)})
        with open(directory / f"{0 if is_single_file else index}.{extension}", "ab") as file:
            if extension == "csv":
                shard.write_csv(file, include_header=not file.tell())
            else:
                (shard.write_ndjson if extension == "jsonl" else shard.write_parquet)(file)


def plan_capture(input_path: Path, model_directory: Path, store_path: Path) -> str:
    from layertap.cluster import Executor
    from layertap.pipelines import Progress
    from layertap.pipelines.api.study_files import build_study
    from layertap.pipelines.api.study_runner import prepare_inputs, register_inputs
    from layertap.pipelines.stages.capture_planning import (
        iterate_capture_windows,
        measure_missing_captures,
        split_captures,
    )
    from layertap.store import Store

    start = time.perf_counter()
    study = build_study(
        {"models": model_directory, "datasets": [{"file": input_path, "text": "text"}]}, {"dtype": "float32"}
    )
    draft = Store.draft(store_path)
    prepared_models = prepare_inputs(draft, study, True, Executor(None, Progress()))
    register_inputs(draft, prepared_models)
    datasets = register_inputs(store := Store.create(store_path), prepared_models)
    registration_seconds = time.perf_counter() - start
    [size] = measure_missing_captures(store, datasets).values()
    assignment_count = sum(1 for _ in split_captures(iterate_capture_windows(store, datasets), size.tokens, 8))
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    return (
        f"{size.tokens:,} tokens in {size.sequences:,} texts: peak {peak_megabytes:,.0f} MB, "
        f"{time.process_time():.0f} s of CPU, registered after "
        f"{registration_seconds:.0f} s, {assignment_count} assignments after {time.perf_counter() - start:.0f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[1, 10], help="The token counts to measure.")
    parser.add_argument("--text-length", type=int, default=50, help="Tokens in each text.")
    parser.add_argument("--format", choices=["csv", "jsonl", "parquet"], default="csv")
    parser.add_argument("--sharded", action="store_true", help="Write several files. Parquet always is sharded.")
    options = parser.parse_args()
    is_single_file = not options.sharded and options.format != "parquet"
    # A child inherits its parent's peak memory, so the parent does no work itself.
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        pool.submit(write_model, model_directory := Path(name, "model")).result()
        for millions in options.millions:
            directory = Path(name, f"input-{millions}")
            pool.submit(
                write_shards, directory, millions * 10**6, options.text_length, options.format, is_single_file
            ).result()
            input_path = directory / f"0.{options.format}" if is_single_file else directory
            print(
                pool.submit(plan_capture, input_path, model_directory, Path(name, f"store-{millions}")).result(),
                flush=True,
            )


if __name__ == "__main__":
    main()
