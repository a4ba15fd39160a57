"""Times the attention probe's cross-validated sweep over layers against probelab's, each on one thread.

    python benchmarks/peers_attention.py                               # simulated activations
    python benchmarks/peers_attention.py --store runs/cities --layers 10 16 --group city

The store must have been captured with `--positions all`, and have a `label` column of two classes. Both sides get
the same float32 activations in memory and the same five folds.
"""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
import probelab
import torch
from comparison import HEADER, format_row, measure_seconds
from threadpoolctl import threadpool_limits

from layertap import probes
from layertap.probes import TokenSequences
from layertap.store import Store

AUC_TOLERANCE = 0.01
PROBELAB_SETTINGS = {
    "defaults": {},
    "tuned": {"hidden_dim": 32, "learning_rate": 2e-3, "dropout": 0.0},
    "fast": {"hidden_dim": 16, "learning_rate": 3e-3, "dropout": 0.0, "patience": 3},
    "fastest": {"hidden_dim": 8, "learning_rate": 5e-3, "dropout": 0.0, "patience": 2},
}


class Task(NamedTuple):
    layers: list[TokenSequences]
    labels: np.ndarray
    groups: np.ndarray


def simulate_task(count: int = 600, mean_length: int = 24, width: int = 576, layer_count: int = 2) -> Task:
    """Tokens with a decaying spectrum and large means. Three tokens of each positive sequence have a shift."""
    rng = np.random.default_rng(0)
    labels, lengths = np.arange(count) % 2, rng.integers(mean_length // 2, mean_length * 3 // 2, count)
    planted_rows = (np.cumsum(lengths) - lengths + rng.integers(lengths - 2))[labels == 1, None] + np.arange(3)
    layers = []
    for signal in np.linspace(0.9, 1.3, layer_count):
        latent = rng.standard_normal((lengths.sum(), width), dtype=np.float32)
        latent[planted_rows, 10:30] += signal
        latent /= np.arange(1, width + 1) ** 0.5
        tokens = latent @ rng.standard_normal((width, width), dtype=np.float32) + rng.standard_normal(width)
        layers.append(TokenSequences.from_array(tokens, lengths))
    return Task(layers, labels, np.arange(count) // 2)


def read_task(store: Store, layers: list[int], group: str) -> Task:
    rows = store.tokens().join(store.sequences(), on="sequence_id").sort("sequence_id", "position").collect()
    last_rows, lengths = rows.filter(pl.col("is_last")), rows["sequence_id"].rle().struct.field("len").to_numpy()
    sequences = [TokenSequences.from_array(store.residuals(rows, layer=layer), lengths) for layer in layers]
    return Task(sequences, np.unique(last_rows["label"], return_inverse=True)[1], last_rows[group].to_numpy())


def sweep_with_layertap(task: Task, folds: np.ndarray) -> list[float]:
    fit = probes.AttentionFitter(device="cpu")
    scores = [probes.cross_val_predict(layer, task.labels, folds, fit, task.groups) for layer in task.layers]
    return [probes.roc_auc_score(task.labels, layer_scores) for layer_scores in scores]


def sweep_with_probelab(task: Task, folds: np.ndarray, settings: dict) -> list[float]:
    def to_activations(sequences: TokenSequences) -> probelab.Activations:
        offsets = np.concatenate([[0], np.cumsum(sequences.lengths)])
        return probelab.Activations.from_flat(torch.from_numpy(sequences.read_tokens()), torch.from_numpy(offsets))

    aucs = []
    for layer in task.layers:
        scores = np.empty(len(folds))
        for is_test in folds == np.unique(folds)[:, None]:
            probe = probelab.probes.Attention(seed=0, device="cpu", **settings)
            probe.fit(to_activations(layer[~is_test]), torch.from_numpy(task.labels[~is_test]))
            scores[is_test] = probe.predict_logits(to_activations(layer[is_test])).detach().numpy()
        aucs.append(probes.roc_auc_score(task.labels, scores))
    return aucs


def measure_attention_rows(task: Task, setting_names: Sequence[str] = ("fast", "fastest")) -> Iterator[str]:
    """The ratio is against probelab's fastest settings whose mean AUC is within AUC_TOLERANCE of its best."""
    folds, thread_count = probes.assign_group_folds(task.labels, task.groups), torch.get_num_threads()
    torch.set_num_threads(1)
    torch.optim.AdamW([torch.zeros(1)])  # Its first call imports torch's compiler, which must not be timed.
    with threadpool_limits(1), torch.enable_grad():
        seconds, aucs = measure_seconds(partial(sweep_with_layertap, task, folds))
        peers = {
            f"probelab, {name}": measure_seconds(partial(sweep_with_probelab, task, folds, PROBELAB_SETTINGS[name]))
            for name in setting_names
        }
    torch.set_num_threads(thread_count)
    peer_aucs = {name: np.mean(layer_aucs) for name, (_, layer_aucs) in peers.items()}
    peer_rates = {name: len(task.layers) / peer_seconds for name, (peer_seconds, _) in peers.items()}
    min_auc = max(peer_aucs.values()) - AUC_TOLERANCE
    yield format_row(
        f"Attention sweep, 5 folds, {len(task.labels):,} sequences, {task.layers[0].lengths.sum():,} tokens",
        "layers/s",
        len(task.layers) / seconds,
        {name: rate for name, rate in peer_rates.items() if peer_aucs[name] >= min_auc},
        f"mean AUC {np.mean(aucs):.3f}",
        *(f"{name}: AUC {auc:.3f} at {peer_rates[name]:.3g}" for name, auc in peer_aucs.items()),
    )
    if np.mean(aucs) < min_auc:
        raise SystemExit(f"the mean AUC is more than {AUC_TOLERANCE} below probelab's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--store", help="by default, the activations are simulated")
    parser.add_argument("--layers", type=int, nargs="+", default=[10, 16], help="of the store")
    parser.add_argument("--group", default="sequence_id", help="the store's column of groups")
    parser.add_argument(
        "--settings", nargs="+", choices=PROBELAB_SETTINGS, default=["fast", "fastest"], help="probelab's"
    )
    options = parser.parse_args()
    task = read_task(Store.open(options.store), options.layers, options.group) if options.store else simulate_task()
    print(HEADER)
    for row in measure_attention_rows(task, options.settings):
        print(row, flush=True)


if __name__ == "__main__":
    main()
