"""A model's identity and dtype in a store, for directories and for a mock hub on loopback."""

import hashlib
import json
import os
import shutil
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import transformers
from huggingface_hub import HfApi, constants

from layertap.cluster import Placement
from layertap.pipelines import InputError, engine, status
from layertap.pipelines.analyses.dataset_checks import warn_about_dataset
from layertap.pipelines.datasets import models
from layertap.pipelines.progress import Progress
from layertap.pipelines.stages.model_loading import load_model_on_devices
from layertap.store import Adapter, Store, commits
from layertap.store.unit_writer import Span, UnitWriter

TOKENS = list(range(5, 20))


@pytest.fixture
def store(tmp_path):
    return Store.create(tmp_path / "store")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """`repositories` maps a hub id to its directories by commit, the newest last. `downloads` lists full downloads."""
    state = SimpleNamespace(repositories={}, downloads=[])

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, _, remainder = self.path.partition("?")[0].lstrip("/").partition("/resolve/")
            revision, _, filename = remainder.partition("/")
            directories = state.repositories.get(repository, {})
            commit = list(directories)[-1] if directories and revision == "main" else revision
            exists = commit in directories and (directories[commit] / filename).is_file()
            content = (directories[commit] / filename).read_bytes() if exists else b""
            self.send_response(200 if exists else 404)
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
            if commit in directories:
                self.send_header("X-Repo-Commit", commit)
            if not exists:
                self.send_header("X-Error-Code", "EntryNotFound")
            if byte_range := self.headers["Range"]:
                content = content[: int(byte_range.partition("-")[2]) + 1]
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command == "GET":
                state.downloads += [filename] if exists and not byte_range else []
                self.wfile.write(content)

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        monkeypatch.setattr("transformers.utils.hub._hf_api", HfApi(endpoint))
        yield state
        server.shutdown()


def save_adapter(base, directory, seed=0, base_name=None):
    """Save a LoRA adapter for `base`, and return the adapted model's logits."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(target_modules=["q_proj", "fc2"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(directory)
    if base_name:
        update_json(directory / "adapter_config.json", base_model_name_or_path=base_name)
    return model(torch.tensor([TOKENS])).logits[0].detach()


def update_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def resolve_on_gpu(store, name):
    return models.resolve_model(store, str(name), "auto", lambda: False)


def add_activations(store, model):
    commits.add_model(store, model.record, model.vocabulary)
    writer, zeros = UnitWriter(store.log, model.record.weights, "float32", [0]), np.zeros(1, np.float32)
    residuals, top_ids = np.zeros((1, 1, 32), np.float32), np.zeros((1, 1), np.int32)
    writer.append([Span("0" * 32, 0, 1)], residuals, top_ids, zeros[None], zeros, zeros)
    writer.commit()


def assert_logits_match(model, expected):
    loaded_model = load_model_on_devices(model.record, model.files, Placement(1, 0, 1, torch.get_num_threads(), 1.0))
    (batch,) = engine.capture(loaded_model, [TOKENS], [0], [0], 5)
    np.testing.assert_allclose(batch.top_logits, expected.topk(5).values, atol=1e-4)


def test_identity_covers_the_adapter_and_its_base(store, tiny_model, tmp_path):
    base, adapter = shutil.copytree(tiny_model, tmp_path / "base"), tmp_path / "adapter"
    expected = save_adapter(base, adapter)
    add_activations(store, model := resolve_on_gpu(store, adapter))
    assert_logits_match(model, expected)
    assert model.record.weights != resolve_on_gpu(store, base).record.weights
    assert resolve_on_gpu(store, adapter).record == model.record
    assert resolve_on_gpu(store, shutil.copytree(adapter, tmp_path / "copy")).record.weights == model.record.weights

    update_json(base / "config.json", layer_norm_eps=0.1)
    with pytest.raises(InputError, match="a different version of its base model"):
        resolve_on_gpu(store, adapter)
    with pytest.raises(InputError, match=f"copy of {base} differs"):
        model.files.verify_revision(model.record)
    shutil.copy(f"{tiny_model}/config.json", base)
    assert resolve_on_gpu(store, adapter).record.weights == model.record.weights
    save_adapter(base, adapter, seed=1)
    with pytest.raises(InputError, match="with different weights"):
        resolve_on_gpu(store, adapter)


def test_a_store_made_with_an_ignored_adapter_is_not_extended(store, tiny_model, add_planted_dataset, tmp_path):
    directory = shutil.copytree(tiny_model, tmp_path / "model")
    expected = save_adapter(tiny_model, directory, base_name="lab/elsewhere")
    model = resolve_on_gpu(store, directory)
    assert_logits_match(model, expected)
    assert models.explain_ignored_adapter(model.record) is None
    # Version 0.2.0 fingerprinted the adapter's files without applying them.
    old_record = replace(model.record, revision=models._hash_file_contents(directory), adapter=None)
    add_activations(store, replace(model, record=old_record))
    with pytest.raises(InputError, match=r"ignored its adapter, so .* are the base model's.*another --store"):
        resolve_on_gpu(store, directory)
    add_planted_dataset(store.path, "a", {"text": ["a"]}, np.zeros((1, 1, 32)), model=str(directory))
    commits.add_model(store, old_record, model.vocabulary)
    assert "ignored its adapter" in status(store)["warnings"].explode().item()
    with pytest.warns(UserWarning) as warnings:
        warn_about_dataset(store, store.list_datasets()[0], Progress())
    assert "ignored its adapter" in str(warnings[0].message)


def test_an_adapter_tokenizer_takes_precedence(store, tiny_model, tmp_path):
    save_adapter(tiny_model, adapter := tmp_path / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    assert resolve_on_gpu(store, adapter).tokenizer.encode_texts(["ab"])[0].token_ids == tokenizer("ab").input_ids
    tokenizer.add_tokens(["ab"])
    tokenizer.chat_template = None
    tokenizer.save_pretrained(adapter)
    model = resolve_on_gpu(store, adapter)
    assert model.tokenizer.encode_texts(["ab"])[0].token_ids == [0, len(tokenizer) - 1]
    assert not model.record.has_chat_template


def test_a_hub_adapter_stays_at_the_first_revisions_of_itself_and_its_base(store, hub, tiny_model, tmp_path):
    base, adapter = shutil.copytree(tiny_model, tmp_path / "base"), tmp_path / "adapter"
    expected = save_adapter(base, adapter, base_name="lab/base")
    hub.repositories = {"lab/base": {"a" * 40: base}, "lab/adapter": {"b" * 40: adapter}}
    add_activations(store, model := resolve_on_gpu(store, "lab/adapter"))
    assert model.record.adapter == Adapter("b" * 40, base="lab/base", base_revision="a" * 40, base_stamp=None)
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]

    update_json(shutil.copytree(base, tmp_path / "newer") / "config.json", layer_norm_eps=0.1)
    hub.repositories["lab/base"]["c" * 40] = tmp_path / "newer"
    assert resolve_on_gpu(store, "lab/adapter").record == model.record
    assert_logits_match(resolve_on_gpu(store, "lab/adapter"), expected)
    assert resolve_on_gpu(Store.create(tmp_path / "other"), "lab/adapter").record.weights != model.record.weights


def test_a_missing_base_model_is_named(store, tiny_model, tmp_path):
    save_adapter(tiny_model, adapter := tmp_path / "adapter", base_name="/no/such/base")
    with pytest.raises(InputError, match="base_model_name_or_path='/no/such/base' in adapter_config"):
        resolve_on_gpu(store, adapter)


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [("bfloat16", "sharded"), ("float16", "single"), ("float32", "single"), ("bfloat16", "pickled")],
)
def test_dtype_is_read_from_the_weights_if_the_config_has_none(dtype, layout, store, hub, tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model, tmp_path / "model")
    os.remove(directory / "model.safetensors")
    module = transformers.AutoModelForCausalLM.from_pretrained(tiny_model, dtype=dtype)
    if layout == "pickled":
        torch.save(module.state_dict(), directory / "pytorch_model.bin")
    else:
        module.save_pretrained(directory, max_shard_size="20KB" if layout == "sharded" else "1GB")
    update_json(directory / "config.json", dtype=None)
    hub.repositories["lab/model"] = {"a" * 40: directory}
    assert resolve_on_gpu(store, directory).record.dtype == dtype
    assert resolve_on_gpu(store, "lab/model").record.dtype == dtype
    assert not [name for name in hub.downloads if name.endswith((".safetensors", ".bin"))]


@pytest.mark.parametrize("model_type", ["mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "llama4"])
def test_a_vision_language_model_is_described_by_its_text_decoder(model_type, store, tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model, tmp_path / "model")
    (config := transformers.AutoConfig.for_model(model_type)).save_pretrained(directory)
    template = (directory / "chat_template.jinja").read_text()
    (directory / "chat_template.jinja").unlink()
    (directory / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    record, text_config = resolve_on_gpu(store, directory).record, config.text_config
    assert (record.n_layers, record.width) == (text_config.num_hidden_layers + 1, text_config.hidden_size)
    assert record.has_chat_template


@pytest.mark.parametrize("model_type", ["t5", "florence2"])
def test_an_encoder_decoder_model_is_rejected(model_type, store, tmp_path):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path / "model")
    with pytest.raises(InputError, match="needs a causal language model"):
        resolve_on_gpu(store, tmp_path / "model")


def test_a_missing_shard_is_named(store, tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model, tmp_path / "model")
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "shard-2.safetensors"}}))
    with pytest.raises(InputError, match=r"shard-2\.safetensors is missing"):
        resolve_on_gpu(store, directory)


def test_a_load_error_without_a_message_is_reported_by_its_type():
    with pytest.raises(InputError, match="cannot be loaded: OSError"), models._translate_load_errors("lab/model"):
        raise OSError
