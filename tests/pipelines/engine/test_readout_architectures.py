"""`Readout` on tiny random models of current architectures, against each model's own logits."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from layertap.pipelines.engine import ModelError
from layertap.pipelines.engine.readout import Readout

TEXT = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
PER_LAYER_INPUTS = {
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 99,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "final_logit_softcapping": 5.0,
}
CONFIGS = {
    "gemma4_text": TEXT | PER_LAYER_INPUTS,
    "gemma4": {"text_config": TEXT | PER_LAYER_INPUTS, "vision_config": VISION},
    "qwen3_5": {"text_config": TEXT, "vision_config": QWEN_VISION},
    "qwen3_vl": {"text_config": TEXT | MROPE, "vision_config": QWEN_VISION},
    "qwen2_5_vl": {"text_config": TEXT | MROPE, "vision_config": QWEN_VISION},
    "mistral3": {"text_config": TEXT, "vision_config": VISION},
    "llama4": {
        "text_config": TEXT | EXPERTS | {"intermediate_size_mlp": 32},
        "vision_config": VISION
        | {"intermediate_size": 64, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    },
    "gpt_oss": TEXT | EXPERTS,
    "olmo3": TEXT,
    "lfm2": TEXT | {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": TEXT
    | EXPERTS
    | {"logits_scaling": 8.0, "mamba_n_heads": 2, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "cohere2": TEXT | {"logit_scale": 0.25},
}


def save_model(model_type, settings, directory):
    """Saves a model as its publisher does, with the vision tower if it has one, and returns it."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **settings)
    auto_class = AutoModelForImageTextToText if "vision_config" in settings else AutoModelForCausalLM
    module = auto_class.from_config(config).eval().requires_grad_(False)
    for weight in module.parameters():
        weight += 0.2 * torch.randn_like(weight)
    module.save_pretrained(directory)
    return module


@pytest.mark.parametrize("model_type", CONFIGS)
def test_the_last_block_gives_the_logits(model_type, tmp_path):
    module, outputs = save_model(model_type, CONFIGS[model_type], tmp_path), []
    blocks = next(part for name, part in module.named_modules() if name.endswith("layers") and len(part) == 4)
    with blocks[-1].register_forward_hook(lambda _, __, output: outputs.append(output)):
        expected = module(input_ids=torch.arange(5, 25)[None], use_cache=False).logits[0]
    residuals, readout = outputs[0][0].reshape(20, -1).numpy(), Readout(str(tmp_path))
    ((_, logits),) = readout.iterate_logits(residuals)
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)
    values, ids = expected.topk(3)
    torch.testing.assert_close(
        torch.from_numpy(readout.compute_token_logits(residuals, ids.numpy())), values, rtol=0, atol=1e-4
    )


def test_several_residual_streams_are_rejected(tmp_path):
    AutoConfig.for_model("gemma3n_text").save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="4 residual streams"):
        Readout(str(tmp_path))
