"""The embedded Ray's network activity, traced through the system calls of all its processes."""

import ipaddress
import os
import re
import shutil
import subprocess
import sys

import pytest

SCRIPT = """
import ray  # A caller may have imported Ray before layertap.
import psutil
from layertap.cluster import Executor
from layertap.pipelines import Progress

class Worker:
    def echo(self, item):
        yield item

executor = Executor(None, Progress())
assert list(executor.run_tasks(pow, 2, [3])) == [(0, 8)]
with executor.create_actor_pool(Worker, executor.plan_placement()) as pool:
    assert list(pool.run("echo", [1])) == [1]
    driver = psutil.Process()
    for process in [driver, *driver.children(recursive=True)]:
        try:
            print(*(c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"))
        except psutil.NoSuchProcess:
            pass
"""


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_embedded_ray_uses_only_loopback_and_starts_with_a_long_tmpdir(tmp_path):
    trace = tmp_path / "trace"
    calls = "trace=connect,sendto,sendmsg,sendmmsg,listen"
    command = ["strace", "-f", "--seccomp-bpf", "-yy", "-e", calls, "-o", trace, sys.executable, "-c", SCRIPT]
    (temp_directory := tmp_path / ("x" * 110)).mkdir()  # Too long for the path of a Unix socket.
    environment = os.environ | {"TMPDIR": str(temp_directory)}
    open_listeners = subprocess.check_output(command, env=environment, text=True, timeout=240).split()
    text = trace.read_text(errors="replace")
    destinations = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', text)
    traced_listeners = [host.strip("[]") for host in re.findall(r"listen\(\d+<TCP(?:v6)?:\[(.+):\d+\]>", text)]
    assert min(len(open_listeners), len(destinations)) >= 5
    assert [
        address for address in {*open_listeners, *traced_listeners, *destinations} if not is_loopback(address)
    ] == []
    assert "htons(53)" not in text
