"""Labelers, label versions and the label audit."""
