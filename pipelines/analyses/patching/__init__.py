"""Activation patching between the correct and the incorrect sample of a pair."""
