"""Redirect or collect the extension's log while a command runs."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler

from ..context import Context
from ..errors import LOGGER_NAME
from ._output import describe_error


@contextmanager
def redirect_log(handler: logging.Handler) -> Iterator[None]:
    """Send the extension's log to ``handler`` only. Call it after loading the app."""
    logger = logging.getLogger(LOGGER_NAME)
    level, propagate = logger.level, logger.propagate
    logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))
    logger.propagate = False
    logger.addHandler(handler)

    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


@contextmanager
def capture_warnings() -> Iterator[BufferingHandler]:
    """Collect the extension's warnings and errors instead of printing them."""
    log = BufferingHandler(sys.maxsize)
    log.setLevel(logging.WARNING)

    with redirect_log(log):
        yield log


def log_message(record: logging.LogRecord, ctx: Context) -> str:
    """Return a record's message and its exception, without the correlation id."""
    text = record.getMessage().replace(f" (correlation id {ctx.correlation_id})", "")
    error = record.exc_info[1] if record.exc_info else None
    return text if error is None else f"{text} {describe_error(error)}"
