"""Every use of Ray's private API, and the patches that confine the embedded Ray (started by layertap) to loopback.

By default Ray listens on all interfaces and requests cloud metadata addresses, and no public option prevents either.
Run tests/cluster/test_network.py before raising the upper bound of Ray's version.
"""

import functools
import json
import os
import secrets
import site
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from .environment import count_available_cores, override_environment
from .errors import ClusterError


class _LazyRay:
    """Imports Ray on first use, so that `connect` can set `EMBEDDED_ENVIRONMENT` before the import."""

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("ray"), name)


if TYPE_CHECKING:
    import ray
    import ray.exceptions
else:
    ray = _LazyRay()

HEAD_RESOURCE = "node:__internal_head__"
BOOTSTRAP_CONFIG_NAME = "ray_bootstrap_config.yaml"
"""`ray up` copies the cluster file to this name in the head's home directory."""
EMBEDDED_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this binds Ray to loopback on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would copy the working directory.
}
_JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_MAX_TEMP_DIRECTORY_BYTES = 35
"""A Unix socket's path has at most 103 bytes on macOS and 107 on Linux, and Ray appends up to 68."""

_AUTO_INIT = "ray._private.auto_init_hook:enable_auto_connect"
_CLUSTER_MODE = "ray._private.ray_constants:ENABLE_RAY_CLUSTER"
_GET_CPU_COUNT = "ray._private.utils:get_num_cpus"
_GET_DASHBOARD_ERROR = "ray._private.utils:get_dashboard_dependency_error"
_GET_NODE = "ray._private.services:get_node"
_GCS_CLIENT = "ray._raylet:GcsClient"
_PRINT_LOGS = "ray._private.worker:print_to_stdstream"
_START_PROCESS = "ray._private.services:start_ray_process"
# These start the autoscaler, log forwarder and dashboard. The embedded Ray needs none, and skips them to start faster.
_START_SERVICES = [f"ray._private.node:Node.start_{name}" for name in ("monitor", "log_monitor", "api_server")]
_EXPECTED_CONSTANTS = {
    "ray._private.ray_constants:ENABLE_RAY_CLUSTERS_ENV_VAR": "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER",
    "ray._private.ray_constants:PROCESS_TYPE_RAYLET": "raylet",
    "ray._private.runtime_env.constants:RAY_JOB_CONFIG_JSON_ENV_VAR": _JOB_CONFIG_VARIABLE,
    "ray._common.usage.usage_constants:USAGE_STATS_ENABLED_ENV_VAR": "RAY_USAGE_STATS_ENABLED",
    "ray._common.constants:HEAD_NODE_RESOURCE_NAME": HEAD_RESOURCE,
}
_USAGE_MODULE_PATH = "dashboard/modules/usage_stats/usage_stats_head.py"


def check_private_api() -> None:
    """Raise `ClusterError` if Ray has renamed anything used here, which would silently disable a patch."""
    names = [_AUTO_INIT, _CLUSTER_MODE, _GET_CPU_COUNT, _PRINT_LOGS, _START_PROCESS, *_START_SERVICES]
    names += [_GET_DASHBOARD_ERROR, _GET_NODE, _GCS_CLIENT, "ray._raylet:InnerGcsClient.get_all_node_info"]
    changed_names = [name for name in names if _find_attribute(name) is None]
    changed_names += [name for name, expected in _EXPECTED_CONSTANTS.items() if _find_attribute(name) != expected]
    usage_module = Path(ray.__file__).parent / _USAGE_MODULE_PATH  # Importing it requires ray[default].
    if not (usage_module.is_file() and BOOTSTRAP_CONFIG_NAME.encode() in usage_module.read_bytes()):
        changed_names.append(_USAGE_MODULE_PATH)
    if changed_names:
        raise ClusterError(
            f"Ray {ray.__version__} has changed {', '.join(changed_names)}, which layertap depends on; "
            "reinstall layertap to get a Ray version that it supports"
        )


def _find_attribute(name: str) -> Any:
    with suppress(ImportError, AttributeError):
        return resolve_name(name)


def _set_attribute(name: str, value: Any) -> None:
    owner, _, attribute = name.replace(":", ".").rpartition(".")
    setattr(resolve_name(owner), attribute, value)


@contextmanager
def _override_attributes(values: dict[str, Any]) -> Generator[None]:
    with ExitStack() as stack:
        for name, value in values.items():
            stack.callback(_set_attribute, name, resolve_name(name))
            _set_attribute(name, value)
        yield


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


def suppress_worker_logs(stack: ExitStack) -> None:
    """Discard Ray's message about each dead worker until `stack` closes. Ray has no option to disable it."""
    stack.enter_context(_override_attributes({_PRINT_LOGS: _do_nothing}))


def disable_auto_init() -> None:
    """Prevent a Ray call after `disconnect` from starting Ray with its defaults, which contact the network."""
    _set_attribute(_AUTO_INIT, False)


def start_embedded_ray(**options: Any) -> None:
    """Call `ray.init(**options)` for a single node that listens on loopback only and contacts no other host."""
    _set_attribute(_CLUSTER_MODE, False)  # Ray reads the environment on import, which may have happened already.
    # Ray detects a container's CPU quota, but not the affinity that taskset or Slurm sets.
    cpu_quota = int(resolve_name(_GET_CPU_COUNT)(override_docker_cpu_warning=True))
    options.setdefault("num_cpus", max(1, min(cpu_quota, count_available_cores())))
    environment = EMBEDDED_ENVIRONMENT | {"HOME": _get_private_home().name, "PYTHONUSERBASE": site.getuserbase()}
    if len(os.fsencode(os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR", ""))) > _MAX_TEMP_DIRECTORY_BYTES:
        environment["RAY_TMPDIR"] = "/tmp"
    overrides = {
        **dict.fromkeys(_START_SERVICES, _do_nothing),
        _GET_DASHBOARD_ERROR: ImportError,  # Ray would import the dashboard's dependencies to see if they exist.
        _GET_NODE: functools.partial(_wait_for_node, resolve_name(_GET_NODE)),
        _START_PROCESS: functools.partial(_start_without_dashboard_agent, resolve_name(_START_PROCESS)),
    }
    with override_environment(environment), _override_attributes(overrides):
        ray.init(address="local", include_dashboard=False, **options)


@functools.cache
def _get_private_home() -> tempfile.TemporaryDirectory[str]:
    """Return a temporary HOME with an empty bootstrap config, which stops Ray requesting cloud metadata addresses."""
    home = tempfile.TemporaryDirectory(prefix="layertap-ray-")
    Path(home.name, BOOTSTRAP_CONFIG_NAME).write_text("{}")
    # Ray would generate this token itself, and log a message about it on every run.
    token_path = Path(home.name, ".ray", "auth_token")
    token_path.parent.mkdir(mode=0o700)
    token_path.touch(mode=0o600)
    token_path.write_text(secrets.token_hex(32))
    return home


def _start_without_dashboard_agent(
    start_process: Callable[..., Any], command: list[str], process_type: str, **options: Any
) -> Any:
    """Call `start_process`, overriding the raylet's agent flags so that it does not wait for the metrics agent."""
    if process_type == "raylet":
        ports = ("metrics-agent-port", "metrics_export_port", "dashboard_agent_listen_port")
        agent = subprocess.list2cmdline([sys.executable, "-I", "-S", str(Path(__file__).with_name("idle_agent.py"))])
        command = [*command, f"--dashboard_agent_command={agent}", *(f"--{port}=-1" for port in ports)]
    return start_process(command, process_type, **options)


def _wait_for_node(get_node: Callable[[str, str], Any], gcs_address: str, node_id: str) -> Any:
    """Wait for the raylet to register before calling `get_node`, which polls only once per second."""
    client, deadline = resolve_name(_GCS_CLIENT)(address=gcs_address), time.monotonic() + 10
    while not client.get_all_node_info() and time.monotonic() < deadline:
        time.sleep(0.02)
    return get_node(gcs_address, node_id)


def get_job_runtime_env() -> dict[str, Any]:
    """Return the runtime environment of the `ray job submit` job that runs this process, if any."""
    return json.loads(os.environ.get(_JOB_CONFIG_VARIABLE, "{}")).get("runtime_env", {})


def is_in_job_copy(path: Path) -> bool:
    """Return whether `path` is inside the temporary copy of a working directory that Ray unpacks for a job."""
    return "/runtime_resources/working_dir_files/" in f"{path.resolve()}/"
