"""The final norm and the unembedding, loaded alone, against what capture stores."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from layertap.pipelines.engine import load_model
from layertap.pipelines.engine.readout import Readout

TOKENS = tuple(range(5, 45))


def assert_reproduces(readout, stored, tolerance):
    last, ids = stored["residuals"][-1].numpy(), stored["top_ids"].long()
    logits = torch.cat([part for _, part in readout.iterate_logits(last)])
    tolerances = {"rtol": 0, "atol": tolerance * stored["top_logits"].abs().max().item()}
    torch.testing.assert_close(logits.gather(1, ids), stored["top_logits"], **tolerances)
    torch.testing.assert_close(logits.logsumexp(1), stored["logsumexp"], **tolerances)
    torch.testing.assert_close(
        torch.from_numpy(readout.compute_token_logits(last, ids.numpy())), stored["top_logits"], **tolerances
    )
    assert np.array_equal(next(readout.iterate_logits(last))[1], logits), "the whole head is back"


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.02)])
def test_the_last_layer_gives_the_stored_logits(architecture, dtype, tolerance, checkpoint, engine, run_capture):
    (stored,) = run_capture(engine(architecture, dtype=dtype), [TOKENS], [0], top_k=50)
    assert_reproduces(Readout(checkpoint(architecture), dtype=dtype), stored, tolerance)


@pytest.mark.parametrize(("name", "fast"), [("Gemma 3", True), ("longrope", False), ("OPT", False), ("GPT-2", True)])
def test_the_last_layer_gives_the_stored_logits_on_other_models(name, fast, checkpoint, engine, run_capture):
    (stored,) = run_capture(engine(name, fast), [TOKENS], [0], top_k=50)
    assert_reproduces(Readout(checkpoint(name)), stored, 1e-5)


@pytest.mark.parametrize(("kind", "scale"), [("granite", {"logits_scaling": 8.0}), ("cohere", {"logit_scale": 0.25})])
def test_scaled_logits_from_a_sharded_checkpoint(kind, scale, run_capture, tmp_path):
    shape = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, num_hidden_layers=2, initializer_range=0.3, eos_token_id=2, **shape, **scale)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path, max_shard_size="20KB")
    (stored,) = run_capture(load_model(str(tmp_path), device="cpu"), [TOKENS], [0], top_k=50)
    assert_reproduces(Readout(str(tmp_path)), stored, 1e-5)


def test_only_the_norm_and_the_unembedding_are_loaded(checkpoint):
    sizes = sorted(parameter.numel() for parameter in Readout(checkpoint("Llama"))._module.parameters())
    assert sizes == [96, 96, 301 * 96]  # The first is the placeholder for the input embeddings.
