"""Groups stored results by analysis and settings, and builds a report section for each group."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ...store import Store
from ...store.keys import compute_digest
from ..analyses.base import Result
from ..analyses.registry import get_config_classes, load_analysis
from ..analyses.runner import read_result
from ..formatting import format_settings, join_words
from ..reporting.names import get_model_names, replace_model_names, replace_model_settings
from ..reporting.section import Section


def build_sections(store: Store, result_numbers: Iterable[int]) -> list[Section]:
    """Return a section for each distinct analysis and settings among `result_numbers`, in the order of `ANALYSES`.

    If the analysis sets `includes_other_models`, the store's other current results with equal settings are added.
    """
    results = [_read_display_result(store, number) for number in result_numbers]
    sections = []
    for kind in get_config_classes():
        if not (groups := _group_by_settings(result for result in results if result.config.kind == kind)):
            continue
        analysis = load_analysis(kind)
        if analysis.includes_other_models:
            groups = [_add_matching_results(store, group) for group in groups]
        named_groups = (_name_results(store, group, analysis.spans_datasets) for group in groups)
        sections += _disambiguate_titles([analysis.build_section(group, store) for group in named_groups], groups)
    return sections


def _read_display_result(store: Store, number: int) -> Result:
    result, names = read_result(store, number), get_model_names(store)
    rows, settings = replace_model_names(result.rows, names), replace_model_settings(result.settings, names)
    return replace(result, rows=rows, settings=settings)


def _get_shared_settings(result: Result) -> dict:
    """Return the settings that the results of a section share: all but `arms`, the pairs of train and test sets."""
    return {name: value for name, value in result.settings.items() if name != "arms"}


def _group_by_settings(results: Iterable[Result]) -> list[list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(compute_digest(_get_shared_settings(result)), []).append(result)
    return list(groups.values())


def _add_matching_results(store: Store, results: list[Result]) -> list[Result]:
    by_number = {result.number: result for result in results}
    for record in store.list_latest_results():
        is_candidate = record["settings"].get("kind") == results[0].config.kind and not store.is_stale(record)
        if is_candidate and (result := _read_display_result(store, record["number"])).settings == results[0].settings:
            by_number[result.number] = result
    return [by_number[number] for number in sorted(by_number)]


def _name_results(store: Store, results: Sequence[Result], spans_datasets: bool) -> list[Result]:
    """Set each result's `subject`, and its `name`: the subject, plus its datasets or number if that is not unique."""
    has_several_framings = len({result.datasets[0].framing.style for result in results}) > 1
    model_names, candidates = get_model_names(store), []
    for result in results:
        dataset, subject = result.datasets[0], model_names[result.datasets[0].model]
        if not spans_datasets or has_several_framings:
            subject += f", {dataset.framing.style if spans_datasets else dataset.name}"
        dataset_names = join_words(dataset.name for dataset in result.datasets)
        candidates.append((subject, f"{subject}, {dataset_names}", f"{subject}, result {result.number}"))
    all_names = [name for names in candidates for name in names]
    return [
        replace(result, subject=names[0], name=next(name for name in names if all_names.count(name) == 1))
        for result, names in zip(results, candidates, strict=True)
    ]


def _disambiguate_titles(sections: list[Section], groups: list[list[Result]]) -> list[Section]:
    """Append the settings that differ among sections with the same title to their titles and questions."""
    all_settings, renamed = [_get_shared_settings(group[0]) for group in groups], []
    for section, settings in zip(sections, all_settings, strict=True):
        same_title = [all_settings[index] for index, other in enumerate(sections) if other.title == section.title]
        differing_names = [name for name in settings if any(other.get(name) != settings[name] for other in same_title)]
        differences = {name: settings[name] for name in differing_names if settings[name] is not False}
        suffix = f" ({text})" if (text := format_settings(differences)) else ""
        findings = [replace(finding, question=finding.question + suffix) for finding in section.findings]
        renamed.append(replace(section, title=section.title + suffix, findings=findings))
    return renamed
