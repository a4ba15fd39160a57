"""Times the engine against its peers on the same model and inputs, and checks that they agree.

    python benchmarks/engine.py HuggingFaceTB/SmolLM2-135M-Instruct sampling steering --dtype float32
    python benchmarks/engine.py llama-3.1-8b sampling statements unshared completions one-layer

A shape such as llama-3.1-8b has random weights, and needs no files or network.
"""

import argparse
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from statistics import mean
from typing import Any

import numpy as np
import torch
from comparison import HEADER, format_row, measure_rates, measure_seconds
from engine_peers import (
    READERS,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    ReadStates,
    SamplingWork,
    capture_padded,
    run_generate,
    run_generate_batch,
)
from engine_workloads import SHAPES, Tokens, Workloads
from transformers import TopPLogitsWarper

from layertap.pipelines.engine import Request, Sampler, Steering, capture
from layertap.pipelines.engine.backend_selection import build_model
from layertap.pipelines.engine.prefix_tree import PrefixTree

WORK = ("sampling", "steering", "statements", "unshared", "completions", "one-layer")
STEERING_SCALES = (0, 1, 2, 3, 4)


class EngineBenchmark:
    """One model, loaded once for the engine and once for each peer."""

    def __init__(self, model_name: str, options: argparse.Namespace) -> None:
        self._options, self.workloads = options, Workloads(model_name)
        self._load_module = partial(self.workloads.load_module, options.dtype)
        self.model, self._module = build_model(self._load_module), self._load_module()
        if not self.model.fast:
            raise SystemExit(f"{model_name} is not on the fast path: {self.model.why_plain}")

    def measure(self, work: str) -> str:
        """Return the table row of one of `WORK`."""
        torch.cuda.empty_cache()
        if work in ("sampling", "steering"):
            return self._measure_sampling() if work == "sampling" else self._measure_steering()
        if work in ("completions", "one-layer"):
            sequences = self.workloads.build_completions(self._options.tokens)
            layer = self.model.n_layers // 2 if work == "one-layer" else None
            title = "all layers of long texts" if layer is None else "middle layer, `top_k=0`"
            return self._measure_capture(title, sequences, False, layer)
        sequences = self.workloads.build_statements(self._options.tokens)
        if work == "unshared":
            sequences = [(index, *tokens[1:]) for index, tokens in enumerate(sequences)]
        title = "last token of statements" + (" with no shared prefix" if work == "unshared" else "")
        return self._measure_capture(title, sequences, True, None)

    def _build_sampling_work(self, prompt_count: int, samples_per_prompt: int) -> SamplingWork:
        prompts = [prompt for prompt in self.workloads.build_prompts(prompt_count) for _ in range(samples_per_prompt)]
        return SamplingWork(prompts, self.workloads.get_stop_tokens(), self._options.max_new_tokens)

    def _draw_samples(self, work: SamplingWork) -> list[Tokens]:
        limits = work.max_new_tokens, max(map(len, work.prompts))
        steerings = list(dict.fromkeys(work.steerings or ()))
        sampler = Sampler(self.model, TEMPERATURE, TOP_P, *limits, work.stop_tokens, steerings=steerings)
        for index, prompt in enumerate(work.prompts):
            sampler.add(Request(index, prompt, index, steering=work.steerings[index] if work.steerings else None))
        return [finished.tokens for finished in sorted(sampler.run(), key=lambda finished: finished.key)]

    def _count_sampled_tokens(self, work: SamplingWork) -> int:
        return sum(map(len, self._draw_samples(work)))

    def _build_generate_peers(self, work: SamplingWork) -> dict[str, Callable[[], int]]:
        run_generate(self._module, replace(work, prompts=work.prompts[:2], max_new_tokens=2), 2)
        run = partial(run_generate, self._module, work, cache=self._options.generate_cache)
        return {f"`generate`, {size} rows": partial(run, size) for size in self._options.generate_rows}

    def _measure_sampling(self) -> str:
        options = self._options
        work = self._build_sampling_work(options.prompts, options.k)
        self._check_nucleus(replace(work, prompts=work.prompts[:1] * 8, max_new_tokens=16))
        peers = self._build_generate_peers(work)
        # transformers' continuous batching does not run recurrent layers.
        for size in () if self.model.packed_backend.recurrent_layers else options.generate_batch_rows:
            peers[f"`generate_batch`, {size} rows"] = partial(run_generate_batch, self._load_module(), work, size)
        rates = measure_rates(partial(self._count_sampled_tokens, work), peers, options.repeats)
        name = self.workloads.model_name.rpartition("/")[2]
        return format_row(f"Sampling, {name}, {options.prompts} prompts x {options.k}", "tokens/s", *rates)

    def _measure_steering(self) -> str:
        prompt_count, k = max(self._options.prompts // 4, 1), self._options.k
        unsteered = self._build_sampling_work(prompt_count, k * len(STEERING_SCALES))
        direction = np.random.default_rng(0).standard_normal(self.model.width, np.float32) / 100
        steerings = [Steering(direction, self.model.n_layers // 2, scale) for scale in STEERING_SCALES]
        work = replace(unsteered, steerings=steerings * prompt_count * k)
        run_steered = partial(self._count_sampled_tokens, work)
        # The overhead is measured at one scale, where both sides prefill the same tokens.
        one_scale = replace(unsteered, steerings=steerings[-1:] * len(unsteered.prompts))
        baselines = {"unsteered": partial(self._count_sampled_tokens, unsteered)}
        rate, baseline_rates = measure_rates(
            partial(self._count_sampled_tokens, one_scale), baselines, self._options.repeats
        )
        rates = measure_rates(run_steered, self._build_generate_peers(work), self._options.repeats)
        title = f"Steering, 5 scales x {prompt_count} prompts x {k}"
        return format_row(
            title, "tokens/s", *rates, f"one scale runs at {rate / baseline_rates['unsteered']:.0%} of unsteered"
        )

    def _measure_capture(self, title: str, sequences: list[Tokens], last_only: bool, layer: int | None) -> str:
        """Capture `layer` with no logits, or with None all layers and the top logits."""
        layers = range(self.model.n_layers) if layer is None else [layer]
        firsts, top_k = [len(tokens) - 1 if last_only else 0 for tokens in sequences], TOP_K if layer is None else 0
        token_count = sum(map(len, sequences))

        def run_capture(top_k: int) -> int:
            deque(capture(self.model, sequences, firsts, layers, top_k), 0)
            return token_count

        def run_peer(read_states: ReadStates, batch_tokens: int) -> int:
            deque(capture_padded(self._module, read_states, sequences, last_only, top_k, batch_tokens), 0)
            return token_count

        peers = {}
        for name in self._options.capture_peers:
            read_states = READERS[name](self._module if name == "transformers" else self._load_module(), layer)
            self._check_capture(read_states, min(sequences, key=len), layers, top_k)
            for size in self._options.batch_tokens:
                peers[name if len(self._options.batch_tokens) == 1 else f"{name}, {size}"] = partial(
                    run_peer, read_states, size
                )
        rate, peer_rates = measure_rates(partial(run_capture, top_k), peers, self._options.repeats)
        remarks, logits_rate = [], rate
        if layer is not None:
            logits_rate = token_count / measure_seconds(partial(run_capture, TOP_K), self._options.repeats)[0]
            remarks.append(f"{rate / logits_rate:.2f}x the {logits_rate:,.0f} tokens/s with logits")
        share = self._count_operations(sequences, last_only) * logits_rate / token_count / self._matmul_rate
        remarks.append(f"{share:.0%} of the matmul rate")
        return format_row(f"Capture, {title}", "tokens/s", rate, peer_rates, *remarks)

    @cached_property
    def _matmul_rate(self) -> float:
        """Operations per second in a large square product."""
        size = 8192 if self.model.device.type == "cuda" else 2048
        a, b = torch.randn(2, size, size, device=self.model.device, dtype=self.model.dtype)
        return 10 * size**3 / measure_seconds(lambda: float([a @ b.T for _ in range(5)][-1][0, 0]), 3)[0]

    def _count_operations(self, sequences: list[Tokens], last_only: bool) -> int:
        """Count the weights' products for distinct tokens, and the head's for kept ones. Attention is not counted."""
        token_count = len(PrefixTree.from_sequences(sorted(sequences)).tokens)
        block_parameters = self._module.base_model.num_parameters(exclude_embeddings=True)
        head_parameters = self.model.width * self.model.vocabulary
        return 2 * (token_count * block_parameters + (len(sequences) if last_only else token_count) * head_parameters)

    def _check_nucleus(self, work: SamplingWork) -> None:
        is_in_nucleus = []
        for prompt, sample in zip(work.prompts, self._draw_samples(work), strict=True):
            tokens = torch.tensor([prompt + sample], device=self._module.device)
            logits = self._module(tokens[:, :-1], logits_to_keep=len(sample)).logits[0].float()
            nucleus = TopPLogitsWarper(TOP_P)(tokens, logits / TEMPERATURE)
            is_in_nucleus += nucleus.gather(1, tokens[0, len(prompt) :, None]).isfinite().flatten().tolist()
        # Rounding moves a few tokens across the nucleus's edge. Without top-p, 5% would be outside.
        if mean(is_in_nucleus) < 0.98:
            raise SystemExit("the samples disagree with transformers")

    def _check_capture(self, read_states: ReadStates, tokens: Tokens, layers: Sequence[int], top_k: int) -> None:
        [captured] = capture(self.model, [tokens], [0], layers, top_k)
        [expected] = capture_padded(self._module, read_states, [tokens], False, top_k, 1)
        pairs: list[Any] = list(
            zip(torch.from_numpy(captured.residuals).view(self.model.dtype), expected[0], strict=True)
        )
        if top_k:  # The peer's last layer has passed the final norm, so compare the logits instead.
            pairs[-1] = torch.from_numpy(captured.top_logits), expected[1]
        error = max(float(((a.float() - b).norm(dim=1) / b.float().norm(dim=1)).mean()) for a, b in pairs)
        if not error < (1e-4 if self.model.dtype == torch.float32 else 0.1):
            raise SystemExit(f"the capture disagrees with a peer's, by {error:.1e}")


def add_engine_options(parser: argparse.ArgumentParser) -> None:
    has_gpu, add = torch.cuda.is_available(), parser.add_argument
    add("--dtype", default="bfloat16" if has_gpu else "float32")
    add("--repeats", type=int, default=3, help="timings of each side; the median counts")
    add("--prompts", type=int, default=64 if has_gpu else 16, help="prompts to sample from")
    add("-k", type=int, default=32 if has_gpu else 4, help="samples of each prompt")
    add("--max-new-tokens", type=int, default=384 if has_gpu else 48)
    add("--tokens", type=int, default=150_000 if has_gpu else 1500, help="tokens to capture, at most")
    add("--generate-rows", type=int, nargs="+", default=[512, 1024] if has_gpu else [80])
    add("--generate-cache", choices=["static", "dynamic"], default="dynamic")
    add("--generate-batch-rows", type=int, nargs="*", default=[], help="also time `generate_batch` at these sizes")
    add("--capture-peers", nargs="+", choices=READERS, default=["transformers"])
    add("--batch-tokens", type=int, nargs="+", default=[4096, 16384] if has_gpu else [1024], help="of capture peers")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help=f"a hub id, a directory, or one of the shapes {', '.join(SHAPES)}")
    parser.add_argument("work", nargs="+", choices=WORK)
    add_engine_options(parser)
    options = parser.parse_args()
    benchmark = EngineBenchmark(options.model, options)
    print(HEADER)
    for work in options.work:
        print(benchmark.measure(work), flush=True)


if __name__ == "__main__":
    main()
