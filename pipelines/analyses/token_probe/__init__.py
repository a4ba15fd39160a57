"""The token-probe analysis: a probe on next-token probabilities, within and across datasets."""
