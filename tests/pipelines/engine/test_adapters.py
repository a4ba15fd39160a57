"""PEFT adapters, against manually merged weights and against peft's own forward pass."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from layertap.pipelines.engine import ModelError, load_model
from layertap.pipelines.engine.readout import Readout

peft = pytest.importorskip("peft")

TOKENS = tuple(range(5, 45))
LORA = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj", "down_proj"]}


def save_adapter(base, directory, config, scale=0.05, vocabulary_size=None):
    """Saves an adapter with random weights, and returns peft's unmerged model."""
    torch.manual_seed(1)
    module = AutoModelForCausalLM.from_pretrained(base)
    if vocabulary_size:
        module.resize_token_embeddings(vocabulary_size, mean_resizing=False)
    model = peft.get_peft_model(module, config)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += scale * torch.randn_like(weight)
    model.save_pretrained(directory)
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize("has_base_weights", [False, True])
def test_residuals_match_manually_merged_weights(has_base_weights, checkpoint, run_capture, forward, tmp_path):
    base = checkpoint("Llama")
    save_adapter(base, tmp_path, peft.LoraConfig(**LORA))
    if has_base_weights:
        shutil.copytree(base, tmp_path, dirs_exist_ok=True)
    module = AutoModelForCausalLM.from_pretrained(base).requires_grad_(False)
    base_residuals, _ = forward(module, TOKENS)
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    for name in [name for name in tensors if ".lora_A." in name]:
        target = module.get_submodule(name.removeprefix("base_model.model.").removesuffix(".lora_A.weight"))
        target.weight += 8 / 4 * tensors[name.replace("lora_A", "lora_B")] @ tensors[name]
    expected, _ = forward(module, TOKENS)

    model = load_model(str(tmp_path), device="cpu")
    (stored,) = run_capture(model, [TOKENS], [0])
    assert model.fast
    assert (expected - base_residuals).abs().max() > 0.1
    torch.testing.assert_close(stored["residuals"], expected, rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "config_class", "options", "vocabulary_size"),
    [
        ("Qwen3", "LoraConfig", {"target_modules": ["embed_tokens", "q_proj"]}, None),  # Its head is tied.
        ("Qwen3", "LoraConfig", {"target_modules": ["lm_head"]}, None),
        ("Qwen3", "LoraConfig", LORA | {"trainable_token_indices": [7, 9]}, None),
        ("Qwen3", "LoraConfig", LORA, 310),
        ("Llama", "LoraConfig", LORA | {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}, 310),
        ("Llama", "LoraConfig", LORA | {"use_dora": True, "layers_to_transform": [2]}, None),
        ("Gemma 3", "LoraConfig", LORA | {"modules_to_save": ["lm_head"]}, None),
        ("Llama", "IA3Config", {}, None),
    ],
)
def test_capture_and_readout_match_peft(
    name, config_class, options, vocabulary_size, checkpoint, run_capture, tmp_path
):
    config = getattr(peft, config_class)(**options)
    reference = save_adapter(checkpoint(name), tmp_path, config, vocabulary_size=vocabulary_size)
    expected = reference(input_ids=torch.tensor([TOKENS])).logits[0]
    (stored,) = run_capture(load_model(str(tmp_path), device="cpu"), [TOKENS], [0], top_k=expected.shape[1])
    torch.testing.assert_close(stored["top_logits"], expected.gather(1, stored["top_ids"].long()), rtol=0, atol=1e-4)
    ((_, logits),) = Readout(str(tmp_path)).iterate_logits(stored["residuals"][-1].numpy())
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("scale", "merged"), [(0.05, True), (2e-4, False)])
def test_bfloat16_merges_only_an_update_that_survives_rounding(
    scale, merged, checkpoint, run_capture, forward, tmp_path
):
    base, adapter = str(tmp_path / "base"), str(tmp_path / "adapter")
    AutoModelForCausalLM.from_pretrained(checkpoint("Llama"), dtype="bfloat16").save_pretrained(base)
    save_adapter(base, adapter, peft.LoraConfig(**LORA), scale)
    exact, unmerged = (
        forward(
            peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype=dtype), adapter), TOKENS
        )[0]
        for dtype in ("float32", "bfloat16")
    )
    model = load_model(adapter, device="cpu", dtype="bfloat16")
    (stored,) = run_capture(model, [TOKENS], [0])
    assert model.fast, model.why_plain
    assert any("lora_A" in name for name, _ in model.plain_backend.module.named_modules()) != merged
    assert (stored["residuals"] - exact).norm() <= 2 * (unmerged - exact).norm()


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        (lambda name: name.replace("layers.2.", "layers.7."), "6 of its keys match no module, such as .*layers.7"),
        (lambda name: None if "layers.2." in name else name, "lacks 6 weights of its target_modules"),
    ],
)
def test_mismatched_keys_are_rejected(rename, message, checkpoint, tmp_path):
    save_adapter(checkpoint("Llama"), tmp_path, peft.LoraConfig(**LORA))
    tensors = load_file(path := tmp_path / "adapter_model.safetensors")
    save_file({rename(name): tensor.clone() for name, tensor in tensors.items() if rename(name)}, path)
    with pytest.raises(ModelError, match=message):
        load_model(str(tmp_path), device="cpu")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"peft_type": "PROMPT_TUNING"}, "peft_type=PROMPT_TUNING cannot be applied"),
        ({"peft_type": "LORA", "alora_invocation_tokens": [5]}, "alora_invocation_tokens=.5. cannot be applied"),
        ({"peft_type": "LORA", "task_type": "SEQ_CLS"}, "task_type=SEQ_CLS cannot be applied"),
    ],
)
def test_unsupported_adapters_are_rejected(config, message, checkpoint, tmp_path):
    shutil.copytree(checkpoint("Llama"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=message):
        load_model(str(tmp_path), device="cpu")
