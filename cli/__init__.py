"""The command line: arguments and console output. The logic is in `pipelines`."""
