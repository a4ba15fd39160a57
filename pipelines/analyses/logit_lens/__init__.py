"""The logit lens: stored residuals projected through the final norm and the unembedding."""
