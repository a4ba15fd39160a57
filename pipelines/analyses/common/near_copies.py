"""Clusters near copies (near-duplicate texts) without using their labels, with a bound on the size of a cluster."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from .text_similarity import MIN_SIMILARITY, Pairs, extract_features, find_cross_dataset_pairs, find_similar_pairs

_THRESHOLDS = np.linspace(1, MIN_SIMILARITY, 15).round(2)


class Corpus(NamedTuple):
    """The texts of one dataset."""

    texts: pl.Series
    groups: np.ndarray
    """[texts]: consecutive codes of the groups that the exact-match keys define."""
    is_grouped: bool = False
    """Whether `groups` is final. The texts are then compared only with those of corpora that are not grouped."""


def cluster_near_copies(corpora: Sequence[Corpus]) -> list[np.ndarray]:
    """Return the cluster codes [texts] of each corpus. Corpora share a code where they share near copies.

    The clusters do not depend on the order of the texts.
    """
    if all(corpus.is_grouped for corpus in corpora):
        offsets = np.cumsum([0, *(corpus.groups.max() + 1 for corpus in corpora)])
        return [corpus.groups + offset for corpus, offset in zip(corpora, offsets, strict=False)]

    # The graph has a node for each group. Numbering them in the order of their texts breaks ties reproducibly.
    features, row_nodes, text_nodes, group_counts = [], [], [], []
    for corpus in corpora:
        # Avoid copying the texts: `unique` runs on their ranks, and indexing copies a Series unless it has one chunk.
        texts = corpus.texts.rechunk()
        table = pl.DataFrame({"text_rank": texts.rank("dense"), "group": corpus.groups}).with_row_index("row")
        table = table.unique(["text_rank", "group"]).sort("text_rank", "group")
        ranks = np.argsort(table["group"].unique(maintain_order=True).to_numpy()) + sum(group_counts)
        features.append(extract_features(texts[table["row"]], get_max_cluster_size(len(table))))
        row_nodes.append(ranks[corpus.groups])
        text_nodes.append(ranks[table["group"].to_numpy()])
        group_counts.append(len(ranks))
    node_corpora = np.repeat(np.arange(len(corpora)), group_counts)

    edges = [
        _map_pairs(find_similar_pairs(corpus_features), nodes)
        for corpus, corpus_features, nodes in zip(corpora, features, text_nodes, strict=True)
        if not corpus.is_grouped
    ]
    if len(corpora) > 1:
        pairs = _map_pairs(find_cross_dataset_pairs(features), np.concatenate(text_nodes))
        is_grouped = np.array([corpus.is_grouped for corpus in corpora])[node_corpora]
        edges.append(pairs.select(~(is_grouped[pairs.left] & is_grouped[pairs.right])))
    graph = Pairs.concatenate(edges)
    clusters = _merge_small_clusters(_cut_dendrogram(graph, node_corpora), graph, node_corpora)
    return [clusters[nodes] for nodes in row_nodes]


def get_max_cluster_size(count: int) -> int:
    """Return 5% of `count`, within 1 to 1,000. If that is below 8, return 10% (at most 8), so clusters can form."""
    return max(1, min(count // 10, 8), min(count // 20, 1000))


def _map_pairs(pairs: Pairs, nodes: np.ndarray) -> Pairs:
    return Pairs(nodes[pairs.left], nodes[pairs.right], pairs.similarity)


def _cut_dendrogram(graph: Pairs, node_corpora: np.ndarray) -> np.ndarray:
    """Return each node's largest single-linkage cluster that is within the size bound of every corpus."""
    # SciPy is slow to import, and a capture imports this module without grouping anything.
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components

    node_count = len(node_corpora)
    clusters = components = np.arange(node_count)
    for level, threshold in enumerate(_THRESHOLDS, 1):
        is_new = (graph.similarity >= threshold) & (components[graph.left] != components[graph.right])
        ends = components[graph.left[is_new]], components[graph.right[is_new]]
        adjacency = sparse.coo_array((np.ones(is_new.sum(), bool), ends), shape=(node_count, node_count))
        components = connected_components(adjacency, directed=False)[1][components].astype(np.intp)
        is_small = np.ones(node_count, bool)
        for members in np.split(components, np.bincount(node_corpora).cumsum()[:-1]):
            is_small &= np.bincount(members, minlength=node_count) <= get_max_cluster_size(len(members))
        clusters = np.where(is_small[components], components + level * node_count, clusters)
    return np.unique(clusters, return_inverse=True)[1]


def _merge_small_clusters(clusters: np.ndarray, graph: Pairs, node_corpora: np.ndarray) -> np.ndarray:
    """Merge `clusters` along edges of `graph`, most similar first, up to an average of 8 nodes per corpus.

    In templated data, equally similar pairs can chain all texts together, so that the dendrogram has no usable cut.
    """
    # A node's load is 1 / its corpus's node limit (8, or less below 320 nodes). A cluster may hold load 1 per corpus.
    node_loads = 1 / np.clip(np.bincount(node_corpora) // 40, 1, 8)[node_corpora]
    loads = np.bincount(clusters, node_loads).tolist()
    corpus_masks, parents = [0] * len(loads), list(range(len(loads)))
    for cluster, corpus in zip(clusters.tolist(), node_corpora.tolist(), strict=True):
        corpus_masks[cluster] |= 1 << corpus

    def find_root(cluster: int) -> int:
        while parents[cluster] != cluster:
            cluster = parents[cluster]
        return cluster

    graph = graph.select(clusters[graph.left] != clusters[graph.right])
    graph = graph.select(np.argsort(-graph.similarity, kind="stable"))
    for left, right in zip(clusters[graph.left].data, clusters[graph.right].data, strict=True):
        left, right = find_root(left), find_root(right)
        load, mask = loads[left] + loads[right], corpus_masks[left] | corpus_masks[right]
        if left != right and load <= mask.bit_count() + 1e-9:
            parents[right], loads[left], corpus_masks[left] = left, load, mask
    return np.array(list(map(find_root, range(len(parents)))))[clusters]
