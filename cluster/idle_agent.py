"""Runs in place of the embedded Ray's dashboard agent, since a raylet exits when that process does."""

import os
import time

if __name__ == "__main__":
    raylet_pid = os.getppid()
    while os.getppid() == raylet_pid != 1:
        time.sleep(0.5)
