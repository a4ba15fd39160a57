"""Times `layertap probe STORE --test all` against another version of layertap, start-up included.

    python benchmarks/transfer_timing.py STORE BASELINE [--repeats N] [-- PROBE_OPTIONS]

BASELINE is a directory with the other version's checkout under the name `layertap`. STORE needs two labelled
datasets and must not have this command's result, which would be reused. It is not modified.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import layertap.probes


def time_probe(import_directory: Path, store: Path, options: list[str]) -> float:
    with tempfile.TemporaryDirectory() as output_directory:
        command = [sys.executable, "-m", "layertap.cli", "probe", store, "--test", "all", "--out", output_directory]
        environment = os.environ | {"PYTHONPATH": str(import_directory)}
        start = time.perf_counter()
        subprocess.run(
            [*command, *options], check=True, stdout=subprocess.DEVNULL, env=environment, cwd=output_directory
        )
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("baseline", type=Path)
    parser.add_argument("options", nargs="*", help="further options of `layertap probe`")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if not (arguments.baseline / "layertap").is_dir():
        parser.error(f"baseline={arguments.baseline} has no directory named layertap")
    directories = Path(layertap.probes.__file__).parents[2], arguments.baseline.resolve()
    timings = [
        [time_probe(directory, arguments.store.resolve(), arguments.options) for directory in directories]
        for _ in range(arguments.repeats)
    ]
    current, baseline = map(statistics.median, zip(*timings, strict=True))
    print(f"current {current:.1f} s, baseline {baseline:.1f} s: {current / baseline:.2f}x")


if __name__ == "__main__":
    main()
