"""Steering and ablation: whether a direction changes what the model writes."""
