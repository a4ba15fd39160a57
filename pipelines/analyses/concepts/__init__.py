"""The concept probes, which compare the correct and the incorrect side of the pairs of a word problem."""
