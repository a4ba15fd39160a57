"""Serializes an autoencoder to the two files that SAELens loads from a directory."""

import json
import re
from typing import Any

import numpy as np
import polars as pl
from safetensors.numpy import save

from ....store import Dataset, Store

CONFIG_FILE, WEIGHTS_FILE = "cfg.json", "sae_weights.safetensors"
_HOOKS = {"residual": "hook_resid_post", "attention_output": "hook_attn_out", "mlp_output": "hook_mlp_out"}
_BOS_NAME = re.compile(r"</?s>|bos|begin|(start|end)_?of_?text", re.IGNORECASE)


def get_hook_name(layer: int, site: str) -> str:
    """Return the hook's name in TransformerLens, which numbers blocks from 0 where layertap numbers them from 1."""
    return f"blocks.{layer - 1}.{_HOOKS[site]}" if layer else "blocks.0.hook_resid_pre"


def describe_tokenization(store: Store, dataset: Dataset) -> dict[str, Any]:
    """Return the metadata with which SAELens's `ActivationsStore.from_sae` reproduces the dataset's tokenization."""
    sequences = store.sequences(dataset.model, dataset.name).filter("captured")
    sequences = sequences.select("n_tokens", first_id=pl.col("token_ids").list.first()).collect(engine="streaming")
    prepend_bos = bool(sequences["first_id"].is_in(_get_bos_token_ids(store, dataset.model)).all())
    return {
        "prepend_bos": prepend_bos,
        "context_size": sequences["n_tokens"].max(),
        "sequence_separator_token": "bos" if prepend_bos else "eos",
    }


def _get_bos_token_ids(store: Store, model: str) -> list[int]:
    if (bos_token_id := store.get_model(model).bos_token_id) is not None:
        return [bos_token_id]
    special_tokens = store.read_vocabulary(model).filter("is_special").select("token_id", "token")
    return [token_id for token_id, token in special_tokens.iter_rows() if _BOS_NAME.search(token)]


def serialize_autoencoder(
    weights: dict[str, np.ndarray], metadata: dict[str, Any], tokenization: dict[str, Any]
) -> dict[str, bytes]:
    """Return the contents of `WEIGHTS_FILE` and `CONFIG_FILE`, by file name.

    Args:
        weights: The tensors of an `Autoencoder`, by field name.
        metadata: Stored under `metadata.layertap`. It includes `model`, `layer`, `site` and `k`.
        tokenization: The result of `describe_tokenization`.
    """
    tensors = {
        "W_enc": np.ascontiguousarray(weights["encoder"].T),
        "b_enc": weights["encoder_bias"],
        "W_dec": weights["decoder"],
        "b_dec": weights["decoder_bias"],
    }
    config = {
        "architecture": "topk",
        "d_in": len(tensors["b_dec"]),
        "d_sae": len(tensors["b_enc"]),
        "k": metadata["k"],
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": True,
        "normalize_activations": "none",
        "reshape_activations": "none",
        "rescale_acts_by_decoder_norm": False,
        "metadata": {
            "sae_lens_version": "6.0.0",  # Without it, SAELens assumes an older file format.
            "sae_lens_training_version": None,
            "model_name": metadata["model"],
            "hook_name": get_hook_name(metadata["layer"], metadata["site"]),
            **tokenization,
            # TransformerLens would otherwise change the residuals of models with LayerNorm.
            "model_from_pretrained_kwargs": {"center_writing_weights": False},
            "layertap": metadata,
        },
    }
    return {WEIGHTS_FILE: save(tensors), CONFIG_FILE: json.dumps(config, indent=2).encode()}
