"""Each cause of an unusable GPU, with torch and the driver mocked."""

import pytest
import torch

from layertap import cluster
from layertap.pipelines import InputError
from layertap.pipelines.analyses.sae.worker import SaeWorker
from layertap.pipelines.datasets.models import resolve_model
from layertap.pipelines.stages import devices
from layertap.pipelines.stages.model_loading import load_model_on_devices
from layertap.store import Store


@pytest.fixture
def configure_node(monkeypatch):
    def patch_torch(build="13.2", driver=(13, 0), visible_count=0, launch_error=None):
        def create_ones(size, device):
            if launch_error:
                raise RuntimeError(launch_error)
            return torch.full((size,), 1.0)

        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
        monkeypatch.setattr(devices, "get_driver_cuda_version", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch, "ones", create_ones)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: visible_count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: visible_count)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80", "sm_90"])

    return patch_torch


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ({"build": None}, "CPU-only build; install a CUDA build"),
        ({"driver": None}, "no NVIDIA driver .* install NVIDIA driver 580 or later"),
        ({"driver": (12, 4)}, r"too old: it supports CUDA 12\.4 and torch is built for CUDA 13\.2; .* 580 "),
        ({}, "0 of 2 GPUs are visible with CUDA_VISIBLE_DEVICES='4,7'"),
        ({"visible_count": 1}, "1 of 2 GPUs are visible with CUDA_VISIBLE_DEVICES='4,7'"),
        (
            {"visible_count": 2, "launch_error": "CUDA error: no kernel image is available for execution"},
            r"no kernels for the Tesla V100 \(sm_70\), only for sm_80, sm_90",
        ),
        ({"visible_count": 2, "launch_error": "CUDA error: device busy\nmore"}, r"\(CUDA error: device busy\)"),
    ],
)
def test_an_unusable_gpu_is_an_error_with_its_cause_and_fix(configure_node, node, expected):
    configure_node(**node)
    with pytest.raises(InputError, match=f"{expected}.*--set gpus_per_worker=0$"):
        devices.check_gpus(2)
    devices.check_gpus(0)


def test_usable_gpus_pass(configure_node):
    configure_node(visible_count=2)
    assert devices.diagnose_gpus(2) is None


def test_no_worker_falls_back_to_the_cpu(configure_node, tiny_model, tmp_path):
    model = resolve_model(Store.draft(tmp_path), tiny_model, "float32", lambda: True)
    configure_node(driver=None)
    with pytest.raises(InputError, match="no NVIDIA driver"):
        load_model_on_devices(
            model.record, model.files, cluster.Placement(1, gpus=1, cpus=0, threads=1, memory_share=1)
        )
    with pytest.raises(InputError, match="no NVIDIA driver"):
        SaeWorker(1, 1)
