"""The logit lens's CPU task: scores the gold and the wrong token in each stored layer's residuals."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from ....store import Model, Selection
from ....store.views import CORRECT
from ...datasets.models import ModelFiles
from ...errors import InputError

if TYPE_CHECKING:
    from ...engine.readout import Readout

_MAX_TAKEOVER_RANK = 10
"""`taken_over` requires the emitted token to have this rank or better, and a higher logit than the pair's other token,
from that layer on. The limit is needed because the order of two low-ranked digits does not depend on the input."""
_MAX_LOGIT_ERROR = 0.05
"""The lens's maximum error, as a fraction of the largest stored logit. It allows for half-precision rounding."""


@dataclass(frozen=True)
class LogitLens:
    files: ModelFiles
    model: Model
    stored_layers: list[int]
    ranked_layers: list[int]

    def score_batch(self, batch: tuple[pl.DataFrame, Selection]) -> tuple[pl.DataFrame, float]:
        """Return the batch's runs with their scores at each layer, and the largest error against a stored logit.

        Raises `InputError` if the model's final norm and unembedding do not reproduce those logits.
        """
        import torch

        from ...engine import ModelError
        from ...engine.readout import Readout

        self.files.verify_revision(self.model)
        torch.set_num_threads(1)
        runs, selection = batch
        stored_top = selection.read_top_logits()
        try:
            readout = Readout(self.files.source, self.files.revision, self.model.dtype, self.files.base)
            logits = readout.compute_token_logits(selection.read_residuals(self.stored_layers[-1]), stored_top.ids)
            logit_error = float(abs(logits - stored_top.logits).max())
            if logit_error > _MAX_LOGIT_ERROR * abs(stored_top.logits).max():
                raise ModelError(
                    f"the lens does not support {self.files.source}: its final norm and unembedding produce logits "
                    f"that differ from the stored ones by {logit_error:.2g}"
                )
            return pl.concat(self.score_layers(readout, runs, selection), how="diagonal"), logit_error
        except ModelError as error:
            raise InputError(str(error)) from None

    def score_layers(self, readout: Readout, runs: pl.DataFrame, selection: Selection) -> Iterator[pl.DataFrame]:
        """Yield the scores of each stored layer, last layer first. Only `ranked_layers` get ranks and probabilities."""
        tokens, taken_over = runs.select("gold_token", "wrong_token").to_numpy(), np.ones(len(runs), bool)
        is_correct = runs["arm"].str.starts_with(CORRECT).to_numpy()
        for layer in reversed(self.stored_layers):
            residuals = selection.read_residuals(layer)
            gold_logits, wrong_logits = readout.compute_token_logits(residuals, tokens).T
            margin = np.where(is_correct, gold_logits - wrong_logits, wrong_logits - gold_logits)
            taken_over = taken_over & (margin > 0)
            needs_rank = taken_over | (layer in self.ranked_layers)
            ranks, probabilities = readout.compute_token_ranks(residuals[needs_rank], tokens[needs_rank])
            taken_over[needs_rank] &= ranks.min(1) <= _MAX_TAKEOVER_RANK
            columns = {"layer": layer, "margin": margin, "taken_over": taken_over}
            if layer in self.ranked_layers:
                columns |= {"gold_rank": ranks[:, 0], "wrong_rank": ranks[:, 1]}
                columns |= {"gold_probability": probabilities[:, 0], "wrong_probability": probabilities[:, 1]}
            yield runs.hstack(pl.DataFrame(columns).cast({"layer": pl.Int64}))
