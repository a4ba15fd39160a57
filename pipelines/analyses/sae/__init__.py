"""Top-k sparse autoencoders on stored activations."""
