import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from layertap import pipelines
from layertap.pipelines import InputError
from layertap.pipelines.analyses.steering.directions import read_direction


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_a_direction_tensor_is_not_rescaled(dtype, tmp_path):
    tensor = torch.tensor([[0.3, -250.0, 7.0]], dtype=dtype)
    save_file({"direction": tensor, "other": torch.ones(2, dtype=torch.bfloat16)}, tmp_path / "d.safetensors")
    direction = read_direction(tmp_path / "d.safetensors", None)
    assert direction.vector.dtype == np.float32 and direction.vector.tolist() == tensor[0].float().tolist()


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"direction": torch.ones(2, 3)}, r"has shape \[2, 3\]"),
        ({"direction": torch.zeros(3)}, "zero or not finite"),
        ({"direction": torch.tensor([1, torch.nan])}, "zero or not finite"),
        ({"direction": torch.ones(3, dtype=torch.int32)}, "has dtype I32"),
        ({"vector": torch.ones(3)}, "no tensor named 'direction'"),
    ],
)
def test_an_invalid_tensor_is_rejected(tensors, message, tmp_path):
    save_file(tensors, tmp_path / "d.safetensors")
    with pytest.raises(InputError, match=message):
        read_direction(tmp_path / "d.safetensors", None)


def test_numpy_and_torch_files_are_read(tmp_path):
    np.save(tmp_path / "d.npy", [1.0, -2.5])
    torch.save(torch.nn.Parameter(torch.tensor([[1, -2.5]], dtype=torch.bfloat16)), tmp_path / "d.pt")
    for name in ("d.npy", "d.pt"):
        assert read_direction(tmp_path / name, None).vector.tolist() == [1, -2.5]


@pytest.mark.parametrize("name", ["dictionary.pt", "code.pt", "code.npy", "text.npy", "empty.pt", "text.pt"])
def test_other_contents_are_rejected_without_running_pickled_code(name, tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save({12: torch.ones(3)}, tmp_path / "dictionary.pt")
    torch.save(CreatesDirectory(), tmp_path / "code.pt")
    np.save(tmp_path / "code.npy", np.array([CreatesDirectory()]))
    np.save(tmp_path / "text.npy", ["a"])
    (tmp_path / "empty.pt").touch()
    (tmp_path / "text.pt").write_text("hello")  # torch's unpickler raises KeyError.
    with pytest.raises(InputError, match="must contain a single floating-point tensor"):
        read_direction(tmp_path / name, None)
    assert not (tmp_path / "created").exists()


def test_a_mass_mean_probe_gives_the_difference_of_the_class_means(add_planted_dataset, tmp_path):
    labels = np.arange(60) % 2
    residuals = np.random.default_rng(0).normal(size=(2, 60, 8)) * np.arange(1, 9) + 3 * labels[:, None]
    add_planted_dataset(tmp_path / "store", "a", {"text": [f"t{i}" for i in range(60)], "label": labels}, residuals)
    pipelines.probe(tmp_path / "store", layers=1, methods="mass-mean", save=tmp_path / "p.safetensors")
    direction = read_direction(tmp_path / "p.safetensors", None)
    expected = residuals[1, labels == 1].mean(0) - residuals[1, labels == 0].mean(0)
    np.testing.assert_allclose(direction.vector, expected, rtol=1e-4)
    assert (direction.layer, direction.model) == (1, "planted")


def test_a_feature_is_its_decoder_row(tmp_path):
    decoder = torch.arange(12.0).view(4, 3)
    save_file({"W_dec": decoder}, tmp_path / "sae_weights.safetensors")
    (tmp_path / "cfg.json").write_text(json.dumps({"metadata": {"layertap": {"layer": 5, "model": "m"}}}))
    direction = read_direction(tmp_path, 2)
    assert (direction.vector.tolist(), direction.layer) == ([6, 7, 8], 5)
    for feature in (None, 4):
        with pytest.raises(InputError, match="has features 0 to 3"):
            read_direction(tmp_path, feature)
