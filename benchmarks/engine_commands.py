"""Times `sample` and `capture` through the CLI and Ray, on random weights of a real model's shape.

    python benchmarks/engine_commands.py llama-3.1-8b OUTPUT_DIRECTORY

It needs no network. Rates exclude start-up, which a one-row capture measures. The capture of all layers is compared
with plain synced writes to the same directory, and with transformers' hooks writing to Zarr.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zarr
from engine_workloads import SHAPES, Tokens, Workloads
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from layertap.store import Store

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def save_model(workloads: Workloads, directory: Path) -> None:
    module = workloads.load_module("bfloat16")
    vocabulary = module.config.vocab_size
    module.generation_config.eos_token_id = workloads.get_stop_tokens()
    module.save_pretrained(directory)
    backend = Tokenizer(models.WordLevel({f"w{i}": i for i in range(vocabulary)}, unk_token="w1"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(directory)
    del module
    torch.cuda.empty_cache()
    os.sync()


def time_command(command: str, sequences: list[Tokens], store: Path, *options: object) -> float:
    rows = ({"text": " ".join(f"w{token}" for token in tokens), "gold": -1} for tokens in sequences)
    store.with_suffix(".jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    arguments = command, store.with_suffix(".jsonl"), "--model", store.parent / "model", "--store", store, *options
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "layertap.cli", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def subtract_startup(seconds: float, startup: float) -> float:
    if seconds < 1.25 * startup:
        raise SystemExit("the work is too short to time beside start-up; raise --prompts or --tokens")
    return seconds - startup


def measure_write_rate(directory: Path, total_bytes: int) -> float:
    """Return the bytes per second of 16 threads that each write and sync one file."""
    block = os.urandom(2**24)
    block_count = max(total_bytes // len(block) // 16, 1)

    def write_file(index: int) -> None:
        with open(directory / str(index), "wb", buffering=0) as file:
            for _ in range(block_count):
                file.write(block)
            os.fsync(file.fileno())

    directory.mkdir()
    start = time.perf_counter()
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(write_file, range(16)))
    seconds = time.perf_counter() - start
    shutil.rmtree(directory)
    return 16 * block_count * len(block) / seconds


@torch.no_grad()
def time_hooks_with_zarr(module: Any, sequences: list[Tokens], directory: Path) -> float:
    """Length-sorted padded batches, hooks on every block, and one sharded array for each batch, not synced."""
    outputs: list[torch.Tensor] = []
    for block in (module.model.embed_tokens, *module.model.layers):
        block.register_forward_hook(lambda _, __, output: outputs.append(output))
    sequences, start = sorted(sequences, key=len, reverse=True), time.perf_counter()
    for offset in range(0, len(sequences), 16):
        batch, length = sequences[offset : offset + 16], len(sequences[offset])
        tokens = torch.tensor([(*sequence, *[0] * (length - len(sequence))) for sequence in batch], device=DEVICE)
        is_token = torch.tensor([[i < len(sequence) for i in range(length)] for sequence in batch], device=DEVICE)
        outputs.clear()
        top = module(tokens, use_cache=False).logits[is_token].topk(50)
        residuals = torch.stack([output[is_token] for output in outputs]).view(torch.uint16).cpu().numpy()
        group = zarr.open_group(directory / str(offset), mode="w")
        group.create_array("residuals", data=residuals, chunks=(1, 1024, residuals.shape[2]))
        group.create_array("top_logits", data=top.values.float().cpu().numpy())
        group.create_array("top_ids", data=top.indices.cpu().numpy())
    return time.perf_counter() - start


@torch.no_grad()
def measure_error(module: Any, store: Store) -> float:
    """Return the largest mean relative error of three layers of one stored sequence."""
    rows = store.tokens().collect()
    rows = rows.filter(rows["sequence_id"] == rows["sequence_id"][-1]).sort("position")
    states = module(torch.tensor([rows["token_id"].to_list()], device=DEVICE), output_hidden_states=True).hidden_states
    errors = []
    for layer in (1, len(states) // 2, len(states) - 2):
        expected = states[layer][0].float().cpu().numpy()
        norms = np.linalg.norm([store.residuals(rows, layer) - expected, expected], axis=2)
        errors.append((norms[0] / norms[1]).mean())
    return float(max(errors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=100_000, help="tokens to capture at all layers")
    options = parser.parse_args()
    directory, workloads = options.output_directory, Workloads(options.shape)
    save_model(workloads, directory / "model")
    sequences = workloads.build_completions(options.tokens)
    for name in ("cold", "warm"):
        startup = time_command("capture", [sequences[0][:8]], directory / name, "--text", "text")
        print(f"{name} start-up: {startup:.1f} s", flush=True)

    sampling = "--prompt", "text", "--gold", "gold", "-k", 32, "--max-new-tokens", 512
    seconds = time_command("sample", workloads.build_prompts(options.prompts), directory / "samples", *sampling)
    seconds = subtract_startup(seconds, startup)
    store = Store.open(directory / "samples")
    token_count = store.read_draws(store.list_models()[0])["completion_ids"].list.len().sum()
    print(f"sample: {token_count:,} tokens in {seconds:.1f} s, {token_count / seconds:,.0f}/s", flush=True)

    seconds = subtract_startup(time_command("capture", sequences, directory / "texts", "--text", "text"), startup)
    size, rate = sum(f.stat().st_size for f in (directory / "texts").rglob("*")), sum(map(len, sequences)) / seconds
    print(f"capture: {rate:,.0f} tokens/s, {size / 1e9:.1f} GB at {size / seconds / 1e9:.2f} GB/s", flush=True)
    module = AutoModelForCausalLM.from_pretrained(directory / "model", device_map=DEVICE)
    print(f"  relative error against transformers: {measure_error(module, Store.open(directory / 'texts')):.4f}")
    shutil.rmtree(directory / "texts")
    write_rate = measure_write_rate(directory / "plain", size // 2)
    print(f"  {size / seconds / write_rate:.0%} of plain synced writes ({write_rate / 1e9:.2f} GB/s)", flush=True)
    subset = sequences[: max(len(sequences) // 4, 1)]
    peer_rate = sum(map(len, subset)) / time_hooks_with_zarr(module, subset, directory / "zarr")
    print(f"  {rate / peer_rate:.1f}x transformers with hooks and Zarr ({peer_rate:,.0f} tokens/s)")


if __name__ == "__main__":
    main()
