"""Runs a layertap command on a Ray cluster's head, from a copy of the clone. It takes the arguments of `layertap`.

    ray submit cluster/machines.yaml cluster/submit.py -- run study.yaml --store s3://bucket/study
    ray job submit --working-dir . -- python cluster/submit.py run study.yaml --store s3://bucket/study

`ray submit` sends this file alone, so it imports layertap only after it has located the clone.
"""

import os
import runpy
import sys
import tempfile
import tomllib
from pathlib import Path

MOUNT_DIRECTORY = "layertap-job"
"""The remote copy of the directory that `ray up` is run from, relative to the home directory."""


def find_clone(script: Path) -> Path | None:
    candidates = (script.parents[1], Path.cwd(), Path.cwd() / "layertap")
    return next((directory for directory in candidates if (directory / "cli" / "main.py").is_file()), None)


def register_package(clone: Path, site: Path) -> None:
    """Make `clone` importable as layertap, under any directory name, with the version metadata that stores record."""
    version = tomllib.loads((clone / "pyproject.toml").read_text())["project"]["version"]
    (site / "layertap").symlink_to(clone)
    (dist_info := site / f"layertap-{version}.dist-info").mkdir()
    (dist_info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: layertap\nVersion: {version}\n")
    sys.path.insert(0, str(site))


def main() -> None:
    script = Path(__file__).resolve()
    # Modules in this directory must not shadow user modules, such as a labeler's `nodes` or `errors`.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != script.parent]
    if (mount := script.parent / MOUNT_DIRECTORY).is_dir():
        os.chdir(mount)
        print(f"running in {mount}, as `ray up` last copied it", file=sys.stderr)
    os.environ.setdefault("RAY_ADDRESS", "auto")
    with tempfile.TemporaryDirectory(prefix="layertap-") as site:
        if clone := find_clone(script):
            register_package(clone, Path(site))
        try:
            runpy.run_module("layertap.cli")
        except ModuleNotFoundError as error:
            if error.name == "layertap":
                sys.exit(f"error: {Path.cwd()} is not a clone of layertap and has no layertap/ subdirectory")
            sys.exit(f"error: {error.name} is not installed on the head; install layertap's dependencies on every node")


if __name__ == "__main__":
    main()
