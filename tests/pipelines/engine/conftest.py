"""Tiny random checkpoints of each architecture, and transformers as the reference."""

import copy
import dataclasses
import warnings
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from layertap.pipelines.engine import capture, load_model
from layertap.pipelines.engine.transformers_backend import TransformersBackend

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 301
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 112,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
GROUPED = SHAPE | {"num_key_value_heads": 2}
WINDOW = {"sliding_window": 9}
MIXED = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
    "original_max_position_embeddings": 24,
}
GEMMA = GROUPED | WINDOW | MIXED | {"head_dim": 32, "query_pre_attn_scalar": 24}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA_NET = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
MAMBA = {"mamba_n_heads": 6, "mamba_d_state": 8, "mamba_chunk_size": 16}
GEMMA4 = (
    GROUPED
    | WINDOW
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "head_dim": 16,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": VOCABULARY,
        "final_logit_softcapping": 5.0,
    }
)
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 1}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 96}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
# By the name in docs/engine.md: the model type and its settings.
FAST = {
    "Llama": ("llama", GROUPED | {"rope_parameters": LLAMA3}),
    "Llama 4": (
        "llama4_text",
        GROUPED
        | {"head_dim": 16, "intermediate_size_mlp": 64, "num_local_experts": 4, "no_rope_layers": [1, 0, 1]}
        | {"attention_chunk_size": 20, "floor_scale": 16},
    ),
    "Mistral": ("mistral", GROUPED | WINDOW),
    "Ministral": ("ministral", GROUPED | WINDOW | MIXED | {"head_dim": 16}),
    "Mistral 3": (
        "mistral3",
        {"text_config": GROUPED | {"model_type": "mistral"}, "vision_config": VISION | {"model_type": "pixtral"}},
    ),
    "Mixtral": ("mixtral", GROUPED | {"num_local_experts": 4}),
    "Qwen2": ("qwen2", GROUPED | WINDOW | MIXED | {"use_sliding_window": True}),
    "Qwen2.5-VL": ("qwen2_5_vl", {"text_config": GROUPED | MROPE, "vision_config": QWEN_VISION}),
    "Qwen3": ("qwen3", GROUPED | {"head_dim": 24, "tie_word_embeddings": True}),
    "Qwen3-MoE": ("qwen3_moe", GROUPED | EXPERTS | {"num_experts": 4}),
    "Qwen3-VL": ("qwen3_vl", {"text_config": GROUPED | MROPE | {"head_dim": 16}, "vision_config": QWEN_VISION}),
    "Qwen3-Next": ("qwen3_next", GROUPED | DELTA_NET | EXPERTS | {"num_experts": 4}),
    "Qwen3.5": ("qwen3_5_text", GROUPED | DELTA_NET),
    "Gemma 2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "Gemma 3": ("gemma3", {"text_config": GEMMA, "vision_config": VISION}),
    "Gemma 4": (
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "Gemma 4 E": ("gemma4_text", GEMMA4 | {"hidden_size_per_layer_input": 16, "num_kv_shared_layers": 2}),
    "gpt-oss": ("gpt_oss", GROUPED | WINDOW | MIXED | {"head_dim": 16, "num_local_experts": 6}),
    "GPT-2": ("gpt2", SHAPE | {"scale_attn_by_inverse_layer_idx": True}),
    "GPT-NeoX": ("gpt_neox", SHAPE),
    "Phi-2": ("phi", SHAPE | {"partial_rotary_factor": 0.4}),
    "Phi-4": ("phi3", GROUPED),
    "OLMo 2": ("olmo2", GROUPED),
    "OLMo 3": ("olmo3", GROUPED | WINDOW | MIXED),
    "OLMoE": ("olmoe", GROUPED | {"num_experts": 4, "num_experts_per_tok": 2}),
    "SmolLM3": ("smollm3", GROUPED | {"no_rope_layer_interval": 2}),
    "Granite": ("granite", GROUPED | {"residual_multiplier": 0.5, "logits_scaling": 2.0, "attention_multiplier": 0.2}),
    "Granite 4": (
        "granitemoehybrid",
        GROUPED | MAMBA | {"layer_types": ["mamba", "attention", "mamba"], "shared_intermediate_size": 32},
    ),
    "Cohere 2": ("cohere2", GROUPED | WINDOW | MIXED | {"logit_scale": 0.5}),
    "DeepSeek-V3": ("deepseek_v3", SHAPE | LATENT | ROUTED | {"num_attention_heads": 2, "num_key_value_heads": 2}),
    "GLM-4.5": ("glm4_moe", GROUPED | ROUTED | {"head_dim": 16}),
    "LFM2": ("lfm2", GROUPED | {"layer_types": ["conv", "full_attention", "conv"]}),
    "Falcon-H1": ("falcon_h1", GROUPED | MAMBA | {"mamba_d_ssm": 48}),
    "Mamba-2": ("mamba2", SHAPE | {"num_heads": 6, "head_dim": 32, "state_size": 8, "n_groups": 1, "chunk_size": 16}),
}
PLAIN = {"OPT": ("opt", SHAPE | {"ffn_dim": 112}), "BLOOM": ("bloom", SHAPE)}
CHECKPOINTS = (FAST | PLAIN) | {
    "longrope": ("phi3", GROUPED | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 24}),
    "dynamic": ("llama", GROUPED | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
}
# One of each kind of layer, for the tests that vary something other than the architecture.
REPRESENTATIVES = ["Llama", "Gemma 2", "gpt-oss", "Phi-2", "Qwen3.5"]


def pytest_generate_tests(metafunc):
    if "architecture" in metafunc.fixturenames:
        metafunc.parametrize("architecture", REPRESENTATIVES)
    if "case" in metafunc.fixturenames:
        cases = [(name, fast) for name in REPRESENTATIVES for fast in (True, False)] + [(REAL, True)]
        metafunc.parametrize("case", cases, ids=format_case)
    if "any_case" in metafunc.fixturenames:
        cases = [(name, name not in PLAIN) for name in [*FAST, *PLAIN, "longrope", "dynamic", REAL]]
        cases.append(("Gemma 4 E", False))
        metafunc.parametrize("any_case", cases, ids=format_case)


def format_case(case):
    return f"{case[0].split('/')[-1].replace(' ', '')}-{'fast' if case[1] else 'plain'}"


def get_auto_class(config):
    is_multimodal = hasattr(config, "vision_config") and config.model_type != "gemma3"
    return AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM


@pytest.fixture(scope="session")
def tested_paths():
    return {"Fast": list(FAST), "Plain": list(PLAIN)}


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Maps an architecture name to a checkpoint directory. A hub id is returned unchanged."""
    transformers.logging.disable_progress_bar()

    @cache
    def save(name):
        if name not in CHECKPOINTS:
            return name
        model_type, settings = CHECKPOINTS[name]
        torch.manual_seed(0)
        config = AutoConfig.for_model(model_type, **copy.deepcopy(settings))
        module = get_auto_class(config).from_config(config)
        # At the usual scale attention is nearly uniform, and a wrong mask or position would be undetectable.
        for parameter in module.requires_grad_(False).parameters():
            parameter += torch.randn_like(parameter) * 0.15
        # The sampler must ignore these sampling settings.
        module.generation_config.update(
            do_sample=True, top_k=2, top_p=0.3, temperature=0.1, repetition_penalty=3.0, eos_token_id=[2, 7]
        )
        directory = tmp_path_factory.mktemp("checkpoint")
        module.save_pretrained(directory)
        return str(directory)

    return save


@pytest.fixture(scope="session")
def engine(checkpoint, load_reference):
    """Loads a model, and asserts that it uses the expected backend."""

    @cache
    def load(name, fast=True, *, device="cpu", dtype="float32"):
        # The engine warns whenever it disables a fusion, Triton or CUDA graphs.
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*will be slower")
            if device == "cuda" and (name not in ("Llama", "Gemma 2") or dtype == "float16"):
                # transformers' grouped expert products wait for the device in other dtypes than bfloat16.
                warnings.filterwarnings("default", ".*without CUDA graphs")
            model = load_model(checkpoint(name), device=device, dtype=dtype)
        assert model.fast == (name not in PLAIN), model.why_plain
        assert not model.fast or (model.packed_backend.kernels is not None) == (device == "cuda")
        if not fast and model.fast:
            module = load_reference(name, device, dtype)
            return dataclasses.replace(model, packed_backend=None, plain_backend=TransformersBackend(module))
        return model

    return load


@pytest.fixture(scope="session")
def load_reference(checkpoint):
    @cache
    def load(name, device="cpu", dtype="float32"):
        attention = "eager" if name == "Gemma 2" else None
        auto_class = get_auto_class(AutoConfig.from_pretrained(checkpoint(name)))
        module = auto_class.from_pretrained(checkpoint(name), dtype=dtype, attn_implementation=attention)
        module.generation_config = transformers.GenerationConfig()
        return module.to(device).requires_grad_(False)

    return load


@pytest.fixture(scope="session")
def forward():
    """An unbatched transformers pass: residuals [layers, tokens, width] and logits [tokens, vocabulary]."""

    def run(module, tokens):
        names = ("model.norm", "language_model.norm", "ln_f", "final_layernorm", "final_layer_norm")
        names += ("embedding_norm", "norm_f")
        norm = next(
            m
            for name, m in module.named_modules()
            if name.endswith(names) and "layers" not in name and "visual" not in name
        )
        last = []
        with norm.register_forward_pre_hook(lambda _, args: last.append(args[0])):
            output = module(torch.tensor([tokens], device=module.device), output_hidden_states=True)
        # The last of `hidden_states` has been through the final norm.
        states = output.hidden_states[:-1]
        if module.config.model_type == "mamba2" and torch.equal(states[-1], last[0]):
            # Up to transformers 5.17 its hidden states begin after the first block.
            states = (module.get_input_embeddings().weight[None, list(tokens)], *states[:-1])
        residuals = torch.cat([*states, last[0].view(1, len(tokens), -1)])
        return residuals.float().cpu(), output.logits[0].float().cpu()

    return run


@pytest.fixture(scope="session")
def run_capture():
    """Runs `capture`, and returns each sequence's arrays as tensors by name."""

    def run(model, sequences, firsts, layers=None, top_k=5, **options):
        layers = range(model.n_layers) if layers is None else layers
        results = {}
        for batch in capture(model, sequences, firsts, layers, top_k, **options):
            counts = [len(firsts[i]) if np.ndim(firsts[i]) else len(sequences[i]) - firsts[i] for i in batch.indices]
            assert batch.residuals.shape == (len(layers), sum(counts), model.width)
            assert batch.residuals.flags.c_contiguous
            assert (batch.top_ids.dtype, batch.top_logits.dtype) == (np.int32, np.float32)
            residuals = torch.from_numpy(batch.residuals).view(model.dtype).float()
            columns = {"residuals": residuals.split(counts, dim=1)} | {
                name: torch.from_numpy(getattr(batch, name)).split(counts)
                for name in ("top_ids", "top_logits", "logsumexp", "next_logprob")
            }
            for offset, index in enumerate(batch.indices):
                assert index not in results
                results[index] = {name: parts[offset] for name, parts in columns.items()}
        return [results[index] for index in range(len(sequences))]

    return run


@pytest.fixture(scope="session")
def sequences():
    """Mixed lengths, nested shared prefixes, a duplicate, a prefix of another, and a single token."""
    rng = np.random.default_rng(0)
    a, b, c, d = (tuple(rng.integers(3, VOCABULARY, n).tolist()) for n in (70, 25, 65, 4))
    return [a + b, d, a[:30] + b, a + d, c, a[:12], d, (5,), a[:30] + b[:5] + d, c[:64] + b, b + d]
