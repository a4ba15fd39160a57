"""Reduces logits to the values that are stored: the top k, the log-sum-exp and the next token's log-probability."""

import math

import torch
from torch import Tensor
from torch.nn import functional

LOG2_E = math.log2(math.e)
"""For computing exp(x) as exp2(x * LOG2_E), which is several times faster on a CPU, especially where it underflows."""


def split_into_groups(logits: Tensor, size: int) -> Tensor:
    """Reshape [rows, vocabulary] to [rows, groups, size], padded with -inf."""
    if padding := -logits.shape[1] % size:
        logits = functional.pad(logits, (0, padding), value=-torch.inf)
    return logits.unflatten(1, (-1, size))


def summarize_logits(logits: Tensor, k: int, rows: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the top ids, top logits, log-sum-exp and log p(`tokens`) for `rows` of logits [any, vocabulary]."""
    # float32 reductions are faster on a CPU. A GPU is limited by memory bandwidth, so it keeps the dtype.
    logits = logits.float() if logits.is_cpu else logits
    values, ids = _find_top_k(logits, k)
    values = values.float()
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    logsumexp = values[:, 0] - logprobs.gather(1, ids[:, :1])[:, 0]
    return ids[rows].int(), values[rows], logsumexp[rows], logprobs[rows, tokens]


def _find_top_k(logits: Tensor, k: int, size: int = 64) -> tuple[Tensor, Tensor]:
    if logits.shape[1] < 4 * k * size:
        return logits.topk(k)
    # The k largest logits are in the k groups with the largest maxima.
    groups = split_into_groups(logits, size)
    top_groups = groups.amax(2).topk(k, sorted=False).indices
    values, indices = groups.gather(1, top_groups[:, :, None].expand(-1, -1, size)).flatten(1).topk(k)
    return values, top_groups.gather(1, indices // size) * size + indices % size
