"""The checks that `doctor` runs on one node."""

import os
import platform
import tempfile
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from ... import cluster
from ...store import Model
from ..datasets.models import ModelFiles
from ..errors import is_user_error
from ..stages.capture_planning import estimate_row_bytes
from ..stages.devices import diagnose_gpus, get_driver_cuda_version
from ..stages.model_loading import InsufficientMemoryError, load_model_on_devices
from .model_throughput import TOP_K, get_sequence_length, measure_capture_rate, measure_sampling_rate, save_random_model
from .storage_throughput import measure_storage_rate

if TYPE_CHECKING:
    from .. import engine

_LIBRARIES = ("ray", "torch", "transformers", "triton")
_PCI_DEVICES = Path("/sys/bus/pci/devices")


class CheckResult(NamedTuple):
    check: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    value: float | None = None
    unit: str | None = None


class CaptureThroughput(NamedTuple):
    """The total throughput of a node's workers when capturing every layer."""

    record: Model
    tokens_per_second: float


@dataclass(frozen=True)
class NodeChecks:
    model_source: tuple[Model, ModelFiles] | None
    """The model to check, or None to use a Llama with random weights."""
    scratch_path: str | None
    cluster_uses_gpus: bool
    driver_versions: dict[str, str]

    def run(self, node: cluster.Node) -> Iterator[CheckResult]:
        yield check_versions(self.driver_versions)
        yield (devices := check_devices(node))
        load = None
        if devices.status == "failed":
            yield CheckResult("engine", "skipped", "the GPU is unusable")
        elif self.cluster_uses_gpus and not node.gpu_count:
            yield CheckResult("engine", "skipped", "models run on the cluster's GPU nodes")
        else:
            load = yield from self._check_model(node)
        if self.scratch_path is None:
            yield CheckResult("storage", "skipped", "set --store to measure the write throughput")
            return
        path, placement = self.scratch_path, _get_whole_node_placement(node)
        detail = f"bfloat16 activations compressed and committed under {path.rpartition('/')[0]}"
        yield (storage := _check_rate("storage", detail, "MB/s", lambda: measure_storage_rate(path, placement) / 1e6))
        if load and storage.value:
            yield find_bottleneck(load, storage.value * 1e6)

    def _check_model(self, node: cluster.Node) -> Generator[CheckResult, None, CaptureThroughput | None]:
        interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        with tempfile.TemporaryDirectory(prefix="layertap-doctor-") as directory:
            try:
                record, files = self.model_source or save_random_model(directory, node.gpu_count > 0, interpreted)
                with warnings.catch_warnings(record=True, action="default", category=UserWarning) as caught_warnings:
                    model, worker_count = _load_model(record, files, node)
            except Exception as error:
                yield describe_failure("engine", error)
                return None
            yield (result := check_engine(record, model.why_plain, must_be_fast=self.model_source is None))
            for warning in caught_warnings:
                if issubclass(warning.category, UserWarning):
                    yield CheckResult("engine", "warning", str(warning.message))
            if result.status == "failed" or interpreted:  # The rates would not represent a real run.
                return None
            detail = f"one worker, all layers, sequences of {get_sequence_length(record)} tokens"
            yield (capture := _check_rate("capture", detail, "tokens/s", lambda: measure_capture_rate(model, record)))
            detail = "one worker, prompts as long as their completions"
            yield _check_rate("sampling", detail, "tokens/s", lambda: measure_sampling_rate(model, record))
        return CaptureThroughput(record, capture.value * worker_count) if capture.value else None


def get_versions() -> dict[str, str]:
    installed = {name: dist.version for name in _LIBRARIES for dist in [*metadata.distributions(name=name)][:1]}
    return {"Python": platform.python_version(), **installed}


def check_versions(driver_versions: dict[str, str]) -> CheckResult:
    versions = get_versions()
    detail = ", ".join(f"{name} {version}" for name, version in versions.items())
    # Ignore a local version suffix such as +cpu, because the head node and GPU nodes may have different builds.
    mismatches = [
        f"{name} {version}"
        for name, version in driver_versions.items()
        if versions.get(name, version).partition("+")[0] != version.partition("+")[0]
    ]
    if mismatches:
        return CheckResult("versions", "warning", f"{detail}; the driver has {', '.join(mismatches)}")
    return CheckResult("versions", "ok", detail)


def check_devices(node: cluster.Node) -> CheckResult:
    import torch

    detail = f"CPU cores: {cluster.count_available_cores()}"
    if not node.gpu_count:
        if not _has_nvidia_gpu():
            return CheckResult("devices", "ok", f"{detail}; no GPU")
        cause = diagnose_gpus(1) or "start Ray with --num-gpus"
        return CheckResult("devices", "warning", f"{detail}; the machine has a GPU that Ray does not list: {cause}")
    if cause := diagnose_gpus(node.gpu_count):
        return CheckResult("devices", "failed", f"torch cannot use the GPU that Ray lists: {cause}")
    for index in range(node.gpu_count):
        gpu = torch.cuda.get_device_properties(index)
        detail += f"; GPU {index}: {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, sm_{gpu.major}{gpu.minor}"
    if cuda := get_driver_cuda_version():
        detail += f"; torch uses CUDA {torch.version.cuda} and the driver supports {cuda[0]}.{cuda[1]}"
    return CheckResult("devices", "ok", detail)


def _has_nvidia_gpu() -> bool:
    """Search the PCI bus, which lists a GPU even without a driver. Class 0x03 is a display or 3D controller."""
    return any(
        vendor.read_text().strip() == "0x10de" and vendor.with_name("class").read_text().startswith("0x03")
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )


def check_engine(record: Model, why_plain: str | None, must_be_fast: bool) -> CheckResult:
    name = f"{record.name} in {record.dtype}"
    if why_plain is None:
        return CheckResult("engine", "ok", f"the fast path matches transformers on {name}")
    if must_be_fast or "differs from" in why_plain:
        return CheckResult("engine", "failed", f"{why_plain}, on {name}")
    return CheckResult("engine", "warning", f"{name} runs on the plain, slower path: {why_plain}")


def find_bottleneck(load: CaptureThroughput, storage_bytes_per_second: float) -> CheckResult:
    record = load.record
    byte_budget = storage_bytes_per_second / load.tokens_per_second
    token_bytes = estimate_row_bytes(record, record.n_layers, TOP_K)
    rates = (
        f"the model produces {load.tokens_per_second * token_bytes / 1e6:,.0f} MB/s with all {record.n_layers} layers "
        f"and storage writes {storage_bytes_per_second / 1e6:,.0f} MB/s"
    )
    if token_bytes <= byte_budget:
        return CheckResult("bottleneck", "ok", f"model: {rates}", load.tokens_per_second, "tokens/s")
    layer_count = sum(estimate_row_bytes(record, count, TOP_K) <= byte_budget for count in range(1, record.n_layers))
    detail = f"storage: {rates}, enough for {layer_count} layers; capture less with --layers or --positions"
    return CheckResult("bottleneck", "ok", detail, storage_bytes_per_second / token_bytes, "tokens/s")


def _get_whole_node_placement(node: cluster.Node) -> cluster.Placement:
    threads = node.cpu_count or cluster.count_available_cores()
    return cluster.Placement(1, gpus=node.gpu_count, cpus=0, threads=threads, memory_share=1.0)


def _load_model(record: Model, files: ModelFiles, node: cluster.Node) -> tuple[engine.Model, int]:
    """Return the model, loaded on one GPU if it fits and else on all, and the number of such workers per node."""
    placement = _get_whole_node_placement(node)
    if node.gpu_count > 1:
        with suppress(InsufficientMemoryError):
            threads = max(1, placement.threads // node.gpu_count)
            return load_model_on_devices(record, files, replace(placement, gpus=1, threads=threads)), node.gpu_count
    return load_model_on_devices(record, files, placement), 1


def _check_rate(name: str, detail: str, unit: str, measure_rate: Callable[[], float]) -> CheckResult:
    try:
        return CheckResult(name, "ok", detail, measure_rate(), unit)
    except Exception as error:
        return describe_failure(name, error)


def describe_failure(name: str, error: Exception) -> CheckResult:
    cause = str(error).strip().partition("\n")[0]
    return CheckResult(name, "failed", cause if is_user_error(error) else f"{type(error).__name__}: {cause}")
