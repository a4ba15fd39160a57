"""Builds a model with random weights, and measures a loaded model's capture and sampling rates."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ...store import Model
from ..config.study import StudyConfig
from ..datasets.models import ModelFiles

if TYPE_CHECKING:
    from .. import engine

TOP_K: int = StudyConfig.model_fields["top_k"].default
_MIN_SECONDS = 1.0
_SHAPE_FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
_SHAPES = {
    "gpu": (4096, 14336, 4, 32, 8, 16384),  # Llama-3.1-8B's blocks, with a proportionally smaller LM head.
    "cpu": (576, 1536, 4, 9, 3, 2048),  # SmolLM2-135M's blocks.
    "interpreter": (32, 64, 1, 2, 1, 256),
}


def save_random_model(directory: str, on_gpu: bool, interpreted: bool) -> tuple[Model, ModelFiles]:
    """Save a Llama with random weights. `interpreted` means that Triton's slow interpreter will run it."""
    import torch
    import transformers

    shape = _SHAPES["interpreter" if interpreted else "gpu" if on_gpu else "cpu"]
    width, _, block_count, *_, vocabulary_size = shape
    fields = dict(zip(_SHAPE_FIELDS.split(), shape, strict=True))
    # This initialization gives attention scores unit variance. Near-uniform attention would hide query or key errors.
    config = transformers.LlamaConfig.from_dict(
        fields | {"tie_word_embeddings": True, "initializer_range": width**-0.5}
    )
    dtype = "float32"
    if on_gpu and not interpreted:
        dtype = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(directory)
    record = Model(
        name=f"a random Llama ({block_count} blocks of width {width})",
        revision="random",
        stamp=None,
        dtype=dtype,
        n_layers=block_count + 1,
        width=width,
        vocabulary_size=vocabulary_size,
        context=config.max_position_embeddings,
        has_chat_template=False,
        date="",
    )
    return record, ModelFiles(directory, None)


def get_sequence_length(record: Model) -> int:
    return min(256, record.context or 256)


def measure_capture_rate(model: engine.Model, record: Model) -> float:
    """Return the captured tokens per second, with every layer and position copied to the host."""
    from ..engine import capture

    length, layers, top_k = get_sequence_length(record), range(record.n_layers), min(TOP_K, record.vocabulary_size)

    def capture_sequences(count: int) -> int:
        for _ in capture(model, _generate_sequences(record, count, length), [0] * count, layers, top_k):
            pass
        return count * length

    return measure_rate(capture_sequences, 1 if model.device.type == "cpu" else 32, max_count=8192)


def measure_sampling_rate(model: engine.Model, record: Model) -> float:
    """Return the generated tokens per second, including the time of prefill."""
    from ..engine import Request, Sampler

    on_cpu = model.device.type == "cpu"
    length = get_sequence_length(record) // (16 if on_cpu else 2)

    def sample_completions(count: int) -> int:
        sampler = Sampler(model, 1.0, 0.95, length, length, ())
        for index, prompt in enumerate(_generate_sequences(record, count, length)):
            sampler.add(Request(index, tuple(prompt), index))
        return sum(len(finished.tokens) for finished in sampler.run())

    return measure_rate(sample_completions, 8 if on_cpu else 256, max_count=64 if on_cpu else 4096)


def _generate_sequences(record: Model, count: int, length: int) -> list[list[int]]:
    return np.random.default_rng(count).integers(record.vocabulary_size, size=(count, length)).tolist()


def measure_rate(run: Callable[[int], int], count: int, max_count: int) -> float:
    """Return `run(count)` per second, increasing `count` up to `max_count` until a call lasts `_MIN_SECONDS`."""
    run(count)  # Warm-up.
    while True:
        start = time.perf_counter()
        unit_count = run(count)
        seconds = time.perf_counter() - start
        if seconds >= _MIN_SECONDS or count == max_count:
            return unit_count / seconds
        count = min(max_count, count * math.ceil(1.2 * _MIN_SECONDS / seconds))
