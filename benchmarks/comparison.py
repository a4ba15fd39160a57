"""Times layertap and its peers in alternation, and formats the result as a row of a Markdown table."""

import time
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

HEADER = "| Work | layertap | Best peer | Ratio | Remarks |\n|---|---|---|---|---|"


def measure_seconds(run: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """Return the median duration of `repeats` calls, and the last result."""
    seconds, result = [], None
    for _ in range(repeats):
        start = time.perf_counter()
        result = run()
        seconds.append(time.perf_counter() - start)
    return median(seconds), result


def measure_rates(
    run: Callable[[], int], peers: Mapping[str, Callable[[], int]], repeats: int
) -> tuple[float, dict[str, float]]:
    """Return the median rates of `run` and of each peer. Each callable returns the count of what it processed.

    Only the fastest peer of the first round runs in later rounds.
    """

    def measure_rate(side: Callable[[], int]) -> float:
        seconds, count = measure_seconds(side)
        return count / seconds

    rates, peer_rates = [measure_rate(run)], {name: [measure_rate(peer)] for name, peer in peers.items()}
    best_peer = max(peer_rates, key=peer_rates.__getitem__)
    for _ in range(repeats - 1):
        rates.append(measure_rate(run))
        peer_rates[best_peer].append(measure_rate(peers[best_peer]))
    return median(rates), {name: median(values) for name, values in peer_rates.items()}


def format_row(work: str, unit: str, rate: float, peer_rates: dict[str, float], *remarks: str) -> str:
    """Higher rates are better."""
    best, *others = sorted(peer_rates, key=peer_rates.__getitem__, reverse=True)
    notes = "; ".join([*(f"{name}: {_format_rate(peer_rates[name])}" for name in others), *remarks])
    comparison = f"{best}: {_format_rate(peer_rates[best])} | {rate / peer_rates[best]:.2f}x"
    return f"| {work} | {_format_rate(rate)} {unit} | {comparison} | {notes} |"


def _format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
