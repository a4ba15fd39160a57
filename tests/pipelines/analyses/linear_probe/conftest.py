import hashlib
import json

import numpy as np
import polars as pl
import pytest

from layertap.store import CaptureSpec, Dataset, Framing, Model, Source, Store, commits
from layertap.store.keys import compute_digest, compute_tokens_key
from layertap.store.unit_writer import Span, UnitWriter
from layertap.store.views import SEQUENCES, get_id_prefix


@pytest.fixture(scope="session")
def add_sequences():
    """Add a dataset with the `activations` [layers, sequences, tokens, width], from layer 1.

    With `roles`, it contains conversations. The site mlp_output stores the negated activations.
    """

    def add_dataset(path, name, activations, model="planted", roles=None, **columns):
        layer_count, sequence_count, length, width = activations.shape
        store = Store.create(path)
        record = Model(model, compute_digest(model), None, "float32", layer_count + 1, width, 64, None, False, "2027")
        if record not in store.list_models():
            tokens = {"token_id": range(64), "token": [f" t{i}" for i in range(64)], "is_special": False}
            commits.add_model(store, record, pl.DataFrame(tokens))
        words = [hashlib.sha256(f"{name} {i}".encode()).hexdigest()[:12] for i in range(sequence_count)]
        texts = [json.dumps([{"role": "user", "content": word}]) for word in words] if roles else words
        token_ids = [np.random.default_rng(int(word, 16)).integers(64, size=length).tolist() for word in words]
        keys = list(map(compute_tokens_key, token_ids))
        rows = pl.DataFrame({"text": texts} | columns).with_columns(
            sequence_id=pl.Series([f"{get_id_prefix(model, name)}{i}" for i in range(sequence_count)]),
            token_ids=pl.Series(token_ids, dtype=SEQUENCES["token_ids"]),
            token_roles=pl.Series([roles] * sequence_count, dtype=SEQUENCES["token_roles"]),
            tokens_key=pl.Series(keys),
        )
        layers = list(range(1, layer_count + 1))
        capture = CaptureSpec("all", layers, 0, sites=["residual", "mlp_output"])
        framing = Framing(style="chat" if roles else "raw", conversations=bool(roles), source_name=name)
        commits.add_dataset(store, Dataset(model, name, Source(), framing, None, None, capture, name), rows)
        writer = UnitWriter(store.log, record.weights, "float32", [*layers, *(("mlp_output", i) for i in layers)])
        planes = np.concatenate([activations, -activations]).astype(np.float32).reshape(2 * layer_count, -1, width)
        no_logits = np.empty((planes.shape[1], 0), np.float32)
        writer.append([Span(key, 0, length) for key in keys], planes, *[no_logits] * 4)
        writer.commit()
        return store

    return add_dataset
