"""Metrics and their grouped confidence intervals."""
