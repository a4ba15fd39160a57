import numpy as np
import pytest
from sklearn import model_selection
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline

from layertap.probes import BagOfWordsFitter, build_bag_of_words, cross_val_predict, roc_auc_score

FOLDS = np.arange(300) // 3 % 5


def predict_out_of_fold(texts, labels):
    return cross_val_predict(build_bag_of_words(texts), labels, FOLDS, BagOfWordsFitter())


@pytest.mark.parametrize(
    ("labels", "model", "method"),
    [
        (np.arange(300) % 2, LogisticRegression(alpha=0.1), "decision_function"),
        (np.arange(300) % 3, LogisticRegression(alpha=0.1), "predict_log_proba"),
        (np.arange(300) % 7 / 2, Ridge(), "predict"),
    ],
)
def test_scores_match_a_vectorizer_that_is_fitted_within_each_fold(labels, model, method):
    rng = np.random.default_rng(0)
    texts = [" ".join(f"Word{index}" for index in rng.zipf(1.3, 12) + int(label)) for label in labels]
    reference = make_pipeline(TfidfVectorizer(sublinear_tf=True), model)
    split = model_selection.PredefinedSplit(FOLDS)
    expected = model_selection.cross_val_predict(reference, texts, labels, cv=split, method=method)
    assert np.allclose(predict_out_of_fold(texts, labels), expected, atol=0.01)


@pytest.mark.parametrize(
    ("template", "negative", "positive"),
    [
        ("{0} это {1} город", "БОЛЬШОЙ", "малый"),
        ("第{0}个城市是{1}的", "上海", "海上"),
        ("เมือง{0}นี้{1}มาก", "ใหญ่", "เล็ก"),
        ("{0} यह {1} है", "दिन", "दान"),
        ("{0} is {1}", "👍", "👎"),
    ],
)
def test_a_predictive_term_is_found_in_any_script(template, negative, positive):
    labels = np.arange(300) % 2
    texts = [template.format(index, (negative, positive)[label]) for index, label in enumerate(labels)]
    assert roc_auc_score(labels, predict_out_of_fold(texts, labels)) == 1


@pytest.mark.parametrize("texts", [[""] * 300, [f"text{index}" for index in range(300)]])
def test_texts_without_a_shared_term_stay_at_chance(texts):
    labels = np.arange(300) % 2
    assert roc_auc_score(labels, predict_out_of_fold(texts, labels)) == pytest.approx(0.5, abs=0.05)
