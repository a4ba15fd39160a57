"""Verification, repair, garbage collection and dropping of activations."""
