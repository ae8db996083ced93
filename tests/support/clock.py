"""A pytest plugin for tests of what happens when a deadline passes.

A short deadline that counts from a call's arrival may pass before the handler begins,
on a busy machine. So these tests start the clock where the work should be overtaken.
"""

import time

import pytest


class Clock:
    """The clock of every deadline. It stands still until :meth:`start`."""

    def __init__(self):
        self._stopped_at = time.monotonic()
        self._lag = None

    def __call__(self):
        return self._stopped_at if self._lag is None else time.monotonic() - self._lag

    def start(self):
        if self._lag is None:
            self._lag = time.monotonic() - self._stopped_at

    def stop(self):
        self._stopped_at = self()
        self._lag = None


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr("flask_questpie_mcp.concurrency.monotonic", clock := Clock())
    return clock
