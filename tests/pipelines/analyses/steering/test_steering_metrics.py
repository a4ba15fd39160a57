import polars as pl

from layertap.pipelines.analyses.steering.metrics import compute_steering_metrics
from layertap.pipelines.config.steering import SteeringConfig


def test_rate_changes_are_omitted_if_scale_zero_has_no_samples():
    columns = {"prompt_id": range(12), "group": range(12), "sample": 0, "steer_scale": 2.0, "label": "correct"}
    columns |= {"truncated": False, "logprob": -1.0}
    samples = pl.concat(pl.DataFrame(columns | {"dataset": arm, "arm": arm}) for arm in ("direction", "random"))
    metrics = {row["metric"] for row in compute_steering_metrics(samples, SteeringConfig(resamples=200))}
    assert metrics == {"rate", "rate-over-random", "logprob", "truncation-rate"}
