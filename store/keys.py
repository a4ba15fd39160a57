"""Content-derived keys, so that the same work has the same key on any machine."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np


def compute_digest(*parts: object, digits: int = 32) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:digits]


def compute_tokens_key(token_ids: Sequence[int] | np.ndarray) -> str:
    return hashlib.sha256(np.asarray(token_ids, dtype="<i4").tobytes()).hexdigest()[:32]
