"""Probe types and their fitters."""
