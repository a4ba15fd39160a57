"""Datasets are prepared in this process and committed without activations, so no model actor starts."""

import json
import shutil
from pathlib import Path

import pytest

from layertap.cluster import Executor
from layertap.pipelines import Progress
from layertap.pipelines.api.study_files import build_study
from layertap.pipelines.api.study_runner import prepare_inputs, register_inputs
from layertap.store import Store

FILES = Path(__file__).parent / "files"

# Like Qwen3's template, it renders tools and drops the reasoning of earlier turns.
AGENT_TEMPLATE = (
    "{{ bos_token }}{% if tools %}<turn>system\n{{ tools | tojson }}</s>{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}\n"
    "{% if m.thinking and loop.last %}<think>\n{{ m.thinking }}\n</think>\n\n{% endif %}{{ m.content | trim }}"
    "{% for c in m.tool_calls %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


@pytest.fixture
def make_model(tiny_model, tmp_path):
    """Copy the tiny model with another chat template and, optionally, a tokenizer that adds no start token."""

    def make_model(template=AGENT_TEMPLATE, adds_start_token=True):
        directory = Path(shutil.copytree(tiny_model, tmp_path / "model"))
        (directory / "chat_template.jinja").write_text(template)
        if not adds_start_token:
            backend = json.loads((directory / "tokenizer.json").read_text())
            (directory / "tokenizer.json").write_text(json.dumps(backend | {"post_processor": None}))
        return str(directory)

    return make_model


@pytest.fixture
def prepare_store(tiny_model, tmp_path):
    """Commit a dataset and return the store. `source` is a list of rows, a path or the name of a file in `files`."""

    def prepare_store(source, settings=None, model=tiny_model, **columns):
        path = tmp_path / "rows.jsonl" if isinstance(source, list) else FILES / source
        if isinstance(source, list):
            path.write_text("\n".join(map(json.dumps, source)))
        values = {"models": [model], "datasets": [{"file": path, **columns}], "dtype": "float32", "max_new_tokens": 16}
        store = Store.create(tmp_path / "store")
        study = build_study(values, settings or {})
        register_inputs(store, prepare_inputs(store, study, dry_run=True, executor=Executor(None, Progress())))
        return store

    return prepare_store


@pytest.fixture
def decode_rows():
    """Return the text of each stored row's token ids, or of those with one role."""

    def decode_rows(store, role=None, column="token_ids"):
        dataset = store.list_datasets()[-1]
        pieces, texts = store.read_vocabulary(dataset.model)["token"], []
        for ids, roles in store.read_inputs(dataset).select(column, "token_roles").rows():
            texts.append("".join(pieces[i] for n, i in enumerate(ids) if role is None or roles[n] == role))
        return texts

    return decode_rows
