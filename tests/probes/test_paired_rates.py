import numpy as np
import pytest

from layertap.probes import InsufficientDataError
from layertap.probes.metrics.paired_rates import paired_rate_interval


def test_single_rows_give_bonett_and_prices_interval():
    interval = paired_rate_interval([1] * 300 + [-1] * 100 + [0] * 1600)
    up, down = 301 / 2002, 101 / 2002
    margin = 1.96 * np.sqrt((up + down - (up - down) ** 2) / 2002)
    assert interval.value == 0.1
    assert (interval.low, interval.high) == pytest.approx((up - down - margin, up - down + margin), abs=1e-4)


@pytest.mark.parametrize("group_count", [12, 50])
@pytest.mark.parametrize(("up", "down"), [(0, 0), (0.02, 0), (0.3, 0.1), (0.5, 0.5), (0.98, 0)])
def test_covers_when_whole_groups_of_unequal_size_change(up, down, group_count):
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        groups = np.repeat(np.arange(group_count), rng.integers(1, 9, group_count))
        differences = rng.choice([1, -1, 0], group_count, p=[up, down, 1 - up - down])[groups]
        interval = paired_rate_interval(differences, groups)
        covered.append(interval.low <= up - down <= interval.high)
    assert np.mean(covered) >= 0.93


def test_more_comparisons_widen_the_interval():
    single, joint = (paired_rate_interval([1, 0, 0, -1] * 10, comparisons=count) for count in (1, 4))
    assert joint.low < single.low < 0 < single.high < joint.high


def test_needs_enough_groups():
    with pytest.raises(InsufficientDataError):
        paired_rate_interval([1, 0, 1, 0], [0, 0, 1, 1])
