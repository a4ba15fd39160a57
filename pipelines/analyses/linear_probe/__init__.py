"""The linear-probe analysis: a probe at each layer with its controls, saved probes and scoring."""
