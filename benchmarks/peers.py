"""Times layertap against its peers in one run, checks that their outputs agree, and prints a Markdown table.

python -m venv ../peers && ../peers/bin/pip install -e ".[test]" -r benchmarks/peers.txt
../peers/bin/python benchmarks/peers.py [engine] [architectures] [store] [sweep]
"""

import argparse
import platform
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version

import numpy as np
import torch
from comparison import HEADER
from engine import WORK, EngineBenchmark, add_engine_options
from engine_peers import READERS
from peers_attention import measure_attention_rows, simulate_task
from peers_store import measure_shuffle_rows, measure_store_rows
from peers_sweep import measure_sweep_rows
from transformers.utils.logging import disable_progress_bar

from layertap.pipelines.engine import capture

SECTIONS = ["engine", "architectures", "store", "sweep"]
LIBRARIES = ["torch", "transformers", "nnsight", "transformer-lens", "probelab", "zarr", "scikit-learn"]


def capture_residuals(benchmark: EngineBenchmark) -> np.ndarray:
    """Return real residuals [layers, tokens, width], as the uint16 bits of bfloat16."""
    model, prompts = benchmark.model, benchmark.workloads.build_prompts(48)
    batches = capture(model, prompts, [24] * len(prompts), range(model.n_layers), 0)  # After the system prompt.
    parts = [torch.from_numpy(batch.residuals).view(model.dtype).bfloat16() for batch in batches]
    return torch.cat(parts, dim=1).view(torch.uint16).numpy()


def measure_rows(options: argparse.Namespace) -> Iterator[str]:
    sections, get_benchmark = options.sections or SECTIONS, cache(lambda: EngineBenchmark(options.model, options))
    if "engine" in sections:
        yield from map(get_benchmark().measure, WORK)
    if "architectures" in sections:
        yield from (EngineBenchmark(shape, options).measure("sampling") for shape in ("moe", "hybrid"))
    if "store" in sections:
        yield from measure_store_rows(capture_residuals(get_benchmark()), options.repeats)
        yield from measure_shuffle_rows(options.repeats)
    if "sweep" in sections:
        for width in options.widths:
            yield from measure_sweep_rows(options.rows, width, options.repeats)
        yield from measure_attention_rows(simulate_task())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", choices=SECTIONS, help="by default, all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="with Llama's layout")
    parser.add_argument("--rows", type=int, default=1500, help="of a sweep")
    parser.add_argument("--widths", type=int, nargs="+", default=[576, 4096], help="of a sweep")
    add_engine_options(parser)
    parser.set_defaults(capture_peers=list(READERS))
    options = parser.parse_args()
    disable_progress_bar()
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else torch.backends.cpu.get_cpu_capability()
    print(f"{options.model}, {options.dtype}, {device}, {torch.get_num_threads()} threads")
    print(f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in LIBRARIES), sep=", ")
    print(f"\n{HEADER}")
    for row in measure_rows(options):
        print(row, flush=True)


if __name__ == "__main__":
    main()
