"""Runs s3_cases.py in new network and PID namespaces, where the only network is loopback and no process outlives it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ISOLATION_COMMAND = [
    *("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && "$@"', "sh"),
]


def test_stores_on_a_real_s3_server():
    if missing := [program for program in ("weed", "unshare", "ip") if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)} on PATH (weed is SeaweedFS)")
    if subprocess.run([*ISOLATION_COMMAND, "true"], capture_output=True).returncode:
        pytest.skip("needs network and PID namespaces")
    environment = {k: v for k, v in os.environ.items() if not k.startswith("AWS_") and not k.lower().endswith("_proxy")}
    pytest_command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-s",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("s3_cases.py"),
    ]
    assert subprocess.run([*ISOLATION_COMMAND, *pytest_command], env=environment, timeout=1200).returncode == 0
