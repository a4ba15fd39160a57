"""Sampling and capture with transformers, nnsight and TransformerLens, each used as efficiently as it allows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from engine_workloads import Tokens
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig

from layertap.pipelines.engine import Steering

TEMPERATURE, TOP_P, TOP_K = 0.7, 0.95, 50
ReadStates = Callable[[Tensor], Sequence[Tensor]]
"""Maps tokens [batch, length] to some layers' hidden states [batch, length, width]."""


@dataclass(frozen=True)
class SamplingWork:
    prompts: list[Tokens]
    """One for each sample."""
    stop_tokens: list[int]
    max_new_tokens: int
    steerings: list[Steering] | None = None
    """One for each sample, all at the same layer."""

    def build_generation_config(self, cache: str | None = None) -> GenerationConfig:
        return GenerationConfig(
            do_sample=True,
            temperature=TEMPERATURE,
            top_p=TOP_P,
            top_k=0,
            max_new_tokens=self.max_new_tokens,
            eos_token_id=self.stop_tokens,
            pad_token_id=self.stop_tokens[0],
            cache_implementation=cache,
        )


def run_generate(module: Any, work: SamplingWork, batch_size: int, cache: str | None = None) -> int:
    """Return the count of tokens up to each sample's first stop token. A batch may mix steerings."""
    order, token_count = sorted(range(len(work.prompts)), key=lambda index: len(work.prompts[index])), 0
    for indices in (order[start : start + batch_size] for start in range(0, len(order), batch_size)):
        prompts = [work.prompts[index] for index in indices]
        length = len(prompts[-1])
        tokens = torch.tensor([(0,) * (length - len(prompt)) + prompt for prompt in prompts], device=module.device)
        mask = torch.tensor([[0] * (length - len(prompt)) + [1] * len(prompt) for prompt in prompts]).to(tokens)
        with ExitStack() as handles:
            if work.steerings:
                handles.enter_context(_register_steering_hook(module, [work.steerings[index] for index in indices]))
            output = module.generate(tokens, attention_mask=mask, generation_config=work.build_generation_config(cache))
        is_stop = torch.isin(output[:, length:], tokens.new_tensor(work.stop_tokens)).int()
        token_count += int((is_stop.cumsum(1) == is_stop).sum())
    return token_count


def _register_steering_hook(module: Any, steerings: list[Steering]) -> Any:
    offsets = torch.stack([steering.scale * torch.from_numpy(steering.direction) for steering in steerings])
    offsets = offsets[:, None].to(module.device, module.dtype)
    return module.base_model.layers[steerings[0].layer - 1].register_forward_hook(lambda _, __, x: x + offsets)


def run_generate_batch(module: Any, work: SamplingWork, batch_size: int) -> int:
    # By default it would take most of the memory for its cache.
    page_count = -(-(max(map(len, work.prompts)) + work.max_new_tokens) // 64)
    batching = ContinuousBatchingConfig(
        page_size=64,
        num_blocks=(2 * batch_size + 8) * page_count,
        max_batch_tokens=1024,
        max_requests_per_batch=batch_size,
    )
    outputs = module.generate_batch(list(map(list, work.prompts)), work.build_generation_config(), batching)
    if len(outputs) < len(work.prompts) or any(output.error for output in outputs.values()):
        raise SystemExit("generate_batch failed")
    return sum(len(output.generated_tokens) for output in outputs.values())


def capture_padded(
    module: Any, read_states: ReadStates, sequences: list[Tokens], last_only: bool, top_k: int, batch_tokens: int
) -> Iterator[list[Tensor]]:
    """Run length-sorted batches, padded on the right to need no mask, with the head on kept rows only."""
    waiting = sorted(sequences, key=len, reverse=True)
    while waiting:
        length = len(waiting[0])
        batch_size = max(batch_tokens // length, 1)
        batch, waiting = waiting[:batch_size], waiting[batch_size:]
        tokens = torch.tensor([s + (0,) * (length - len(s)) for s in batch], device=module.device)
        rows = [i * length + t for i, s in enumerate(batch) for t in range(len(s) - 1 if last_only else 0, len(s))]
        indices = tokens.new_tensor(rows)
        outputs = [torch.stack([state.flatten(0, 1)[indices] for state in read_states(tokens)])]
        if top_k:
            logits = module.get_output_embeddings()(outputs[0][-1]).float()
            outputs += [*logits.topk(top_k), logits.logsumexp(1)]
        yield [output.cpu() for output in outputs]


def build_transformers_reader(module: Any, layer: int | None) -> ReadStates:
    """Read `layer` alone, or with None all layers, of which the last has passed the final norm."""

    def read_states(tokens: Tensor) -> Sequence[Tensor]:
        states = module.base_model(tokens, output_hidden_states=True, use_cache=False).hidden_states
        return states if layer is None else [states[layer]]

    return read_states


def build_nnsight_reader(module: Any, layer: int | None) -> ReadStates:
    """For models with Llama's layout."""
    from nnsight import NNsight, save

    traced = NNsight(module.base_model)

    def read_states(tokens: Tensor) -> Sequence[Tensor]:
        with traced.trace(tokens, use_cache=False) as tracer:
            if layer is None:
                states = save([*(block.input for block in traced.layers), traced.norm.output])
            else:
                states = save([traced.layers[layer].input])
                tracer.stop()
        return states

    return read_states


def build_transformer_lens_reader(module: Any, layer: int | None) -> ReadStates:
    from transformer_lens.model_bridge import TransformerBridge

    options = {"hf_model": module, "device": module.device, "dtype": module.dtype}
    bridge = TransformerBridge.boot_transformers(module.name_or_path, **options)
    block_count = bridge.cfg.n_layers
    names = [f"blocks.{index}.hook_in" for index in range(block_count)]

    def read_states(tokens: Tensor) -> Sequence[Tensor]:
        if layer is not None:
            return [bridge(tokens, stop_at_layer=layer, use_cache=False)]
        # Stopping after the last block skips the head, which would run on every position.
        last, cache = bridge.run_with_cache(tokens, names_filter=names, stop_at_layer=block_count, use_cache=False)
        return [*(cache[name] for name in names), bridge.ln_final(last)]

    return read_states


READERS = {
    "transformers": build_transformers_reader,
    "nnsight": build_nnsight_reader,
    "TransformerLens": build_transformer_lens_reader,
}
