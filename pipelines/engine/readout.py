"""Turns residuals into logits, with none of the model's blocks loaded."""

import copy
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig

from ..checkpoints import Checkpoint
from .adapters import Adapter, apply_adapter, find_adapter, load_base_model
from .errors import ModelError, build_non_finite_error, get_first_line
from .loading import DTYPES, silence_transformers

_MAX_LOGITS_PER_SLICE = 2**24
_BLOCK_INDEX = re.compile(r"\.\d+\.")


class Readout:
    """A checkpoint's final norm and unembedding, rounded to `dtype` as the model's were and applied in float32.

    The class runs transformers' model with zero blocks, which handles tied weights, biases, soft caps and logit scales.
    """

    def __init__(
        self, source: str, revision: str | None = None, dtype: str = "float32", base: Checkpoint | None = None
    ) -> None:
        module = _load_without_blocks(Checkpoint(source, revision), base, DTYPES[dtype])
        self._module = module.eval().requires_grad_(False)
        body = getattr(module.base_model, "language_model", module.base_model)
        norms = [part for part in body.modules() if "Norm" in type(part).__name__]
        if not norms:
            raise ModelError(f"cannot find the final norm of {source}; use a model that has one")
        self._norm = norms[-1]
        module.set_input_embeddings(nn.Embedding(1, module.get_input_embeddings().weight.shape[1]))
        body.float()
        self._head = module.get_output_embeddings().float()

    @torch.no_grad()
    def iterate_logits(self, residuals: np.ndarray) -> Iterator[tuple[slice, Tensor]]:
        """Yield slices of float32 residuals [rows, width], each with its float32 logits [rows, vocabulary]."""
        rows_per_slice = max(_MAX_LOGITS_PER_SLICE // len(self._head.weight), 1)
        for start in range(0, len(residuals), rows_per_slice):
            rows = slice(start, start + rows_per_slice)
            yield rows, self._forward(residuals[rows])

    @torch.no_grad()
    def compute_token_logits(self, residuals: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Return the logits of only `tokens` [rows, any], which avoids a matmul with the whole unembedding."""
        unique_tokens, indices = np.unique(tokens, return_inverse=True)
        with self._restrict_head(torch.tensor(unique_tokens, dtype=torch.long)):
            return np.take_along_axis(self._forward(residuals).numpy(), indices.reshape(tokens.shape), 1)

    def compute_token_ranks(self, residuals: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the ranks, from 1, and the probabilities of `tokens` [rows, any] in the whole vocabulary."""
        ranks, probabilities = np.empty(tokens.shape, np.int64), np.empty(tokens.shape)
        for rows, logits in self.iterate_logits(residuals):
            token_logits = logits.gather(1, torch.tensor(tokens[rows], dtype=torch.long))
            ranks[rows] = 1 + (logits[:, None] > token_logits[:, :, None]).count_nonzero(2).numpy()
            probabilities[rows] = (token_logits - logits.logsumexp(1, keepdim=True)).exp().numpy()
        return ranks, probabilities

    def _forward(self, residuals: np.ndarray) -> Tensor:
        def replace_input(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return torch.tensor(residuals).view(args[0].shape), *args[1:]

        with self._norm.register_forward_pre_hook(replace_input):
            tokens = torch.zeros(len(residuals), 1, dtype=torch.long)
            logits = self._module(input_ids=tokens, use_cache=False).logits[:, 0]
        if not logits.amax(1).isfinite().all():
            raise build_non_finite_error()
        return logits

    @contextmanager
    def _restrict_head(self, tokens: Tensor) -> Generator[None]:
        parameters = dict(self._head.named_parameters(recurse=False))
        try:
            for name, parameter in parameters.items():
                setattr(self._head, name, nn.Parameter(parameter[tokens], requires_grad=False))
            yield
        finally:
            for name, parameter in parameters.items():
                setattr(self._head, name, parameter)


def _load_without_blocks(checkpoint: Checkpoint, base: Checkpoint | None, dtype: torch.dtype) -> Any:
    try:
        with silence_transformers():
            adapter = find_adapter(checkpoint, base)
            weights = adapter.base if adapter else checkpoint
            full_config = AutoConfig.from_pretrained(weights.source, revision=weights.revision, trust_remote_code=False)
            module, report = load_base_model(weights, _remove_blocks(full_config), adapter, dtype=dtype)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(
            f"cannot load the unembedding of {checkpoint.source} ({get_first_line(error)}); "
            "check that the checkpoint is available"
        ) from error
    if missing := report["missing_keys"]:
        raise ModelError(f"{weights.source} lacks the weight {min(missing)}; use a complete checkpoint")
    if adapter and not all(_BLOCK_INDEX.search(name) for name in adapter.shapes):
        _merge_outside_blocks(module, full_config, adapter)
    return module


def _remove_blocks(full_config: Any) -> Any:
    config = copy.deepcopy(full_config)
    text_config = config.get_text_config()
    if (stream_count := getattr(text_config, "altup_num_inputs", 1)) > 1:
        raise ModelError(
            f"a {config.model_type} model has {stream_count} residual streams; the logit lens supports only one"
        )
    text_config.num_hidden_layers = 0
    if hasattr(text_config, "hidden_size_per_layer_input"):  # Gemma 4's E-series embeds each token for each block.
        text_config.hidden_size_per_layer_input = 0
    return config


def _merge_outside_blocks(module: Any, full_config: Any, adapter: Adapter) -> None:
    """Merge `adapter` into `module` in float32, via a full-size meta model, because peft needs every target module."""
    config = full_config if isinstance(full_config, type(module.config)) else full_config.get_text_config()
    with torch.device("meta"):
        meta_model = type(module)._from_config(config, dtype=torch.float32)
    meta_model.config.quantization_config = None
    _assign_parameters(meta_model, dict(module.float().named_parameters(remove_duplicate=False)))
    merged = dict(apply_adapter(meta_model, adapter).named_parameters(remove_duplicate=False))
    _assign_parameters(module, {name: merged[name] for name, _ in module.named_parameters(remove_duplicate=False)})


def _assign_parameters(module: nn.Module, parameters: dict[str, nn.Parameter]) -> None:
    for name, parameter in parameters.items():
        parent, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(parent), attribute, parameter)
