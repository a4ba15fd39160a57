import copy
import dataclasses
import functools
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama

from layertap.pipelines.engine import (
    ModelError,
    Request,
    Sampler,
    capture,
    elementwise_rewrites,
    load_model,
    torch_attention,
)
from layertap.pipelines.engine.attention_spec import AttentionMask
from layertap.pipelines.engine.backend_selection import build_model
from layertap.pipelines.engine.forward_context import current_context
from layertap.pipelines.engine.kv_cache import PagedKVCache
from layertap.pipelines.engine.memory import get_free_host_bytes


def test_describes_the_model_quietly(checkpoint, capfd):
    source = checkpoint("Llama")
    capfd.readouterr()
    model = load_model(source)
    assert (model.fast, model.why_plain, model.n_layers, model.width) == (True, None, 4, 96)
    assert model.stop_tokens == {2, 7}
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_falls_back_when_a_module_mixes_tokens_outside_attention(
    dtype, device, checkpoint, load_reference, forward, run_capture, monkeypatch
):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x.cumsum(1))
    model = load_model(checkpoint("Llama"), device=device, dtype=dtype)
    assert not model.fast
    assert "capture differs from transformers at layer 1" in model.why_plain
    expected, _ = forward(load_reference("Llama", device, dtype), (4, 5, 6))
    torch.testing.assert_close(run_capture(model, [(4, 5, 6)], [0])[0]["residuals"], expected)


@pytest.mark.parametrize("name", ["Llama", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_small_shift_in_bfloat16_fails_the_check(name, device, checkpoint, monkeypatch):
    forward = modeling_llama.LlamaDecoderLayer.forward

    def shift_fast_path(self, *args, **kwargs):
        is_shifted = current_context.get() and self.self_attn.layer_idx == 1
        return forward(self, *args, **kwargs) * (1.03 if is_shifted else 1)

    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "forward", shift_fast_path)
    assert "at layer 2" in load_model(checkpoint(name), device=device, dtype="bfloat16").why_plain


def test_falls_back_when_only_later_pages_decode_wrongly(device, checkpoint, monkeypatch):
    decode = PagedKVCache.decode

    def reuse_first_page(self, tokens, positions, slots, page_table, hooks):
        return decode(self, tokens, positions, slots, page_table[:, :1].expand_as(page_table), hooks)

    monkeypatch.setattr(PagedKVCache, "decode", reuse_first_page)
    assert "decoding differs" in load_model(checkpoint("Llama"), device=device).why_plain


def test_checks_a_window_that_is_longer_than_the_reference(load_reference, tmp_path, monkeypatch):
    module = copy.deepcopy(load_reference("Mistral"))
    module.config.sliding_window = 4096
    module.save_pretrained(tmp_path)
    build_tile = torch_attention._build_tile
    monkeypatch.setattr(torch_attention, "_build_tile", lambda tree, start, _: build_tile(tree, start, AttentionMask()))
    assert "tree attention operator differs" in load_model(str(tmp_path), device="cpu").why_plain


def test_one_wrong_row_fails_the_check_in_float32(checkpoint, monkeypatch):
    decode = PagedKVCache.decode

    def change_one_token(self, tokens, *arguments):
        return decode(self, tokens + (torch.arange(len(tokens)) == 2), *arguments)

    monkeypatch.setattr(PagedKVCache, "decode", change_one_token)
    assert "decoding differs" in load_model(checkpoint("Llama"), device="cpu").why_plain


def test_a_quantizer_that_replaces_forward_is_kept(load_reference):
    module, calls = copy.deepcopy(load_reference("Llama")), []
    projection = module.model.layers[0].self_attn.q_proj

    def quantize_input(x):
        calls.append(x.shape)
        return torch.nn.functional.linear(x + 1e-7, projection.weight)

    projection.forward = quantize_input
    model = build_model(lambda: module)
    calls.clear()
    list(capture(model, [(4, 5, 6), (7, 8)], [0, 0], [1], 0))
    assert model.fast and calls == [(1, 5, 96)]


def test_a_wrong_rewrite_is_undone_with_a_warning(checkpoint, monkeypatch):
    monkeypatch.setattr(elementwise_rewrites, "_apply_rms_norm", lambda weight, eps, x: x)
    with pytest.warns(match="without fused operations: .* at layer 1"):
        assert load_model(checkpoint("Llama"), device="cpu").fast


def test_an_unimplemented_attention_argument_leads_to_the_plain_path(checkpoint, monkeypatch):
    forward = modeling_llama.LlamaAttention.forward
    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", lambda *a, **k: forward(*a, **k, temperature=0.5))
    assert "attention argument temperature" in load_model(checkpoint("Llama"), device="cpu").why_plain


def test_a_mask_of_another_shape_leads_to_the_plain_path(checkpoint, monkeypatch):
    def hide_distant_keys(batch, head, query, key):
        return query - key < 1000

    create_mask = functools.partial(modeling_llama.create_causal_mask, and_mask_function=hide_distant_keys)
    monkeypatch.setattr(modeling_llama, "create_causal_mask", create_mask)
    assert "mask is not causal" in load_model(checkpoint("Llama"), device="cpu").why_plain


def test_the_docs_list_the_tested_models(tested_paths):
    page = (Path(__file__).parents[3] / "docs/engine.md").read_text()
    rows = re.findall(r"^\| (Fast|Plain) \| (.*?) \|", page, re.MULTILINE)
    assert {path: names.split(", ") for path, names in rows} == tested_paths


def test_rejects_a_model_whose_logits_bypass_the_last_block(checkpoint, monkeypatch):
    forward = modeling_llama.LlamaModel.forward

    def add_skip_connection(self, input_ids, **options):
        output = forward(self, input_ids=input_ids, **options)
        output.last_hidden_state = output.last_hidden_state + self.embed_tokens(input_ids)
        return output

    monkeypatch.setattr(modeling_llama.LlamaModel, "forward", add_skip_connection)
    with pytest.raises(ModelError, match="does not reproduce its logits"):
        load_model(checkpoint("Llama"))


def test_rejects_a_checkpoint_without_a_head(load_reference, tmp_path):
    load_reference("Llama").model.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"lacks 1 of its weights, such as lm_head\.weight"):
        load_model(str(tmp_path))


def test_a_directory_without_a_model_raises_a_one_line_error(tmp_path):
    with pytest.raises(ModelError, match="cannot load") as caught:
        load_model(str(tmp_path))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("fast", [True, False])
def test_values_that_are_not_finite_are_an_error(fast, device, checkpoint, run_capture, tmp_path):
    module = AutoModelForCausalLM.from_pretrained(checkpoint("Llama"))
    module.get_input_embeddings().weight.data[9] = 1e6
    module.save_pretrained(tmp_path)
    model = load_model(str(tmp_path), device=device, dtype="float16")
    model = model if fast else dataclasses.replace(model, packed_backend=None)
    for top_k in (5, 0):
        with pytest.raises(ModelError, match="NaN or infinite"):
            run_capture(model, [(4, 9, 5)], [2], top_k=top_k)
    for temperature in (0, 1):
        sampler = Sampler(model, temperature, 0.9, 4, 3, ())
        sampler.add(Request(0, (4, 9, 5), 0))
        with pytest.raises(ModelError, match="NaN or infinite"):
            list(sampler.run())


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {}, 8192),
        ("0::/", {"memory.max": "max"}, 8192),
        ("0::/", {"memory.max": "5000", "memory.current": "3000", "memory.stat": "anon 1\nfile 500"}, 2500),
        ("0::/job/step", {"job/memory.max": "5000", "job/memory.current": "1000"}, 4000),
        ("3:memory:/x", {"memory/memory.limit_in_bytes": "900", "memory/memory.usage_in_bytes": "100"}, 800),
    ],
)
def test_free_memory_honours_containers(membership, files, expected, tmp_path):
    files = {f"cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"meminfo": "MemAvailable: 8 kB", "self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert get_free_host_bytes(tmp_path, tmp_path / "cgroup") == expected


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_model_spread_over_gpus_matches_one_gpu(checkpoint, engine, run_capture, sequences):
    spread = load_model(checkpoint("Llama"), device="auto")
    assert spread.fast
    actual, expected = (
        run_capture(model, sequences[1:4], [0] * 3) for model in (spread, engine("Llama", device="cuda"))
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
