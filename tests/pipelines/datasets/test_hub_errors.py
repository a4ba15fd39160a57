"""Error messages for gated and missing models, with a mock hub on loopback."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        is_gated = "/gated/" in self.path
        self.send_response(403 if is_gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if is_gated else "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            "lab/gated",
            "lab/gated is gated; accept its terms at https://huggingface.co/lab/gated and run `hf auth login`",
        ),
        ("lab/absent", "lab/absent is not a directory, and the hub does not serve it; check the name"),
        ("./no/such/directory", "./no/such/directory is neither a directory nor a hub id"),
    ],
)
def test_a_gated_or_missing_model_gets_a_one_line_error(tmp_path, model, message):
    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-m", "layertap.cli", "run", "error-awareness-paper", "--model", model]
        process = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        server.shutdown()
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (1, "", 1)
    assert process.stderr.startswith(f"error: {message}")
    assert not (tmp_path / "runs").exists()
