"""Finding the pairs of similar texts, in time that is near-linear in the number of words."""

import hashlib
import os
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from scipy import sparse

MIN_SIMILARITY = 0.3
_STRICT_SIMILARITY = 0.5
"""The cosine threshold for prefixes, and across datasets, where one false match makes a whole arm cross-fitted."""
_PREFIX_WORDS = 8
_STEM_SHARE, _MAX_STEM_FREQUENCY = 0.6, 4
"""A stem is a prefix with at least `_STEM_SHARE` of a text's words, found in at most `_MAX_STEM_FREQUENCY` texts."""
_MINHASH_ROUNDS = 16
_BATCH_ENTRIES = 2**22
_CONTEXT_CHARACTERS = 100
_BATCH_BYTES = 2**22
_MAX_UNSAMPLED_BYTES = 2**25
"""Above this much text, only the features whose hash is a multiple of a stride are kept, to bound the memory."""

# In scripts that are written without spaces, each character is a word. Long runs, such as DNA, are cut into parts.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTERS = rf"[\w--[{_UNSPACED}]]{{1,16}}"
_WORD = rf"{_LETTERS}(?:[-.]{_LETTERS})?|\S"


class Pairs(NamedTuple):
    """Two indices [pairs] and their similarity [pairs], from `MIN_SIMILARITY` to 1."""

    left: np.ndarray
    right: np.ndarray
    similarity: np.ndarray

    @classmethod
    def concatenate(cls, parts: Sequence[Pairs]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def select(self, index: np.ndarray) -> Pairs:
        return Pairs(*(column[index] for column in self))


class TextFeatures(NamedTuple):
    """`ngrams` and `prefixes` contain unit TF-IDF vectors: `index` (ascending), `feature` (a hash) and `weight`."""

    texts: pl.Series
    """The normalized texts, truncated if `stride` > 1. They are only used as sort keys."""
    ngrams: pl.DataFrame
    prefixes: pl.DataFrame
    word_set_hashes: np.ndarray
    stems: pl.DataFrame
    stride: int
    """Only features whose hash is a multiple of this power of two are kept, so a larger stride keeps a subset."""


def extract_features(texts: pl.Series, max_frequency: int) -> TextFeatures:
    """Return the features of `texts`, except those in over `max_frequency` texts, which belong to a template."""
    # A shared system prompt can be most of the input, and contains only features that would be ignored.
    shared_prefix = os.path.commonprefix([str(texts.min()), str(texts.max())])  # noqa: RUF071
    skipped_length = max(0, len(shared_prefix) - _CONTEXT_CHARACTERS)
    ends = (texts.str.len_bytes() - len(shared_prefix[:skipped_length].encode())).to_numpy().cumsum(dtype=np.int64)
    stride = 1 << (max(int(ends[-1]) - 1, 0) // _MAX_UNSAMPLED_BYTES).bit_length()
    starts = np.unique(ends // _BATCH_BYTES, return_index=True)[1].tolist()
    batches = (
        _hash_features(texts[start:stop].str.slice(skipped_length), start, stride)
        for start, stop in pairwise([*starts, len(texts)])
    )
    ngrams, prefixes, summaries = map(pl.concat, zip(*batches, strict=True))
    ngrams = _compute_tf_idf(_drop_common_features(ngrams, max_frequency), len(texts))
    prefixes = _drop_common_features(prefixes, max_frequency)
    stems = prefixes.filter("is_long", pl.col("frequency").is_between(2, _MAX_STEM_FREQUENCY))
    prefixes = _compute_tf_idf(prefixes.filter(pl.int_range(pl.len()).over("index") < _PREFIX_WORDS), len(texts))
    return TextFeatures(summaries["text"], ngrams, prefixes, summaries["word_set_hash"].to_numpy(), stems, stride)


def _hash_features(texts: pl.Series, first_index: int, stride: int) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """Return tables of each text's distinct words and bigrams, of its prefixes, and of its sort key and word hash."""
    is_ascii = texts.str.len_bytes().equals(texts.str.len_chars())  # Normalization is slow, and leaves ASCII as it is.
    texts = (texts if is_ascii else texts.str.normalize("NFKC")).str.to_lowercase()
    words = texts.str.extract_all(_WORD)
    lengths = words.list.len().to_numpy().astype(np.int64)
    hashes, index = _hash_words(words.explode().drop_nulls()), np.repeat(np.arange(len(texts), dtype=np.int32), lengths)
    starts = lengths.cumsum() - lengths
    positions = np.arange(len(index)) - np.repeat(starts, lengths)
    # A prefix's hash is a difference of two cumulative sums, so uint64 overflow does not change it.
    sums = np.concatenate([np.zeros(1, np.uint64), _mix_hashes(hashes + positions.view(np.uint64)).cumsum()])
    prefix_hashes = sums[1:] - np.repeat(sums[starts], lengths)
    bigram_hashes = _mix_hashes(np.roll(hashes, 1)) + hashes

    def sample_features(features: np.ndarray, min_position: int = 0) -> pl.DataFrame:
        """Keep the multiples of `stride` in `features` [words], the hashes of the features that end at each word."""
        kept = np.flatnonzero((features & (stride - 1) == 0) & (positions >= min_position))
        is_long = positions[kept] + 1 >= _STEM_SHARE * lengths[index[kept]]
        return pl.DataFrame({"index": index[kept] + first_index, "feature": features[kept], "is_long": is_long})

    ngrams = pl.concat([sample_features(hashes), sample_features(bigram_hashes, min_position=1)]).drop("is_long")
    word_set_hashes = np.zeros(len(texts), np.uint64)
    np.add.at(word_set_hashes, index, hashes)
    # If `stride` > 1, the sort keys are truncated to save memory, and copied because a slice retains its buffer.
    sort_keys = texts if stride == 1 else pl.Series(texts.str.head(_CONTEXT_CHARACTERS * 2).to_list())
    summaries = pl.DataFrame({"text": sort_keys, "word_set_hash": word_set_hashes})
    return ngrams.unique().sort("index", "feature"), sample_features(prefix_hashes), summaries


def find_similar_pairs(features: TextFeatures) -> Pairs:
    """Return pairs of similar texts of one dataset: enough to connect each set of near copies, not all pairs."""
    # "3 + 4 = 7" and "3 + 4 = 9" have no rare word or bigram in common, but differ only after their stem.
    same_stem = _pair_equal_hashes(features.stems["index"].to_numpy(), features.stems["feature"].to_numpy())
    similar = _find_pairs(features.texts, features.ngrams, features.prefixes, features.word_set_hashes, MIN_SIMILARITY)
    return Pairs.concatenate([same_stem, similar])


def find_cross_dataset_pairs(datasets: Sequence[TextFeatures]) -> Pairs:
    """Return pairs of similar texts of different datasets, as indices into the concatenation of the datasets."""
    sizes = [len(features.texts) for features in datasets]
    offsets = np.cumsum([0, *sizes[:-1]]).tolist()

    def concatenate(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
        if (stride := max(features.stride for features in datasets)) > 1:
            unit_weight = pl.col("weight") / (pl.col("weight") ** 2).sum().over("index").sqrt()
            frames = [f.filter(pl.col("feature") % stride == 0).with_columns(unit_weight) for f in frames]
        return pl.concat(f.with_columns(pl.col("index") + offset) for f, offset in zip(frames, offsets, strict=True))

    texts, ngrams, prefixes, hashes, *_ = zip(*datasets, strict=True)
    joint = pl.concat(texts), concatenate(ngrams), concatenate(prefixes), np.concatenate(hashes)
    pairs, dataset_indices = _find_pairs(*joint, _STRICT_SIMILARITY), np.repeat(np.arange(len(sizes)), sizes)
    return pairs.select(dataset_indices[pairs.left] != dataset_indices[pairs.right])


def _pair_equal_hashes(indices: np.ndarray, hashes: np.ndarray) -> Pairs:
    order = np.argsort(hashes, kind="stable")
    pairs = Pairs(indices[order[:-1]], indices[order[1:]], np.ones(len(order[1:])))
    return pairs.select(np.diff(hashes[order]) == 0)


def _find_pairs(
    texts: pl.Series, ngrams: pl.DataFrame, prefixes: pl.DataFrame, word_set_hashes: np.ndarray, threshold: float
) -> Pairs:
    text_count = len(texts)
    same_words = _pair_equal_hashes(np.arange(text_count), word_set_hashes)

    vectors, feature_hashes = _build_matrix(ngrams, text_count)
    same_ngrams = _filter_by_cosine(vectors, *_find_candidates(vectors, feature_hashes), threshold)

    # Texts that continue one prompt share only a prefix. That is weak evidence, so it gets the lowest similarity.
    order = texts.arg_sort().to_numpy().astype(np.intp)
    same_prefix = _filter_by_cosine(_build_matrix(prefixes, text_count)[0], order[:-1], order[1:], _STRICT_SIMILARITY)
    same_prefix.similarity[:] = MIN_SIMILARITY
    return Pairs.concatenate([same_words, same_ngrams, same_prefix])


def _hash_words(words: pl.Series) -> np.ndarray:
    """Return each word's BLAKE2b hash as uint64. `Series.hash` varies between versions, so it only deduplicates."""
    codes = words.hash()  # Integers are faster to deduplicate than strings.
    first_indices = codes.arg_unique()
    vocabulary = words[first_indices].to_list()
    digests = b"".join(hashlib.blake2b(word.encode(), digest_size=8).digest() for word in vocabulary)
    return codes.replace_strict(codes[first_indices], pl.Series(np.frombuffer(digests, "<u8"))).to_numpy()


def _mix_hashes(values: np.ndarray) -> np.ndarray:
    """Apply a pseudorandom bijection of uint64."""
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        values = (values ^ (values >> 30)) * np.uint64(multiplier)
    return values ^ (values >> 31)


def _drop_common_features(entries: pl.DataFrame, max_frequency: int) -> pl.DataFrame:
    return entries.with_columns(frequency=pl.len().over("feature")).filter(pl.col("frequency") <= max_frequency)


def _compute_tf_idf(entries: pl.DataFrame, text_count: int) -> pl.DataFrame:
    idf = pl.col("idf")
    return entries.with_columns(idf=((text_count + 1) / pl.col("frequency")).log()).select(
        "index", "feature", weight=(idf / (idf * idf).sum().over("index").sqrt()).cast(pl.Float32)
    )


def _build_matrix(entries: pl.DataFrame, text_count: int) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the matrix [texts, features] and the feature hashes, without features that occur in only one text."""
    entries = entries.filter(pl.col("feature").is_duplicated())
    hashes, columns = np.unique(entries["feature"].to_numpy(), return_inverse=True)
    coordinates = entries["index"].to_numpy(), columns.astype(np.int32)
    return sparse.csr_array((entries["weight"].to_numpy(), coordinates), shape=(text_count, len(hashes))), hashes


def _find_candidates(vectors: sparse.csr_array, feature_hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return candidate pairs by weighted MinHash: each round pairs a text with the next that drew the same feature."""
    text_count = len(vectors.indptr) - 1
    rows = np.flatnonzero(np.diff(vectors.indptr))
    weights = np.log((text_count + 1) / np.bincount(vectors.indices, minlength=len(feature_hashes))) ** 2

    def draw_features(seed: int) -> np.ndarray:
        uniform = ((_mix_hashes(feature_hashes + np.uint64(seed)) >> 12) + 0.5) / 2**52
        priorities = (-np.log(uniform) / weights).astype(np.float32)
        return np.minimum.reduceat(priorities[vectors.indices], vectors.indptr[rows]).view(np.uint32).astype(np.uint64)

    pair_codes, previous_features = [], draw_features(0)
    for seed in range(1, _MINHASH_ROUNDS + 1):
        drawn_features = draw_features(seed)
        order = np.argsort(drawn_features << 32 | previous_features, kind="stable")
        left, right, is_equal = rows[order[:-1]], rows[order[1:]], np.diff(drawn_features[order]) == 0
        pair_codes.append((np.minimum(left, right) * text_count + np.maximum(left, right))[is_equal])
        previous_features = drawn_features
    return np.divmod(pl.Series(np.concatenate(pair_codes)).sort().unique(maintain_order=True).to_numpy(), text_count)


def _filter_by_cosine(vectors: sparse.csr_array, left: np.ndarray, right: np.ndarray, threshold: float) -> Pairs:
    cosines = np.zeros(len(left))
    batch_size = max(1, _BATCH_ENTRIES * len(vectors.indptr) // max(vectors.nnz, len(vectors.indptr)))
    for start in range(0, len(left), batch_size):
        batch = slice(start, start + batch_size)
        cosines[batch] = vectors[left[batch]].multiply(vectors[right[batch]]).sum(axis=1)
    cosines = cosines.round(3)
    return Pairs(left, right, cosines).select(cosines > threshold)
