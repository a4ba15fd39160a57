"""Fixtures import lazily, so that the engine's tests run with only torch and transformers installed."""

import os
import shutil
import string
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

# Ray workers must import test modules to unpickle their functions, whatever their working directory.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]))

CHAT_TEMPLATE = (
    "<s>{{ strftime_now('%Y') }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content | trim }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
# The tokens that the tiny model generates, with their relative frequencies.
PHRASES = {" so": 55, " v = 3.": 1.2, " v = 4.": 1.2, " \\boxed{3}": 13, " \\boxed{4}": 13, "</s>": 17}


@pytest.fixture
def ray():
    """Start the embedded Ray, which later tests reuse."""
    from layertap import cluster

    cluster.connect()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The directory of a random two-block model. Its head's bias makes it answer 3 or 4, usually boxed."""
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models, processors

    vocabulary = list(dict.fromkeys(["<s>", "</s>", "<turn>", "<unk>", *string.printable, *PHRASES]))
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=CHAT_TEMPLATE
    )
    tokenizer.add_tokens(["<turn>"], special_tokens=True)
    torch.manual_seed(0)
    config = transformers.PhiConfig(
        vocab_size=len(vocabulary), hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4,
        max_position_embeddings=256, initializer_range=0.2, bos_token_id=0, eos_token_id=1,
    )  # fmt: skip
    model = transformers.PhiForCausalLM(config)
    with torch.no_grad():
        model.lm_head.weight *= 0.1
        model.lm_head.bias.copy_(torch.tensor([PHRASES.get(token, 1e-3) for token in vocabulary]).log() * 0.7)
    directory = tmp_path_factory.mktemp("tiny-model")
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="session")
def questions_file(tmp_path_factory):
    """A CSV file of 40 prompts whose gold answer is 3."""
    path = tmp_path_factory.mktemp("files") / "questions.csv"
    rows = (f"Question {'x' * (i % 5)}{i}?,Work it out. #### 3,t{i % 7}\n" for i in range(40))
    path.write_text("question,answer,topic\n" + "".join(rows))
    return path


@pytest.fixture
def forbid_model_loading(monkeypatch):
    """Return a function after whose call starting a model actor or loading a tokenizer fails the test."""

    def install_patches():
        monkeypatch.setattr("layertap.cluster.Executor.create_actor_pool", lambda *_: pytest.fail("a model was loaded"))
        monkeypatch.setattr(
            "layertap.pipelines.datasets.models.ModelFiles._load", lambda *_: pytest.fail("files were read")
        )

    return install_patches


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Return a function that runs a command in this process, and returns its exit `code`, `out` and `err`."""
    from layertap.cli.main import main

    def run_command(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["layertap", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=exit_info.value.code or 0, out=out, err=err)

    return run_command


@pytest.fixture(scope="session")
def add_planted_dataset():
    """Return a function that adds a dataset of texts with synthetic activations to a store, without running a model.

    `residuals` is float32 [layers, texts, width], at each text's last token. `top` is (token ids, probabilities).
    """
    import numpy as np
    import polars as pl

    from layertap.store import CaptureSpec, Dataset, Framing, Model, Source, Store, commits
    from layertap.store.keys import compute_digest, compute_tokens_key
    from layertap.store.unit_writer import Span, UnitWriter
    from layertap.store.views import SEQUENCES, get_id_prefix

    def add_dataset(path, name, columns, residuals, top=None, model="planted", group=None):
        store, rows = Store.create(path), pl.DataFrame(columns)
        record = Model(
            model,
            compute_digest(model),
            None,
            "float32",
            len(residuals),
            residuals.shape[2],
            4096,
            None,
            False,
            "2027-01-01",
        )
        if record not in store.list_models():
            tokens = [".", " .", *map(str, range(2, 4096))]
            commits.add_model(
                store, record, pl.DataFrame({"token_id": range(4096), "token": tokens, "is_special": False})
            )
        token_ids = [list(text.encode()) for text in rows["text"]]
        rows = rows.with_columns(
            pl.Series("sequence_id", [f"{get_id_prefix(model, name)}{i}" for i in range(len(rows))]),
            pl.Series("token_ids", token_ids, SEQUENCES["token_ids"]),
            pl.lit(None, SEQUENCES["token_roles"]).alias("token_roles"),
            pl.Series("tokens_key", list(map(compute_tokens_key, token_ids))),
        )
        top_ids, probs = top or (np.tile(np.arange(3), (len(rows), 1)), np.full((len(rows), 3), 0.25))
        layers = list(range(len(residuals)))
        capture = CaptureSpec("last", layers, probs.shape[1])
        framing = Framing(source_name=name)
        commits.add_dataset(
            store,
            Dataset(model, name, Source(), framing, group, None, capture, compute_digest(rows.write_json())),
            rows,
        )
        writer = UnitWriter(store.log, record.weights, "float32", layers)
        spans = [Span(key, len(ids) - 1, len(ids)) for key, ids in zip(rows["tokens_key"], token_ids, strict=True)]
        zeros = np.zeros(len(rows), np.float32)
        writer.append(
            spans,
            residuals.astype(np.float32),
            top_ids.astype(np.int32),
            np.log(probs).astype(np.float32),
            zeros,
            zeros,
        )
        writer.commit()
        return store

    return add_dataset


@pytest.fixture(scope="session")
def read_files():
    """Return a function that reads all files under a directory into a mapping from relative path to bytes."""
    return lambda directory: {
        str(path.relative_to(directory)): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()
    }


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 1 MB, in the mount namespace of a child process."""
    script = 'mount -t tmpfs -o size=1m none "$0" && echo mounted && exec cat'
    if not shutil.which("unshare"):
        pytest.skip("needs unshare")
    (mount := tmp_path / "disk").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--mount", "sh", "-c", script, mount], **pipes) as process:
        if not process.stdout.readline():
            pytest.skip("needs permission to create a mount namespace")
        yield Path(f"/proc/{process.pid}/root{mount}")
