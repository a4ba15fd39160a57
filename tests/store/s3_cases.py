"""Stores on SeaweedFS, behind a proxy that counts traffic and injects faults. test_s3.py runs this file."""

import http.client
import itertools
import json
import pickle
import random
import socket
import subprocess
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import zarr
from obstore.store import S3Store

from layertap import pipelines
from layertap.store import DamagedError, StorageError, Store, StoreError, UnavailableError

KEY, SECRET = "DUMMYKEYOFTHETESTS", "dummy-secret-of-the-tests"
VALUES = np.random.default_rng(0).standard_normal((3000, 64)).astype(np.float32)


class FaultProxy(BaseHTTPRequestHandler):
    """`server.fault(request)` returns None, an HTTP status to respond with, or the name of a fault."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path.startswith("/latest/"):
            self.server.metadata_requests += 1
            return self.send_reply(404, [], b"")
        if isinstance(fault := self.server.fault(self), int):  # Real servers quote the request too.
            return self.send_reply(fault, [], f"<Error><Code>Planted</Code>{self.headers}</Error>".encode())
        if fault == "accepted":
            return self.send_reply(200, [("ETag", '"0"')], b"")
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        upstream.request(self.command, self.path, body, dict(self.headers))
        reply = upstream.getresponse()
        content = reply.read()
        upstream.close()
        self.close_connection = fault in ("no reply", "half a reply")
        if fault != "no reply":
            self.send_reply(
                reply.status, reply.getheaders(), content, len(content) // 2 if fault == "half a reply" else None
            )

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request

    def send_reply(self, status, headers, content, truncate_at=None):
        headers = {k.lower(): v for k, v in headers if k.lower() not in ("transfer-encoding", "connection")}
        headers.setdefault("content-length", len(content))
        head = f"HTTP/1.1 {status} X\r\n" + "".join(f"{k}: {v}\r\n" for k, v in headers.items()) + "\r\n"
        sent = head.encode() + (b"" if self.command == "HEAD" else content[:truncate_at])
        self.server.traffic.append((self.command, self.path, len(sent)))
        self.wfile.write(sent)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with run_server(tmp_path_factory.mktemp("weed")) as proxy:
        yield proxy


@contextmanager
def run_server(directory, volume_count=20):
    """Also used by benchmarks/write_pipeline.py. Each volume is 256 MB."""
    assert [name for _, name in socket.if_nameindex() if name == "lo" or is_up(name)] == ["lo"], "run test_s3.py"
    port = random.SystemRandom().randrange(11_000, 20_000)
    users = [("writer", KEY, ["Admin", "Read", "List", "Write"]), ("reader", "READER", ["Read", "List"])]
    identities = [
        {"name": n, "credentials": [{"accessKey": k, "secretKey": SECRET}], "actions": a} for n, k, a in users
    ]
    (directory / "s3.json").write_text(json.dumps({"identities": identities}))
    options = {
        "dir": directory, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false", "s3": "true",
        "s3.config": directory / "s3.json", "s3.port": port, "filer.port": port + 1, "master.port": port + 2,
        "volume.port": port + 3, "s3.port.iceberg": 0, "master.peers": "none", "master.volumeSizeLimitMB": 256,
        "volume.max": volume_count, "volume.minFreeSpace": "10MiB",
        "filer.localSocket": "f.sock", "s3.localSocket": "s3.sock",
    }  # fmt: skip
    proxy = ThreadingHTTPServer(("127.0.0.1", 0), FaultProxy)
    proxy.socket.listen(128)
    proxy.upstream, proxy.fault, proxy.traffic, proxy.metadata_requests = port, lambda _: None, [], 0
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    with open(directory / "log", "wb") as log, pytest.MonkeyPatch.context() as patch:
        command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
        weed = subprocess.Popen(command, cwd=directory, stdout=log, stderr=log)
        address = f"http://127.0.0.1:{proxy.server_port}"
        settings = {"ENDPOINT_URL": address, "METADATA_ENDPOINT": address, "ACCESS_KEY_ID": KEY}
        for name, value in (settings | {"SECRET_ACCESS_KEY": SECRET}).items():
            patch.setenv(f"AWS_{name}", value)
        try:
            wait_for_bucket(weed, port, directory / "log")
            yield proxy
        finally:
            weed.kill()
            weed.wait()
            for grpc_port in range(port + 10_000, port + 10_004):  # It has no option for the path of these sockets.
                for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{grpc_port}.sock"):
                    path.unlink()


def is_up(interface):
    return "UP" in subprocess.run(["ip", "-br", "link", "show", interface], capture_output=True, text=True).stdout


def wait_for_bucket(weed, port, log):
    while weed.poll() is None:
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", port)).close()
            filer = http.client.HTTPConnection("127.0.0.1", port + 1)
            filer.request("POST", "/buckets/bucket/")
            assert filer.getresponse().status < 300
            return
        time.sleep(0.1)
    pytest.fail(log.read_text())


@pytest.fixture
def url(server):
    """A new store's URL, with a space and an accent in it."""
    yield f"s3://bucket/é {random.SystemRandom().getrandbits(48)}/store"
    server.fault = lambda _: None
    assert server.metadata_requests == 0


def fail_first(count, fault, matches=lambda _: True):
    """Inject `fault` into the first `count` matching requests. `.request_count` counts all matching requests."""

    def inject(request):
        if matches(request):
            inject.request_count = next(counter)
            return fault if inject.request_count <= count else None

    counter, inject.request_count = itertools.count(1), 0
    return inject


def is_commit(request):
    return request.command == "PUT" and "/log/" in request.path and request.path.endswith(".json")


def test_a_study_runs_on_s3_and_a_probe_fetches_only_one_layer(
    server, url, tiny_model, questions_file, tmp_path, run_cli, capsys
):
    import torch
    import transformers

    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("abcdefgh" if i % 2 else "defghijk"), 150)) for i in range(300)]
    pl.DataFrame({"text": texts, "label": np.arange(300) % 2}).write_csv(tmp_path / "texts.csv")
    study = {"models": [tiny_model], "dtype": "float32", "top_k": 3, "k": 8, "max_new_tokens": 6}
    study["datasets"] = [
        {"file": "texts.csv", "text": "text"},
        {"file": str(questions_file), "prompt": "question", "gold": "answer"},
    ]
    study["analyses"] = [{"kind": "linear-probe", "train": "texts", "test": "texts", "layers": "2", "resamples": 100}]
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    run_result = run_cli("run", tmp_path / "study.yaml", "--store", url)
    assert run_result.code == 0, run_result.err

    store = Store.open(url)
    rows = store.tokens(dataset="texts").collect()
    sequence_rows = rows.filter(sequence_id=rows["sequence_id"][-1])
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    with torch.no_grad():
        expected = model(torch.tensor([sequence_rows["token_id"].to_list()]), output_hidden_states=True).hidden_states[
            1
        ][0]
    np.testing.assert_allclose(store.residuals(sequence_rows, 1), expected, atol=1e-4)

    server.traffic.clear()
    probe_result = run_cli(
        "probe", url, "--train", "texts", "--test", "texts", "--layers", 1, "--pool", "mean", "--json"
    )
    fetched, requests = sum(size for _, _, size in server.traffic), len(server.traffic)
    assert probe_result.code == 0, probe_result.err
    assert [
        r["value"] > 0.95
        for r in json.loads(probe_result.out)
        if (r["analysis"], r["metric"]) == ("linear-probe", "auc")
    ] == [True]
    shards = {f"{unit.name}/residuals/c.1.0.0" for unit in store.select_rows(rows).units}
    stored = sum(file.size for file in store.backend.list_files("units") if file.name in shards)
    with capsys.disabled():
        print(f"\nprobe: {fetched:,} bytes in {requests} replies, {fetched / stored:.3f} of the layer's {stored:,}")
    assert stored < fetched <= 1.2 * stored

    for command in (
        ["relabel", "--regex", r"(\d)"],
        ["status"],
        ["report"],
        ["drop", "--dataset", "questions", "-y"],
        ["verify"],
    ):
        result = run_cli(command[0], url, *command[1:])
        assert result.code == 0, result.err
    assert b"<html" in store.read_derived_file("report.html")
    assert {f.name.split("/")[1] for f in store.backend.list_files("units")} == {
        u["path"][6:] for u in store.list_units()
    }
    everything = b"".join(store.backend.map(store.backend.read, [file.name for file in store.backend.list_files("")]))
    for content in (
        everything,
        pickle.dumps(store.select_rows(sequence_rows)),
        (run_result.out + run_result.err).encode(),
    ):
        assert KEY.encode() not in content and SECRET.encode() not in content


def test_zarr_reads_a_unit_and_sparse_reads_fetch_only_their_chunks(server, url, begin_unit, read_residuals):
    values = np.random.default_rng(0).standard_normal((5000, 576)).astype(np.float32)  # Uploaded in parts.
    begin_unit(store := Store.create(url), "a", values).commit()
    assert any("uploadId" in path for _, path, _ in server.traffic)
    object_store = S3Store(
        "bucket", prefix=f"{url[12:]}/{store.list_units()[0]['path']}", client_options={"allow_http": True}
    )
    array = zarr.open_array(zarr.storage.ObjectStore(object_store, read_only=True), path="residuals", mode="r")
    np.testing.assert_array_equal(array[0], values)
    np.testing.assert_array_equal(read_residuals(store, "a", range(5000)), values)
    server.traffic.clear()
    np.testing.assert_array_equal(read_residuals(store, "a", rows := [4999, 3, 2000, 3]), values[rows])
    assert sum(size for _, _, size in server.traffic) < 4 * 2**15


def test_scattered_rows_share_requests(server, url, begin_unit, read_residuals):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((4000, 2048), np.float32)  # 1,000 chunks.
    begin_unit(store := Store.create(url), "a", values).commit()
    server.traffic.clear()
    rows = rng.choice(4000, 500, replace=False)
    np.testing.assert_array_equal(read_residuals(store, "a", rows), values[rows])
    assert sum("/residuals/" in path for _, path, _ in server.traffic) <= 6


def test_table_parts_are_fetched_once_and_can_be_exported(server, url, create_synthetic, small_parts):
    synthetic = create_synthetic(url)
    synthetic.add_dataset("a", [f"text {i}" for i in range(60)])
    rows = synthetic.store.tokens().collect()
    server.traffic.clear()
    assert synthetic.store.tokens().collect().equals(rows)
    assert not any("/tables/" in path for _, path, _ in server.traffic)
    pipelines.export(url, f"{url}-export")
    synthetic.assert_activations(Store.open(f"{url}-export"), rows)


def test_concurrent_commits_get_distinct_numbers(url):
    with ThreadPoolExecutor(8) as pool:
        numbers = list(pool.map(lambda i: Store.create(url).log.commit("study", study=i), range(16)))
    records = Store.open(url).log.records()
    assert len(records) == 16 and [records[number - 1]["study"] for number in numbers] == list(range(16))


def test_a_commit_whose_response_is_lost_is_applied_once(server, url):
    store = Store.create(url)
    server.fault = fail_first(1, "no reply", is_commit)
    assert store.log.commit("study", study=0) == 1 and server.fault.request_count == 2
    assert store.log.commit("study", study=1) == 2
    assert [record["study"] for record in Store.open(url).log.records()] == [0, 1]


def test_a_conflict_with_a_write_that_then_fails_leaves_no_gap(server, url):
    store = Store.create(url)
    server.fault = fail_first(1, 409, is_commit)
    assert store.log.commit("study", study=0) == 1 and len(Store.open(url).log.records()) == 1


@pytest.mark.parametrize("fault", [503, "no reply", "half a reply"])
def test_transient_server_errors_are_retried(server, url, begin_unit, read_residuals, fault):
    store = Store.create(url)
    server.fault = fail_first(4, fault, lambda request: "/residuals/c." in request.path)
    begin_unit(store, "a", VALUES).commit()
    server.fault = fail_first(4, fault, lambda request: "/residuals/c." in request.path)
    np.testing.assert_array_equal(read_residuals(store, "a", range(3000)), VALUES)
    assert server.fault.request_count > 4 and len(store.list_units()) == 1


def test_a_persistent_outage_gives_a_one_line_error_and_repair_drops_nothing(
    server, url, begin_unit, monkeypatch, run_cli
):
    begin_unit(store := Store.create(url), "a", VALUES).commit()
    monkeypatch.setenv("LAYERTAP_STORAGE_SECONDS", "0.1")
    server.fault = lambda request: 503 if "/units/" in request.path else None
    with pytest.raises(UnavailableError, match="HTTP 503 Planted") as raised:
        begin_unit(store, "b", VALUES).commit()
    assert KEY not in "".join(traceback.format_exception(raised.value))
    failed = run_cli("verify", url, "--repair")
    assert failed.code == 1 and failed.err.count("\n") == 1 and KEY not in failed.err
    assert len(store.log.records()) == 1


def test_damage_raises_on_read_and_is_repaired(url, begin_unit, read_residuals, corrupt_file):
    for key in "ab":
        begin_unit(store := Store.create(url), key, VALUES).commit()
    corrupt_file(store, name := f"{store.list_units()[0]['path']}/residuals/c.0.0.0")
    with pytest.raises(DamagedError, match=f"{url}/{name}"):
        read_residuals(store, "a", range(3000))
    assert pipelines.repair(url)["outcome"].to_list() == ["dropped", "cleared"]
    assert pipelines.verify(url) == [] and len({f.name.split("/")[1] for f in store.backend.list_files("units")}) == 1
    np.testing.assert_array_equal(read_residuals(store, "b", range(3000)), VALUES)


def test_an_uncommitted_upload_is_kept_for_the_grace_period(server, url, begin_unit, monkeypatch):
    begin_unit(store := Store.create(url), "a", VALUES).commit()
    server.fault = lambda request: 507 if is_commit(request) else None
    with pytest.raises(StorageError, match="HTTP 507"):
        begin_unit(store, "b", VALUES).commit()
    server.fault = lambda _: None
    store.log.write_table(pl.DataFrame({"a": [1]}))
    assert pipelines.repair(url)["outcome"].to_list() == ["spared"] * 2
    monkeypatch.setattr("layertap.store.maintenance.garbage_collection.GRACE_SECONDS", -5)
    assert pipelines.repair(url)["outcome"].to_list() == ["cleared"] * 2
    assert pipelines.repair(url).is_empty() and len(store.list_units()) == 1


def test_a_server_without_conditional_writes_is_rejected(server, url):
    Store.create(url)
    server.fault = lambda request: "accepted" if request.command == "PUT" else None
    with pytest.raises(StoreError, match="ignores conditional writes"):
        Store.create(url)


def test_wrong_urls_and_credentials_give_one_line_errors(server, url, monkeypatch, run_cli):
    def get_error(path):
        result = run_cli("status", path)
        assert result.code == 1 and result.err.count("\n") == 1 and KEY not in result.err and SECRET not in result.err
        return result.err

    store = Store.create(url)
    assert "not a layertap store" in get_error(f"{url}-other")
    with pytest.raises(StoreError, match="contains other files"):
        Store.create(url.rpartition("/")[0])
    with store.create_visibility_check() as check_visible:
        pickle.loads(pickle.dumps(check_visible))()
    with pytest.raises(StoreError, match="does not see"):
        check_visible()

    for name, value in (("AWS_ENDPOINT_URL", "127.0.0.1:9"), ("AWS_SESSION_TOKEN", f"{SECRET}\r")):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert name in get_error(url)
    monkeypatch.setenv("AWS_BUCKET", "another")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "READER")
    assert store.is_writable and not Store.open(url).is_writable
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "rejected these credentials" in get_error(url)
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "only one of AWS_ACCESS_KEY_ID" in get_error(url)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")  # The client then asks the proxy, which acts as the metadata endpoint.
    assert "found no credentials" in get_error(url) and server.metadata_requests
    server.metadata_requests = 0
