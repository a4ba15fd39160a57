"""The bag-of-words baseline: a linear model on TF-IDF features. Slow imports are inside the functions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import Floats, Ints, is_regression
from .base import Features, SubsetFitter, Subsets, normalize_logits

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
"""A character of a script that does not separate words with spaces."""
_TERM = rf"[\w--{_UNSPACED}]+|\S"
_LOGISTIC_ALPHA = 0.1
"""The L2 penalty. scikit-learn's default of 1 underfits TF-IDF rows, which have unit norm."""


@dataclass(frozen=True, eq=False)
class BagOfWords:
    counts: Any
    """A SciPy CSR array [texts, terms]. A probe uses only the terms of its training texts."""

    def __len__(self) -> int:
        return self.counts.shape[0]

    def __getitem__(self, selection: Ints | NDArray[np.bool_] | slice) -> BagOfWords:
        return BagOfWords(self.counts[selection])


def build_bag_of_words(texts: Sequence[str]) -> BagOfWords:
    """Count the terms of each text, in lower case: words, numbers and symbols.

    In scripts without spaces, such as Chinese and Thai, the terms are characters and pairs of adjacent characters.
    """
    import polars as pl
    from scipy.sparse import csr_array

    terms = pl.Series("term", texts, pl.String).str.normalize("NFKC").str.to_lowercase().str.extract_all(_TERM)
    # An empty text gets the term "", so that the vocabulary is never empty.
    unigrams = terms.to_frame().with_row_index("row").explode("term", empty_as_null=True).fill_null("")
    is_unspaced = pl.col("term").str.contains(_UNSPACED)
    bigrams = unigrams.with_columns(pl.col("term") + pl.col("term").shift(-1)).filter(
        unigrams.select(is_unspaced & is_unspaced.shift(-1) & (pl.col("row") == pl.col("row").shift(-1))).to_series()
    )
    table = pl.concat([unigrams, bigrams])
    vocabulary = table["term"].unique().sort()
    columns = table["term"].cast(pl.Enum(vocabulary)).to_physical()
    coordinates = (table["row"].to_numpy().astype(np.int32), columns.to_numpy().astype(np.int32))
    return BagOfWords(csr_array((np.ones(len(table)), coordinates), shape=(len(terms), len(vocabulary))))


@dataclass(frozen=True, eq=False)
class BagOfWordsProbe:
    vocabulary: Ints
    """The columns of the terms that occur in the training texts."""
    tfidf: Any
    model: Any

    def decision_function(self, features: BagOfWords) -> Floats:
        """Return the scores of `features`, which must come from the training texts' `build_bag_of_words` call."""
        matrix = self.tfidf.transform(features.counts[:, self.vocabulary])
        return normalize_logits(matrix @ np.atleast_2d(self.model.coef_).T + self.model.intercept_)


class BagOfWordsFitter(SubsetFitter):
    """Sublinear TF-IDF with logistic regression, or with ridge regression for float labels."""

    def fit_subsets(self, features: Features, labels: NDArray, subsets: Subsets, groups: Ints) -> list[BagOfWordsProbe]:
        from sklearn.feature_extraction.text import TfidfTransformer
        from sklearn.linear_model import LogisticRegression, Ridge

        probes = []
        for rows in subsets:
            counts, tfidf = features.counts[rows], TfidfTransformer(sublinear_tf=True)
            vocabulary = np.flatnonzero(np.bincount(counts.indices))
            model = Ridge() if is_regression(labels) else LogisticRegression(alpha=_LOGISTIC_ALPHA, max_iter=1000)
            model.fit(tfidf.fit_transform(counts[:, vocabulary]), labels[rows])
            probes.append(BagOfWordsProbe(vocabulary, tfidf, model))
        return probes
