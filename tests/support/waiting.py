"""Waiting for what gives no event, such as an expiry on another process's clock."""

import time

#: How long a test waits for something that should come at once.
PATIENCE = 30


def eventually(condition, seconds=PATIENCE, pause=0.03):
    """Give the first true value of ``condition()``."""
    until = time.monotonic() + seconds

    while not (value := condition()):
        assert time.monotonic() < until, f"Still not so after {seconds} seconds."
        time.sleep(pause)

    return value
