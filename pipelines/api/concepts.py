"""The `annotate` and `concept_answers` functions of the concept-probing study."""

import polars as pl

from ...store import Store
from ..analyses.concepts.questions import Answer, answer_questions
from ..analyses.concepts.results import read_concept_rows
from ..datasets.annotation.update import update_annotation
from ..datasets.problems import Problem, load_problem
from ..errors import InputError
from .stores import PathLike, open_store, require_datasets


def annotate(
    store: PathLike | Store, *, problem: PathLike | None = None, model: str | None = None, dataset: str | None = None
) -> pl.DataFrame:
    """Annotate the stored tokens of a problem's samples again, without loading a model.

    Args:
        store: The store, or its path or URL.
        problem: A problem file with edited relations. By default, the stored problem.
        model: Annotate only this model's samples.
        dataset: Annotate only this dataset's samples.

    Returns:
        The token count of each model, dataset, category, role and relation.

    Raises:
        InputError: No dataset comes from a problem, or `problem` differs from the stored one in its roles or names.
    """
    store = open_store(store, writable=True)
    datasets = [entry for entry in require_datasets(store, model, dataset) if entry.problem]
    if not datasets:
        raise InputError(f"{store.path} has no samples of a problem; `layertap run concept-probing` creates them")
    edited_problem = None if problem is None else load_problem(str(problem))
    for entry in datasets:
        if edited_problem and edited_problem.get_variants() != Problem.model_validate(entry.problem).get_variants():
            raise InputError(f"{problem} has other roles or names than {entry.name}; select its dataset with --dataset")
    counts, keys = [], ["model", "dataset", "category", "variable_role", "relation"]
    for entry in datasets:
        update_annotation(store, entry, edited_problem)
        counts.append(store.tokens(entry.model, entry.name).group_by(keys).len("tokens").sort(keys))
    return pl.concat(counts).collect()


def concept_answers(store: PathLike | Store) -> list[Answer]:
    """Return the answers to the concept-probing study's six questions, from all current results in `store`."""
    return answer_questions(read_concept_rows(open_store(store)))
