"""Converts a pair to the engine's runs, with the patches of every arm, and the decoded trials to scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ....store import Dataset, Store
from ....store.keys import compute_digest
from ...config.patching import PatchingConfig
from ..answer_pairs.choices import decode_option
from ..answer_pairs.divergence import Side
from ..answer_pairs.numerals import decode_number
from ..answer_pairs.selection import Pair, build_token_rows

if TYPE_CHECKING:
    from ...engine.patches import Run, Trial

_EXTRA_TOKENS = 3
"""How many tokens a trial may decode beyond the longer answer of its pair."""


@dataclass(frozen=True)
class Case:
    """A pair to patch. A donor is the sample whose activations are copied into a run."""

    pair: Pair
    control_donor: Side | None
    """The correct side of a prompt with another gold answer."""

    def get_donors(self) -> dict[str, Side]:
        """Return the donor of each arm. The `random` arm uses only the norm of its donor's activations."""
        correct, incorrect = self.pair.correct, self.pair.incorrect
        donors = {"correct": correct, "own": incorrect, "other-prompt": self.control_donor, "random": correct}
        return {arm: side for arm, side in donors.items() if side} | {"reverse": incorrect}


class Patcher:
    def __init__(self, store: Store, dataset: Dataset, config: PatchingConfig) -> None:
        self._store, self._site, self._seed = store, config.activation_site, config.seed
        self._layers = config.layers or sorted(dataset.capture.get_layers(self._site))
        self._block_count = store.get_model(dataset.model).n_layers - 1
        vocabulary = store.read_vocabulary(dataset.model)
        # A special token terminates a number even if its text contains digits.
        self._token_texts = vocabulary["token"].set(vocabulary["is_special"], "\n").to_list()

    def build_runs(self, case: Case) -> list[Run]:
        """Return two runs: the incorrect side with the patches of all arms but `reverse`, then the correct side."""
        from ...engine.patches import Patch, Run

        correct, incorrect, donors = case.pair.correct, case.pair.incorrect, case.get_donors()
        forward_patches, reverse_patches = [], []
        for arm, vectors in self._read_vectors(case).items():
            receiver, patches = (correct, reverse_patches) if arm == "reverse" else (incorrect, forward_patches)
            donor = donors[arm]
            expected_token_ids = [{token} for token in donor.remaining_tokens]
            texts = {self._get_piece(token).strip() for token in (donor.emitted_token, receiver.counterpart_token)}
            if arm in ("correct", "random", "reverse") and len(texts) == 1:  # The tokens differ only in whitespace.
                expected_token_ids[0].add(receiver.counterpart_token)
            patches += map(
                partial(Patch, expected_token_ids=expected_token_ids, site=self._site),
                self._layers,
                vectors,
                strict=True,
            )
        # The sides may tokenize an answer differently, so both runs record each side's gold token and wrong token.
        gold_tokens = [correct.emitted_token, incorrect.counterpart_token]
        logit_token_ids = [*gold_tokens, incorrect.emitted_token, correct.counterpart_token]
        max_tokens = max(len(correct.remaining_tokens), len(incorrect.remaining_tokens)) + _EXTRA_TOKENS
        runs = []
        for side, patches in ((incorrect, forward_patches), (correct, reverse_patches)):
            is_complete, read_prefix = partial(self._is_complete, side), self._get_prefix_reader(case, side)
            runs.append(Run(side.tokens, patches, logit_token_ids, is_complete, max_tokens, read_prefix))
        return runs

    def score_trials(self, case: Case, forward: list[Trial], reverse: list[Trial]) -> Iterator[dict[str, Any]]:
        """Yield one row of `scores` for each trial of the two runs of `build_runs`."""
        pair, donors = case.pair, case.get_donors()
        arms = ["unpatched", *(arm for arm in donors if arm != "reverse" for _ in self._layers)]
        arms += ["unpatched-reverse", *["reverse"] * len(self._layers)]
        for arm, trial in zip(arms, forward + reverse, strict=True):
            side = pair.correct if arm.endswith("reverse") else pair.incorrect
            yield {
                "prompt_id": pair.prompt_id,
                "group": pair.group,
                "sequence_id": side.sequence_id,
                "donor_id": donors[arm].sequence_id if arm in donors and arm != "random" else None,
                "arm": arm,
                "position": side.position,
                "layer": trial.patch.layer if trial.patch else None,
                "text": side.number_prefix + "".join(map(self._get_piece, trial.tokens)),
                "number": self._parse_answer(side, trial.tokens)[0],
                "logit_difference": max(trial.logits[:2]) - max(trial.logits[2:]),
            }

    def _read_vectors(self, case: Case) -> dict[str, np.ndarray]:
        """Return by arm the donor's activations [layers, steps, width] at the positions that emit its answer."""
        donors = case.get_donors()
        ranges = [(side, range(side.position, side.position + len(side.remaining_tokens))) for side in donors.values()]
        selection = self._store.select_rows(build_token_rows(ranges))
        activations = np.stack([selection.read_activations(layer, self._site) for layer in self._layers])
        ends = np.cumsum([len(positions) for _, positions in ranges])
        vectors = dict(zip(donors, np.split(activations, ends[:-1], axis=1), strict=True))
        for layer, rows in zip(self._layers, vectors["random"], strict=True):
            generator = np.random.RandomState(int(compute_digest(self._seed, case.pair.prompt_id, layer, digits=8), 16))
            noise = generator.standard_normal(rows.shape)
            rows[:] = noise * np.linalg.norm(rows, axis=1, keepdims=True) / np.linalg.norm(noise, axis=1, keepdims=True)
        return vectors

    def _get_prefix_reader(self, case: Case, side: Side) -> Callable[[int], np.ndarray] | None:
        """Return a reader of the stored residuals of `side.tokens`, or None if a position or inner layer is missing."""
        if not case.pair.is_prefix_captured:
            return None
        selection = self._store.select_rows(build_token_rows([(side, range(len(side.tokens)))]))
        return selection.read_residuals if set(selection.get_layers()).issuperset(range(1, self._block_count)) else None

    def _get_piece(self, token: int) -> str:
        # The output layer may have more rows than the tokenizer has tokens.
        return self._token_texts[token] if token < len(self._token_texts) else "\n"

    def _parse_answer(self, side: Side, tokens: Sequence[int]) -> tuple[float | None, bool]:
        pieces = list(map(self._get_piece, tokens))
        return decode_option(pieces) if side.is_choice else decode_number(side.number_prefix, pieces)

    def _is_complete(self, side: Side, tokens: Sequence[int]) -> bool:
        return self._parse_answer(side, tokens)[1]
