import shutil
from pathlib import Path

import pytest

from layertap.store import Store


@pytest.fixture
def released_store(tmp_path, monkeypatch):
    """A copy of a store with three datasets of 2 prompts x 8 samples. Its model and study are in the working directory.

    Commit df8cb2a wrote it: `run study.yaml`, `relabel --dataset relabelled --regex ...`, and the run again.
    """
    fixture = Path(__file__).parents[2] / "store" / "formats" / "1-extendable"
    monkeypatch.chdir(shutil.copytree(fixture, tmp_path / "fixture"))
    return Store.open("store")
