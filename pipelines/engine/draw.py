"""Draws tokens from the exact temperature and top-p distribution without sorting the vocabulary.

A token is drawn from the whole distribution and accepted if the tokens that rank above it have mass below
`top_p`. If not, the draw is repeated among those tokens, which still include the whole nucleus.

A draw takes the argmax of probability / exponential noise (the Gumbel-max trick), first over groups of tokens and then
within the chosen group. Unlike inverse-CDF sampling, this is sensitive to rounding only when two values nearly tie.
"""

import numpy as np
import torch
from torch import Tensor

from .logits import LOG2_E, split_into_groups

GROUP_SIZE = 256
COUNTERS_PER_ROUND = 2**20
# The constants of SplitMix64.
GOLDEN, MIX_A, MIX_B = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def derive_keys(seeds: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return an int64 random key for each pair of a uint64 seed and a position in the completion (`steps`)."""
    return _hash_counters(_hash_counters(seeds, np.zeros_like(steps)), steps).view(np.int64)


def draw_tokens(logits: Tensor, keys: Tensor, temperature: float, top_p: float) -> Tensor:
    """Return a token per row of logits [rows, vocabulary]. A row with a non-finite maximum gets -1, as may others."""
    if logits.is_cpu and len(logits) > 16:
        # Chunks of 16 rows fit in the CPU cache.
        parts = zip(logits.split(16), keys.split(16), strict=True)
        return torch.cat([draw_tokens(part, part_keys, temperature, top_p) for part, part_keys in parts])
    logits = logits.float()
    maxima = logits.amax(1)
    if not maxima.isfinite().all():
        return torch.full_like(keys, -1)
    if temperature == 0:
        return logits.argmax(1)
    groups = split_into_groups(logits, GROUP_SIZE)
    weights = (groups - maxima[:, None, None]).mul_(LOG2_E / temperature).exp2_()
    masses = weights.sum(2)
    limits = top_p * masses.sum(1)
    tokens, rows = torch.empty_like(keys), torch.arange(len(keys), device=keys.device)
    counter = 0
    while len(rows):
        indices, n_groups = torch.arange(len(rows), device=rows.device), masses.shape[1]
        noise = _draw_exponentials(keys[rows], counter + np.arange(GROUP_SIZE + n_groups))
        group = (masses / noise[:, GROUP_SIZE:]).argmax(1)
        member = (weights[indices, group] / noise[:, :GROUP_SIZE]).argmax(1)
        tokens[rows] = group * GROUP_SIZE + member
        if top_p == 1:
            break
        weights *= _mask_higher_ranks(groups, group, member)
        masses = weights.sum(2)
        rejected = (masses.sum(1) >= limits).nonzero()[:, 0]
        rows, groups, weights, masses, limits = (x[rejected] for x in (rows, groups, weights, masses, limits))
        counter += COUNTERS_PER_ROUND
    return tokens


def _mask_higher_ranks(groups: Tensor, group: Tensor, member: Tensor) -> Tensor:
    """Return 1 where a logit outranks token `member` of `group`, else 0. Among equal logits, higher ids rank higher."""
    indices, members, group_ids = (
        torch.arange(n, device=group.device) for n in (len(group), GROUP_SIZE, groups.shape[1])
    )
    threshold = groups[indices, group, member][:, None]
    next_lower = threshold.nextafter(threshold.new_tensor(-torch.inf))
    thresholds = torch.where(group_ids > group[:, None], next_lower, threshold)
    is_above = torch.gt(groups, thresholds[:, :, None], out=torch.empty_like(groups))
    is_above[indices, group] = (
        groups[indices, group] > torch.where(members > member[:, None], next_lower, threshold)
    ).float()
    return is_above


def _draw_exponentials(keys: Tensor, counters: np.ndarray) -> Tensor:
    bits = _hash_counters(keys.cpu().numpy().view(np.uint64)[:, None], counters) >> np.uint64(12)
    return torch.from_numpy(-np.log((bits + 0.5) / 2**52)).float().to(keys.device)


def _hash_counters(keys: np.ndarray, counters: np.ndarray) -> np.ndarray:
    x = keys + (counters + 1).astype(np.uint64) * np.uint64(GOLDEN)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(MIX_A)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(MIX_B)
    return x ^ (x >> np.uint64(31))
