"""The `doctor` command: checks and throughput measurements on every node."""
