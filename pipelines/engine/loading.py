"""Loads a checkpoint."""

from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoConfig
from transformers.utils import logging

from ..checkpoints import Checkpoint
from .adapters import apply_adapter, find_adapter, load_base_model
from .backend_selection import build_model
from .errors import ModelError, ModelTooLargeError, get_first_line
from .memory import is_out_of_memory
from .model import Model

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_model(
    source: str,
    *,
    revision: str | None = None,
    base: Checkpoint | None = None,
    dtype: str = "float32",
    device: str | None = None,
    memory_share: float = 1.0,
) -> Model:
    """Load the model at `source`, a Hugging Face hub id or a directory.

    A PEFT adapter in `source` is applied to `base`, which defaults to the base model that the adapter names.
    `device` defaults to CUDA where it is visible; "auto" spreads the model over all visible GPUs.
    `memory_share` is the fraction of the free memory that this model's batches may use.
    """
    if dtype not in DTYPES:
        raise ModelError(f"unknown dtype {dtype}; use one of {', '.join(DTYPES)}")
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return build_model(lambda: _load_module(source, revision, DTYPES[dtype], device, base), memory_share)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise _build_too_large_error(source) from None


def _build_too_large_error(source: str) -> ModelTooLargeError:
    return ModelTooLargeError(f"out of memory while loading {source}; use a 16-bit dtype, fewer workers or more memory")


def _load_module(source: str, revision: str | None, dtype: torch.dtype, device: str, base: Checkpoint | None) -> Any:
    try:
        with silence_transformers():
            adapter = find_adapter(Checkpoint(source, revision), base)
            weights = adapter.base if adapter else Checkpoint(source, revision)
            config = AutoConfig.from_pretrained(weights.source, revision=weights.revision, trust_remote_code=False)
            # Use eager attention with a soft cap, because transformers' default attention ignores the cap.
            softcap = getattr(config.get_text_config(), "attn_logit_softcapping", None)
            attention = "eager" if softcap else None
            loaded = load_base_model(
                weights, config, adapter, dtype=dtype, device_map=device, attn_implementation=attention
            )
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise ModelError(
            f"cannot load {source} ({get_first_line(error)}); pass a causal language model's hub id or directory"
        ) from error
    module, report = loaded
    # Reject weights that accelerate offloaded to the host or the disk, since every forward pass would copy them.
    if device == "auto" and torch.cuda.is_available() and not all(weight.is_cuda for weight in module.parameters()):
        raise _build_too_large_error(source)
    if missing := report["missing_keys"]:
        raise ModelError(
            f"{source} lacks {len(missing)} of its weights, such as {min(missing)}; "
            "use a complete checkpoint of a causal language model"
        )
    return apply_adapter(module, adapter) if adapter else module


@contextmanager
def silence_transformers() -> Generator[None]:
    verbosity, has_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bars:
            logging.enable_progress_bar()
