"""Compares `final_answer` and `grade_answer` with Math-Verify, on one core.

    python benchmarks/answers.py tests/pipelines/answers/{fresh,kinds,physics}.jsonl

Each line of a file has `completion`, optionally `truncated`, and either `answer` (the claim, or null for none)
or `gold` and `correct`. Math-Verify's best settings are chosen for each file using its labels.
If `gold` is text, the file is graded as its inferred answer type, and the disagreements with `correct` are listed.
"""

import argparse
import itertools
import json
import logging
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import math_verify
from math_verify import parser as math_verify_parser
from sympy.core.cache import clear_cache

from layertap.pipelines.answers import final_answer, grade_answer
from layertap.pipelines.answers.gold import infer_answer_type

Row = dict[str, Any]
Reader = Callable[[str, bool], Any]


def build_math_verify_readers() -> dict[str, Reader]:
    """Return Math-Verify's extraction settings, the defaults first, with and without a rule for truncated text."""
    latex, plain = math_verify.LatexExtractionConfig, math_verify.ExprExtractionConfig
    targets = {
        "defaults": [latex(), plain()],
        "box first": [latex(boxed_match_priority=0), plain()],
        "plain only": [plain()],
        "anchored": [latex(try_extract_without_anchor=False), plain(try_extract_without_anchor=False)],
    }
    readers = {}
    for name, mode, abstains in itertools.product(targets, ("any_match", "first_match"), (False, True)):
        label = name + ", first match" * (mode == "first_match") + ", none if truncated" * abstains
        readers[label] = partial(parse_with_math_verify, targets[name], mode, abstains)
    return readers


def parse_with_math_verify(targets: list, mode: Any, abstains: bool, text: str, truncated: bool) -> list:
    return [] if abstains and truncated else math_verify.parse(text, targets, extraction_mode=mode)


def to_number(result: Any) -> float | None:
    if not isinstance(result, list):
        return result
    try:
        return float(getattr(result[0], "rhs", result[0]))
    except IndexError, TypeError, ValueError:
        return None


def matches_value(result: Any, value: float | None) -> bool:
    """Math-Verify's result also counts where its own comparison accepts it, as it does 25% for 25."""
    number = to_number(result)
    if value is None:
        return number is None
    if number is not None and math.isclose(number, value, rel_tol=1e-6):
        return True
    return isinstance(result, list) and math_verify.verify(math_verify.parse(f"${value:.12g}$"), result)


def is_correct(result: Any, row: Row) -> bool:
    return (
        matches_value(result, row["answer"])
        if "answer" in row
        else matches_value(result, row["gold"]) == row["correct"]
    )


def time_reader(reader: Reader, rows: list[Row]) -> tuple[list, float]:
    """Return the results and the CPU seconds per completion, with Math-Verify's caches cleared."""
    clear_cache()
    math_verify_parser.parse_latex_cached.cache_clear()
    math_verify_parser.parse_expr_cached.cache_clear()
    start = time.process_time()
    results = [reader(row["completion"], row.get("truncated", False)) for row in rows]
    return results, (time.process_time() - start) / len(rows)


def verify_row(row: Row) -> bool:
    return math_verify.verify(math_verify.parse(f"${row['gold']}$"), math_verify.parse(row["completion"]))


def compare_grading(path: Path, rows: list[Row]) -> None:
    answer_type = infer_answer_type(row["gold"] for row in rows)
    print(f"{path.name}: {len(rows)} completions, answer type {answer_type}")
    graders = {
        "layertap": lambda row: grade_answer(row["completion"], row["gold"], answer_type=answer_type) == "correct"
    }
    for name, grader in (graders | ({"Math-Verify": verify_row} if answer_type == "math" else {})).items():
        disagreements = [(line, row) for line, row in enumerate(rows, 1) if grader(row) != row["correct"]]
        print(f"  {name}: {len(rows) - len(disagreements)} agree ({1 - len(disagreements) / len(rows):.1%})")
        for line, row in disagreements:
            print(f"    line {line}: correct={row['correct']}, gold {row['gold']}, {row['completion'][-80:]!r}")


def compare_extraction(path: Path, rows: list[Row], repeats: int) -> None:
    peer_readers = build_math_verify_readers()
    readers = {"layertap": final_answer} | peer_readers
    correct_counts = {
        name: sum(map(is_correct, time_reader(reader, rows)[0], rows, strict=True)) for name, reader in readers.items()
    }
    length = statistics.mean(len(row["completion"]) for row in rows)
    print(f"{path.name}: {len(rows)} completions of {length:.0f} characters on average")
    best = max(peer_readers, key=correct_counts.__getitem__)
    for title, name in (("layertap", "layertap"), ("Math-Verify", "defaults"), (f"  best: {best}", best)):
        seconds = statistics.median(time_reader(readers[name], rows)[1] for _ in range(repeats))
        accuracy = correct_counts[name] / len(rows)
        print(f"  {title:<52} {correct_counts[name]:>5} {accuracy:7.1%} {seconds * 1e6:9,.0f} µs")


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    arguments.add_argument("files", nargs="+", type=Path)
    arguments.add_argument("--repeats", type=int, default=3, help="timed passes; the median is shown")
    options = arguments.parse_args()
    logging.disable(logging.WARNING)
    for path in options.files:
        rows = [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]
        if "correct" in rows[0] and isinstance(rows[0]["gold"], str):
            compare_grading(path, rows)
        else:
            compare_extraction(path, rows, options.repeats)


if __name__ == "__main__":
    main()
