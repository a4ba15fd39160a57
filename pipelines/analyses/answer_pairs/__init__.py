"""Matched pairs for the logit lens and patching, aligned at the token where their answers diverge."""
