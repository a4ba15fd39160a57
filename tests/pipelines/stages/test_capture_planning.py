"""Planning a capture in windows, and splitting it among workers."""

import heapq

import numpy as np
import polars as pl
import pytest

from layertap import pipelines
from layertap.pipelines.stages import capture_planning
from layertap.pipelines.stages.capture_planning import CaptureAssignment, split_captures


def create_window(lengths, layer):
    sequences = pl.DataFrame({"index": range(len(lengths)), "length": lengths}).select(
        tokens_key=pl.format(f"{layer}-{{}}", "index"),
        token_ids=pl.col("index").repeat_by("length"),
        ranges=pl.concat_list(pl.struct(first=0, stop="length")),
    )
    return CaptureAssignment((layer,), 1, sequences)


def concat_sequences(assignments):
    return pl.concat(part.sequences.with_columns(layer=part.site_layers[0]) for part in assignments)


@pytest.mark.parametrize("seed", range(20))
def test_every_sequence_is_in_one_part_with_its_tokens_and_layers(seed):
    rng = np.random.default_rng(seed)
    max_length, max_count = 10 ** (seed % 6 + 1), 300 if seed % 6 < 4 else 8
    windows = [create_window(rng.integers(1, max_length, rng.integers(1, max_count)), layer) for layer in range(3)]
    token_count = sum(window.get_lengths().sum() for window in windows)
    parts = list(split_captures(windows, token_count, int(rng.integers(1, 70))))
    assert concat_sequences(parts).equals(concat_sequences(windows))
    assert all(map(len, parts))


def test_workers_of_unequal_speed_finish_together():
    speeds = np.linspace(0.6, 1.4, 16)
    idle_times = [(0.0, speed) for speed in speeds]
    for part in split_captures([create_window([40] * 10_000, layer) for layer in (0, 1)], 800_000, len(speeds)):
        idle_at, speed = heapq.heappop(idle_times)
        heapq.heappush(idle_times, (idle_at + part.get_lengths().sum() / speed, speed))
    assert min(idle_times)[0] > 0.95 * max(idle_times)[0]


def test_windows_are_bounded_and_contain_each_distinct_sequence_once(tiny_model, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    texts = {name: [f"Text {number}" for number in rng.integers(300, size=200)] for name in "ab"}
    for name, values in texts.items():
        pl.DataFrame({"text": values}).write_csv(tmp_path / f"{name}.csv")
    files = [tmp_path / "a.csv", tmp_path / "b.csv"]
    store = pipelines.capture(files, text="text", model=tiny_model, store=tmp_path / "store", dry_run=True).store
    iterate_frames = store.iterate_missing_captures

    def iterate_small_frames(*arguments):
        return (
            (site_layers, part) for site_layers, frame in iterate_frames(*arguments) for part in frame.iter_slices(7)
        )

    monkeypatch.setattr(store, "iterate_missing_captures", iterate_small_frames)
    monkeypatch.setattr(capture_planning, "_WINDOW_TOKENS", 200)
    windows = list(capture_planning.iterate_capture_windows(store, store.list_datasets()))
    planned = concat_sequences(windows)["token_ids"].to_list()
    assert sorted(planned) == sorted(store.sequences().unique("text").collect()["token_ids"].to_list())
    assert max(window.get_lengths().sum() for window in windows) < 200 + 7 * len("<Text 299")
    assert all(ids == sorted(ids) for ids in (window.sequences["token_ids"].to_list() for window in windows))
    sizes = capture_planning.measure_missing_captures(store, store.list_datasets())
    assert [size.sequences for size in sizes.values()] == [len({*texts["a"]}), len({*texts["b"]} - {*texts["a"]})]
    assert capture_planning.sum_sizes(sizes.values()).tokens == sum(map(len, planned))
