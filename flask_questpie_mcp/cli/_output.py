"""Command output: results go to stdout, and everything else to stderr."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from ..auth.rules import RuleFault
from ..errors import ConfigurationError
from ..transports.standard_streams import claim_stdout

LINE_WIDTH = 88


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


def describe_fault(fault: RuleFault) -> str:
    cause = "" if fault.error is None else f" {describe_error(fault.error)}"
    return fault.message() + cause


def describe_error(error: BaseException) -> str:
    """Return the exception's type and the first line of its message."""
    return ": ".join([type(error).__name__, *str(error).splitlines()[:1]])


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
        cells = [_format_cell(cell) for cell in column]
        pad = str.rjust if any(isinstance(c, int) for c in column) else str.ljust
        width = max(map(len, cells))
        columns.append([pad(cell, width) for cell in cells])

    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def _format_cell(cell: str | int) -> str:
    if isinstance(cell, int):
        return f"{cell:,}"

    # Ids come from outside, and must not move the terminal's cursor.
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in cell)
