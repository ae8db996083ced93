"""Command output: results go to stdout, and everything else to stderr."""

from __future__ import annotations

import json
import logging
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from typing import Any, Literal

import click

from ..errors import LOGGER_NAME, ConfigurationError
from ..transports.standard_streams import claim_stdout

_WIDTH = 88


@contextmanager
def result_writer() -> Iterator[Callable[[str], None]]:
    """Yield a function that writes to stdout. Other output goes to stderr."""
    with claim_stdout() as output, report_config_errors():

        def write(text: str) -> None:
            output.write(text.encode(errors="backslashreplace") + b"\n")
            output.flush()

        yield write


@contextmanager
def report_config_errors() -> Iterator[None]:
    """Show a configuration error as a message, without a traceback."""
    try:
        yield
    except ConfigurationError as error:
        raise click.ClickException(str(error)) from error


def describe_error(error: BaseException) -> str:
    """Return the exception's type and the first line of its message."""
    return ": ".join([type(error).__name__, *str(error).splitlines()[:1]])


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


def echo_err(text: str) -> None:
    """Print a message to stderr."""
    click.echo(text, err=True)


def format_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_table(rows: Sequence[Sequence[str | int]]) -> str:
    """Align the columns, right-aligning numbers."""
    columns = []

    for column in zip(*rows, strict=True):
        cells = [f"{cell:,}" if isinstance(cell, int) else cell for cell in column]
        pad = str.rjust if any(isinstance(c, int) for c in column) else str.ljust
        width = max(map(len, cells))
        columns.append([pad(cell, width) for cell in cells])

    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "error"]
    #: What was checked, in one word.
    check: str
    message: str
    fix: str | None = None


def format_findings(findings: Sequence[Finding]) -> str:
    """Format each finding with its fix, followed by the totals."""
    width = max((len(finding.check) for finding in findings), default=0)
    lines = []

    for finding in findings:
        head = f"{finding.level:7}  {finding.check:{width}}  "
        lines.append(_wrap(head, finding.message))

        if finding.fix:
            lines.append(_wrap(" " * len(head), f"Fix: {finding.fix}"))

    levels = [finding.level for finding in findings]
    errors, warnings = (pluralize(levels.count(n), n) for n in ("error", "warning"))
    return "\n".join([*lines, *[""] * bool(lines), f"{errors}, {warnings}."])


def exit_on_findings(findings: Sequence[Finding], strict: bool) -> None:
    failing = ("error", "warning") if strict else ("error",)

    if any(finding.level in failing for finding in findings):
        click.get_current_context().exit(1)


def _wrap(head: str, text: str) -> str:
    # Don't break names and URLs, so that they can be copied.
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=head,
        subsequent_indent=" " * len(head),
        break_long_words=False,
        break_on_hyphens=False,
    )
