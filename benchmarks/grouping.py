"""Times the default grouping of rows, on generated pairs of statements and on chats with a long system prompt.

python benchmarks/grouping.py 10000 100000 1000000
"""

import argparse
import json
import time

import numpy as np
import polars as pl

from layertap import probes
from layertap.pipelines import Progress
from layertap.pipelines.analyses.common.grouping import GroupedRows, group_rows
from layertap.store import CaptureSpec, Dataset, Framing, Source

MAX_CHAT_ROWS = 100_000
SYSTEM_PROMPT = " ".join(f"rule{i}" for i in range(300))


def generate_texts(row_count: int, as_chats: bool) -> list[str]:
    """Rows 2i and 2i + 1 are about one city."""
    countries = np.random.default_rng(0).integers(200, size=row_count)
    texts = [f"The city of c{i // 2} is in k{country}." for i, country in enumerate(countries)]
    if not as_chats:
        return texts
    turns = ([("system", SYSTEM_PROMPT), ("user", text), ("assistant", "Yes.")] for text in texts)
    return [json.dumps([{"role": role, "content": content} for role, content in chat]) for chat in turns]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row_counts", type=int, nargs="+")
    for row_count in parser.parse_args().row_counts:
        for as_chats in (False, True) if row_count <= MAX_CHAT_ROWS else (False,):
            rows = pl.DataFrame({"text": generate_texts(row_count, as_chats)}).with_row_index("sequence_id")
            dataset = Dataset(
                "model", "generated", Source(), Framing(conversations=as_chats), None, None, CaptureSpec(), ""
            )
            start = time.perf_counter()
            groups = probes.merge_groups(*group_rows([GroupedRows(dataset, rows, None)], Progress()).keys)
            print(
                f"{row_count:,} {'chats' if as_chats else 'statements'}: {time.perf_counter() - start:.1f} s, "
                f"{groups.max() + 1:,} groups of at most {np.bincount(groups).max():,} rows, "
                f"{np.count_nonzero(groups[:-1:2] != groups[1::2]):,} cities split"
            )


if __name__ == "__main__":
    main()
