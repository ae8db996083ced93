"""Reserves stdin and stdout for the protocol, whatever the app prints or runs."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from io import BufferedReader
from typing import BinaryIO


@contextmanager
def claim_stdout() -> Iterator[BinaryIO]:
    """Yield the real stdout, and redirect all other output to stderr."""
    stdout = sys.stdout
    stdout.flush()

    with redirect_stdout(sys.stderr):
        if stdout is not sys.__stdout__:  # Captured, as by Click's test runner.
            yield stdout.buffer
            return

        # Descriptor 1 itself moves, for C libraries and for child processes. It never
        # moves back, since work that outlives its deadline may still print.
        output = open(os.dup(1), "wb")
        os.dup2(2, 1)

        try:
            yield output
        finally:
            with suppress(BrokenPipeError):
                output.close()


@contextmanager
def claim_stdin() -> Iterator[BinaryIO]:
    """Yield the real stdin, and keep child processes from reading it."""
    if sys.stdin is not sys.__stdin__:
        yield sys.stdin.buffer
        return

    # Only the raw file is closed: a buffer would first wait for a read in progress.
    with open(os.dup(0), "rb", buffering=0) as source:
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)

        yield BufferedReader(source)
