"""Statistics on arrays: probes, cross-validation and grouped bootstrap intervals."""

# ruff: noqa: F401 (these imports are the public API)
from .estimators.aggregation import AggregatingFitter, AggregatingProbe, aggregate_scores, parse_aggregation
from .estimators.bag_of_words import BagOfWordsFitter, build_bag_of_words
from .estimators.base import Features, Fitter, Probe, SubsetFitter
from .estimators.fitting import fit_probe
from .estimators.linear import LinearProbe, fit_mass_mean, scores_to_predictions, scores_to_probabilities
from .estimators.logistic import fit_logistic
from .estimators.neural import AttentionFitter, AttentionProbe, MlpFitter, MlpProbe
from .estimators.next_token import TokenProbe, build_token_features, compute_cohens_d, fit_token_probe
from .estimators.ridge import RidgeFitter, RidgeProbe
from .estimators.serialization import probe_from_tensors, probe_to_tensors
from .estimators.solver import ConvergenceError
from .groups import InsufficientDataError, assign_group_folds, merge_groups, require_groups, split_holdout
from .metrics.bootstrap import Interval
from .metrics.means import accuracy_interval, macro_f1_interval, mean_difference_interval, mean_interval
from .metrics.ranking import auc_difference_interval, auc_interval, resample_auc, roc_auc_score
from .metrics.regression import (
    mean_absolute_error_interval,
    r2_difference_interval,
    r2_interval,
    r2_score,
    spearman_interval,
)
from .metrics.thresholds import Threshold, compute_threshold, false_positive_rate_interval, recall_interval
from .model_selection.calibration import Controls, calibrate_arm, fit_calibrated
from .model_selection.cross_validation import cross_val_predict
from .sequences import TokenSequences
