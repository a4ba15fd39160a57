"""The functions that run a model (`run`, `capture` and `sample`), and `init`, which writes a study file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..progress import Progress
from .stores import PathLike
from .study_files import build_study, list_builtin_studies, load_study
from .study_runner import StudyOutcome, run_study

type PathOrPaths = PathLike | Sequence[PathLike]


def run(
    study: PathLike,
    *,
    model: PathOrPaths | None = None,
    store: PathLike | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
    **settings: Any,
) -> StudyOutcome:
    """Run the steps of a study that are not stored yet, and write the report if the study has analyses.

    Args:
        study: A YAML file, or the name of a built-in study.
        model: One or more hub ids or directories, which replace the study's `models`.
        store: The store's directory or s3:// URL. By default `runs/STUDY`.
        dry_run: Only estimate the work: load no weights and write nothing.
        progress: Receives progress and warnings.
        **settings: Overrides of the study's settings. A key may be a path, such as `analyses.0.resamples`.

    Returns:
        The `store`, its `status` table, the analyses' `results`, and the path of the `report`.

    Raises:
        InputError: A setting or an input file is invalid.
        SetAsideError: The run finished except for inputs that failed on every attempt.
    """
    config = load_study(os.fspath(study), settings | ({"models": model} if model else {}))
    return run_study(config, store or Path("runs", Path(study).stem), dry_run, progress)


def init(study: str, out: PathLike | None = None) -> Path:
    """Write the built-in `study` as a commented YAML file to `out` (by default `STUDY.yaml`), and return its path.

    Raises:
        InputError: `study` is unknown, or the file exists.
    """
    studies, output_path = list_builtin_studies(), Path(out or f"{study}.yaml").expanduser()
    if study not in studies:
        raise InputError(f"{study} is not a built-in study ({', '.join(studies)})")
    try:
        with output_path.open("xb") as stream:
            stream.write(studies[study].read_bytes())
    except FileExistsError:
        raise InputError(f"{output_path} already exists; choose another file with --out") from None
    return output_path


def capture(files: PathOrPaths, *, text: str, model: PathOrPaths, **options: Any) -> StudyOutcome:
    """Teacher-force texts or conversations, and store their activations. Returns and raises as `run` does.

    Args:
        files: One or more files, directories or globs, each of which becomes a dataset.
        text: The column to teacher-force.
        model: One or more hub ids or directories.
        **options: `dataset` (the dataset's name), `group`, `split`, `subset`, and the keyword arguments of `run`.
    """
    return _run_on_files(files, {"text": text}, model, **options)


def sample(
    files: PathOrPaths,
    *,
    prompt: str,
    gold: str | None = None,
    completions: str | None = None,
    model: PathOrPaths,
    **options: Any,
) -> StudyOutcome:
    """Sample completions, label them, and store the activations of matched pairs. Returns and raises as `run` does.

    Args:
        files: One or more files, directories or globs, each of which becomes a dataset.
        prompt: The column of prompts or conversations.
        gold: The column of gold answers. Without it or a `labeler`, samples are unlabelled and all are captured.
        completions: A column of existing completions, to use instead of sampling.
        model: One or more hub ids or directories.
        **options: `dataset` (the dataset's name), `group`, `split`, `subset`, and the keyword arguments of `run`.
    """
    return _run_on_files(files, {"prompt": prompt, "gold": gold, "completions": completions}, model, **options)


def _run_on_files(
    files: PathOrPaths,
    columns: dict[str, str | None],
    model: PathOrPaths,
    store: PathLike | None = None,
    dataset: str | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
    **settings: Any,
) -> StudyOutcome:
    paths = [files] if isinstance(files, str | os.PathLike) else list(files)
    if dataset and len(paths) > 1:
        raise InputError(
            f"--dataset {dataset} names one dataset, but there are {len(paths)} files; "
            "quote the glob to read them as one dataset, or omit --dataset to use the files' stems"
        )
    fields = columns | {name: settings.pop(name, None) for name in ("group", "split", "subset")} | {"name": dataset}
    study = build_study({"models": model, "datasets": [{"file": path, **fields} for path in paths]}, settings)
    return run_study(study, store or Path("runs", study.datasets[0].dataset_name), dry_run, progress)
