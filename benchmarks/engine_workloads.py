"""The models and token sequences of the engine's benchmarks."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

_SMALL = {"vocab_size": 49152, "hidden_size": 768, "num_hidden_layers": 12, "head_dim": 64}
_SMALL |= {"num_attention_heads": 12, "num_key_value_heads": 4}
_DELTA_NET = {"linear_num_key_heads": 6, "linear_num_value_heads": 12}
_DELTA_NET |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
SHAPES = {
    "tiny": AutoConfig.for_model(
        "llama", vocab_size=49152, hidden_size=64, intermediate_size=128, num_hidden_layers=4, num_attention_heads=4
    ),
    "moe": AutoConfig.for_model(
        "qwen3_moe", **_SMALL, num_experts=16, num_experts_per_tok=2, moe_intermediate_size=768
    ),
    "hybrid": AutoConfig.for_model("qwen3_5_text", **_SMALL, **_DELTA_NET, intermediate_size=1536),
    "qwen2.5-3b": AutoConfig.for_model(
        "qwen2",
        vocab_size=151936,
        hidden_size=2048,
        intermediate_size=11008,
        num_hidden_layers=36,
        num_attention_heads=16,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    ),
    "llama-3.1-8b": AutoConfig.for_model(
        "llama",
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
    ),
}
"""Models with random weights. `moe` and `hybrid` have about 100M active parameters."""
Tokens = tuple[int, ...]


class Workloads:
    """A real model reads the built-in studies' texts. A shape gets random tokens of similar lengths and overlap."""

    def __init__(self, model_name: str) -> None:
        self.model_name = model_name
        self._tokenizer: Any = None if model_name in SHAPES else AutoTokenizer.from_pretrained(model_name)
        self._rng = np.random.default_rng(0)

    def load_module(self, dtype: str) -> Any:
        torch.manual_seed(0)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        if self._tokenizer:
            module = AutoModelForCausalLM.from_pretrained(self.model_name, dtype=dtype, device_map=device)
        else:
            with torch.device(device):
                module = AutoModelForCausalLM.from_config(SHAPES[self.model_name], dtype=getattr(torch, dtype))
        module.generation_config = GenerationConfig()
        return module.eval()

    def get_stop_tokens(self) -> list[int]:
        if self._tokenizer:
            return [self._tokenizer.eos_token_id]
        # Random weights draw nearly uniformly, so a sample stops after 250 tokens on average.
        return list(range(0, SHAPES[self.model_name].vocab_size, 250))

    def build_prompts(self, count: int) -> list[Tokens]:
        if not self._tokenizer:
            system_prompt = self._draw_tokens(24, 24)
            return [system_prompt + self._draw_tokens(35, 100) for _ in range(count)]
        from layertap.pipelines.datasets.problems import list_builtin_problems, load_problem

        texts = [text for name in list_builtin_problems() for text in load_problem(name).build_grid()["prompt"]]
        chats = [[{"role": "user", "content": text}] for text in texts[:: max(len(texts) // count, 1)][:count]]
        return list(map(tuple, self._tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]))

    def build_statements(self, token_count: int) -> list[Tokens]:
        return _take_tokens(self._iterate_statements(), token_count)

    def build_completions(self, token_count: int) -> list[Tokens]:
        """Each prompt has two completions, of random tokens."""
        prompts = self.build_prompts(token_count // 200 + 1)
        return _take_tokens((p + self._draw_tokens(100, 384) for p in prompts for _ in range(2)), token_count)

    def _iterate_statements(self) -> Iterator[Tokens]:
        if self._tokenizer:
            from layertap.pipelines.datasets.statements import build_statements

            texts = [text for name in ("capitals", "arithmetic") for text in build_statements(name)["statement"]]
            yield from map(tuple, self._tokenizer(texts).input_ids)
            return
        # Like "The city of | Krasnodar is in | Russia.", twice for each city.
        opening = self._draw_tokens(3, 3)
        while True:
            subject = opening + self._draw_tokens(3, 6)
            yield from (subject + self._draw_tokens(2, 3) for _ in range(2))

    def _draw_tokens(self, min_length: int, max_length: int) -> Tokens:
        return tuple(self._rng.integers(0, 49152, self._rng.integers(min_length, max_length + 1)).tolist())


def _take_tokens(sequences: Iterator[Tokens], token_count: int) -> list[Tokens]:
    selected = []
    for sequence in sequences:
        if (token_count := token_count - len(sequence)) < 0:
            break
        selected.append(sequence)
    return selected
