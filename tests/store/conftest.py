import numpy as np
import polars as pl
import pytest

from layertap.store import SITES, CaptureSpec, Dataset, Framing, Model, Source, Store, commits
from layertap.store.activations import ActivationIndex
from layertap.store.keys import compute_tokens_key
from layertap.store.records import split_site_layer
from layertap.store.unit_writer import Span, UnitWriter
from layertap.store.views import OFFSETS, ROLE, SEQUENCES, get_id_prefix


def flip_a_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.fixture(
    params=[flip_a_bit, lambda c: c[:-9], lambda c: b"", lambda c: None], ids=["bit", "truncated", "empty", "deleted"]
)
def corrupt_file(request):
    """Damages one file of a store."""

    def corrupt(store, name):
        content = request.param(store.backend.read(name))
        store.backend.remove(name) if content is None else store.backend.write(name, content)

    return corrupt


@pytest.fixture(scope="session")
def begin_unit():
    """Starts a unit of one sequence, whose residuals are `values` [rows, width], and leaves it uncommitted."""

    def begin(store, key, values, weights="w"):
        writer, zeros = UnitWriter(store.log, weights, "float32", [0]), np.zeros((len(values), 1), np.float32)
        writer.append(
            [Span(key, 0, len(values))], values[None], zeros.astype(np.int32), zeros, zeros[:, 0], zeros[:, 0]
        )
        return writer

    return begin


@pytest.fixture(scope="session")
def read_residuals():
    """Reads the residuals of a sequence that `begin_unit` wrote, through a newly opened store."""

    def read(store, key, positions):
        reopened = Store.open(store.path)
        units = reopened.list_units(weights="w")
        index = ActivationIndex(reopened.backend, units, units[0]["arrays"]["residuals"]["width"])
        spans = pl.DataFrame({"tokens_key": key, "first": positions}).with_columns(stop=pl.col("first") + 1)
        return index.select_spans(spans).read_residuals(0)

    return read


class SyntheticCapture:
    """Registers datasets and captures them without a model. An activation is a function of its token and site layer."""

    def __init__(self, path, dtype="float32"):
        self.store = Store.create(path)
        self.model = Model("synthetic", "0", None, dtype, 4, 4, 256, None, True, "2027-01-01")
        vocabulary = pl.DataFrame({"token_id": range(256), "token": list(map(chr, range(256))), "is_special": False})
        commits.add_model(self.store, self.model, vocabulary)

    @staticmethod
    def compute_activations(token_ids, positions, layer, site="residual"):
        """float32 [rows, 4], exact in bfloat16."""
        columns = np.broadcast_arrays(np.asarray(token_ids), np.asarray(positions) % 256, layer, SITES.index(site))
        return np.stack(columns, axis=1).astype(np.float32)

    def build_table(self, name, texts, roles=None, **columns):
        """Each character is one token. `roles` has a string for each text, with the initial of each token's role."""
        ids, role_names = [list(text.encode()) for text in texts], {role[0]: role for role in ROLE.categories}
        token_roles = [[role_names.get(initial) for initial in row] for row in roles] if roles else [None] * len(ids)
        return pl.DataFrame({"text": texts, **columns}).with_columns(
            pl.Series("sequence_id", [f"{get_id_prefix(self.model.name, name)}{i}" for i in range(len(ids))]),
            pl.Series("token_ids", ids, SEQUENCES["token_ids"]),
            pl.Series("token_roles", token_roles, SEQUENCES["token_roles"]),
            pl.Series("tokens_key", list(map(compute_tokens_key, ids))),
            pl.Series("token_offsets", [[{"start": i, "end": i + 1} for i in range(len(row))] for row in ids], OFFSETS),
        )

    def register(self, name, table, positions="all", layers=(1,), sites=("residual",), top_k=2, **fields):
        capture = CaptureSpec(positions, list(layers), top_k, sites=sites)
        dataset = Dataset(
            self.model.name, name, Source(), Framing(source_name=name), None, None, capture, name, **fields
        )
        commits.add_dataset(self.store, dataset, table)
        return dataset

    def capture(self, dataset):
        """Write one unit for each frame of missing sequences, and return the number of rows written."""
        row_count = 0
        for site_layers, frame in self.store.iterate_missing_captures(dataset):
            spans, token_ids, positions = [], [], []
            for key, ids, ranges in frame.select("tokens_key", "token_ids", "ranges").iter_rows():
                for span in (Span(key, **bounds) for bounds in ranges):
                    spans.append(span)
                    token_ids += ids[span.first : span.stop]
                    positions += range(span.first, span.stop)
            values = np.stack(
                [self.compute_activations(token_ids, positions, *split_site_layer(p)[::-1]) for p in site_layers]
            )
            if self.model.dtype == "bfloat16":
                values = (values.view(np.uint32) >> 16).astype(np.uint16)
            top_ids = np.add.outer(token_ids, np.arange(dataset.capture.top_k)).astype(np.int32)
            logprobs = -np.array(positions, np.float32)
            writer = UnitWriter(self.store.log, self.model.weights, self.model.dtype, site_layers)
            writer.append(spans, values, top_ids, -top_ids.astype(np.float32), -logprobs, logprobs)
            writer.commit()
            row_count += len(positions)
        return row_count

    def add_dataset(self, name, texts, roles=None, columns=None, **settings):
        dataset = self.register(name, self.build_table(name, texts, roles, **columns or {}), **settings)
        self.capture(dataset)
        return dataset

    def assert_activations(self, store, rows, layer=1, site="residual"):
        expected = self.compute_activations(rows["token_id"], rows["position"], layer, site)
        np.testing.assert_array_equal(store.read_activations(rows, layer, site=site), expected)


@pytest.fixture(scope="session")
def create_synthetic():
    return SyntheticCapture


@pytest.fixture
def synthetic(tmp_path):
    return SyntheticCapture(tmp_path / "store", "bfloat16")


@pytest.fixture
def small_parts(monkeypatch):
    """Tables are split into parts of about 100 tokens."""
    monkeypatch.setattr("layertap.store.spool.PART_TOKENS", 100)
