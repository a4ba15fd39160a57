"""The cluster files, and the real `ray up`, `ray submit` and `ray job submit` against a head without layertap."""

import importlib.util
import os
import platform
import shutil
import site
import subprocess
import sys
import uuid
import venv
from pathlib import Path

import pytest
import yaml

from layertap import pipelines
from layertap.cluster.nodes import get_startable_resources
from layertap.cluster.placement import compute_placement
from layertap.store import Store

ROOT = Path(__file__).parents[2]
UNSHARE = ["unshare", "--net", "--pid", "--mount", "--fork", "--mount-proc", "--kill-child"]
LOOPBACK_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
}
STUDY = {
    "models": "model",
    "datasets": [{"file": "questions.csv", "prompt": "question", "gold": "answer"}],
    "labeler": "labeler.py:label",
    "analyses": [{"kind": "linear-probe", "layers": 0, "resamples": 100}],
    "k": 8,
    "max_new_tokens": 12,
}
# The user's labeler treats 4 as correct, and imports a module whose name also exists in cluster/.
LABELER = "from nodes import last_digit\ndef label(text):\n    return {'4': True, '3': False}.get(last_digit(text))\n"
SIBLING_MODULE = "def last_digit(text):\n    return [None, *filter(str.isdigit, text)][-1]\n"
HF_TOKEN = "hf_notARealToken"
FAKE_UV = """#!/bin/sh
echo "$@" >> ~/uv.log
case "$*" in
    "pip freeze"*) printf 'layertap @ file:///clone\\nray==2.61.0\\n' ;;
    venv*) mkdir -p ~/layertap-env/bin && touch ~/layertap-env/bin/activate ;;
esac
"""
# `ray up` runs `ray stop`, so it needs this PID namespace. The laptop's directory is hidden from sshd.
SESSION = """
test $$ = 1
ip link set lo up
mount -t tmpfs none /run
mkdir /run/sshd
mount --bind "$TEST_ROOT/passwd" /etc/passwd
(cd /; unshare --mount sh -c 'mount -t tmpfs none "$TEST_ROOT/laptop" && "$SSHD" -f "$TEST_ROOT/sshd_config"')
ray() { "$PYTHON" -m ray.scripts.scripts "$@"; }
job() { ray job submit --address http://127.0.0.1:8265 --working-dir . -- python layertap/cluster/submit.py "$@"; }
set +e
ray up -y --no-config-cache cluster.yaml > "$TEST_ROOT/up.log" 2>&1 || exit
ray submit --no-config-cache cluster.yaml layertap/cluster/submit.py -- run study.yaml --store "$TEST_ROOT/submit" \\
    > "$TEST_ROOT/submit.log" 2>&1
echo "exit $?" >> "$TEST_ROOT/submit.log"
rm -r "$TEST_ROOT/head/layertap-job" "$TEST_ROOT/head/submit.py"
job run study.yaml --store "$TEST_ROOT/job" > "$TEST_ROOT/job.log" 2>&1
echo "exit $?" >> "$TEST_ROOT/job.log"
job run study.yaml > "$TEST_ROOT/ephemeral.log" 2>&1
echo "exit $?" >> "$TEST_ROOT/ephemeral.log"
"""


def read_cluster_file(name):
    return yaml.safe_load((ROOT / "cluster" / name).read_text())


@pytest.mark.parametrize("name", ["machines.yaml", "aws.yaml"])
def test_cluster_files_match_the_ray_schema(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    validate_config(prepare_config(read_cluster_file(name)))


def test_aws_placement_counts_gpus_that_can_start():
    head = [{"CPU": 16}]
    max_nodes = head + get_startable_resources(read_cluster_file("aws.yaml"))
    assert compute_placement(head, None, max_nodes=max_nodes).gpus == 1
    assert compute_placement(head, 8, max_nodes=max_nodes).workers == 8
    assert compute_placement(head, None, max_nodes=max_nodes).threads == 8  # A g6e.2xlarge's cores.


def install_fake_uv(home):
    """Install a `uv` that only logs its arguments, since tests have no network."""
    (uv := home / "uv/bin/uv").parent.mkdir(parents=True)
    uv.write_text(FAKE_UV)
    uv.chmod(0o755)


def test_a_worker_installs_the_python_and_packages_of_the_head(tmp_path):
    config, head, worker = read_cluster_file("aws.yaml"), tmp_path / "head", tmp_path / "worker"

    def run_setup(home, role):
        install_fake_uv(home)
        (home / "layertap-job").symlink_to(ROOT)
        commands = [command for command in config["setup_commands"] if "apt-get" not in command]
        for command in [*commands, *config[f"{role}_setup_commands"], "source ~/.bashrc; echo $AWS_REGION"]:
            output = subprocess.check_output(["bash", "-c", command], env={"HOME": str(home), "PATH": os.defpath})
        assert output.decode().strip() == config["provider"]["region"]

    venv.create(head / "layertap-env", symlinks=True)
    run_setup(head, "head")
    for path in config["cluster_synced_files"]:
        shutil.copytree(head / path.removeprefix("~/"), worker / path.removeprefix("~/"))
    run_setup(worker, "worker")
    venv_arguments, install_arguments = (line.split() for line in (worker / "uv.log").read_text().splitlines())
    assert venv_arguments[venv_arguments.index("--python") + 1] == platform.python_version()
    assert Path(install_arguments[install_arguments.index("--constraints") + 1]).read_text() == "ray==2.61.0\n"


def create_head(home):
    """Create the head's `home`, with an environment that has layertap's dependencies but not layertap."""
    venv.create(environment := home / "layertap-env", symlinks=True)
    [packages] = environment.glob("lib/*/site-packages")
    for entry in (entry for directory in site.getsitepackages() for entry in Path(directory).glob("*")):
        if "layertap" not in entry.name and not (packages / entry.name).exists():
            (packages / entry.name).symlink_to(entry)
    python, ray = environment / "bin/python", environment / "bin/ray"
    ray.write_text(f"#!{python}\nfrom ray.scripts.scripts import main\nmain()\n")
    ray.chmod(0o755)
    assert subprocess.run([python, "-c", "import layertap"], cwd=home, env={}, capture_output=True).returncode
    install_fake_uv(home)
    (home / ".bashrc").write_text(
        "".join(f"export {k}={v}\n" for k, v in (LOOPBACK_ENVIRONMENT | {"RAY_TMPDIR": "/run/h"}).items())
    )


def create_project(directory, key, questions, model):
    for name in ("cli", "cluster", "pipelines", "probes", "store"):
        shutil.copytree(ROOT / name, directory / "layertap" / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", directory / "layertap")
    shutil.copy(questions, directory)
    shutil.copytree(model, directory / "model")
    text = (ROOT / "cluster/machines.yaml").read_text().replace("# ~/.cache/huggingface", "~/.cache/huggingface")
    config = yaml.safe_load(text) | {"cluster_name": uuid.uuid4().hex}
    config["provider"] |= {"head_ip": "127.0.0.1", "worker_ips": []}
    config["auth"] = {"ssh_user": "researcher", "ssh_private_key": str(key)}
    (token := directory.parent / ".cache/huggingface/token").parent.mkdir(parents=True)
    token.write_text(HF_TOKEN)
    texts = {"cluster.yaml": yaml.dump(config), "study.yaml": yaml.dump(STUDY), "labeler.py": LABELER}
    for name, text in (texts | {"nodes.py": SIBLING_MODULE}).items():
        (directory / name).write_text(text)


@pytest.fixture(scope="module")
def session_directory(questions_file, tiny_model, tmp_path_factory):
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    if missing := [name for name in ("sshd", "ssh", "rsync", "ip", "unshare") if not shutil.which(name, path=path)]:
        pytest.skip(f"needs {', '.join(missing)}")
    if not importlib.util.find_spec("aiohttp_cors"):
        pytest.skip("needs ray[default]")
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("needs permission to make network, PID and mount namespaces")
    root = tmp_path_factory.mktemp("submit")
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", root / key], check=True)
    (root / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1\nHostKey {root}/host_key\nAuthorizedKeysFile {root}/user_key.pub\n"
        "StrictModes no\nPasswordAuthentication no\nPidFile none\n"
    )
    (root / "passwd").write_text(f"{Path('/etc/passwd').read_text()}researcher:*:0:0::{root}/head:/bin/bash\n")
    create_head(root / "head")
    create_project(project := root / "laptop/project", root / "user_key", questions_file, tiny_model)
    environment = LOOPBACK_ENVIRONMENT | {
        "PATH": path,
        "HOME": str(root / "laptop"),
        "RAY_TMPDIR": "/run/l",
        "TEST_ROOT": str(root),
    }
    environment |= {"PYTHON": sys.executable, "SSHD": shutil.which("sshd", path=path)}
    command = [*UNSHARE, "bash", "-ec", SESSION]
    result = subprocess.run(command, cwd=project, env=environment, stdin=subprocess.DEVNULL, timeout=1800)
    assert result.returncode == 0, (root / "up.log").read_text()
    return root


@pytest.mark.filterwarnings("ignore:questions on")
@pytest.mark.parametrize("method", ["submit", "job"])
def test_submitted_study_completes_with_probe_results(session_directory, method):
    log = (session_directory / f"{method}.log").read_text()
    assert log.endswith("exit 0\n"), log
    assert f"Report: {session_directory / method}/report.html" in log
    store = Store.open(session_directory / method)
    assert pipelines.verify(store) == []
    assert pipelines.status(store).select("rows", "gaps").rows() == [(40, None)]
    correct_texts = store.samples().filter(label="correct").collect()["text"]
    assert set(correct_texts.str.extract(r"(\d)\D*$")) == {"4"}
    [auc] = store.results().filter(analysis="linear-probe", metric="auc").collect()["value"]
    assert auc > 0.8  # The pooled tokens include the answer token.


def test_the_hugging_face_token_is_copied_to_the_node_but_not_to_logs_or_the_store(session_directory):
    assert (session_directory / "head/.cache/huggingface/token").read_text() == HF_TOKEN
    files = [
        *session_directory.glob("*.log"),
        session_directory / "head/ray_bootstrap_config.yaml",
        *(session_directory / "submit").rglob("*"),
    ]
    assert not [file for file in files if file.is_file() and HF_TOKEN.encode() in file.read_bytes()]


def test_store_inside_the_job_copy_is_rejected(session_directory):
    log = (session_directory / "ephemeral.log").read_text()
    assert "is inside the job's copy of its working directory" in log
    assert "Traceback" not in log
    assert log.endswith("exit 1\n")
