"""``flask mcp doctor``."""

from __future__ import annotations

import re
import sys
from dataclasses import asdict

import click

from ._doctor_checks import run_checks
from ._findings import exit_on_findings, format_findings
from ._options import endpoint_url, json_option, strict_option
from ._output import format_json, result_writer


def _token(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    if value is None:
        return None

    given = sys.stdin.readline() if value == "-" else value
    match = re.fullmatch(r"(?:bearer +)?([!-~]+)", given.strip(), re.I | re.A)

    if match is None:
        raise click.BadParameter("A token is printable ASCII, without spaces.")

    return match[1]


@click.command()
@click.argument("url", callback=endpoint_url)
@click.option(
    "--token",
    callback=_token,
    allow_from_autoenv=False,  # It would be sent to any URL given.
    help="A bearer token, or - to read one from standard input.",
)
@click.option("--origin", callback=endpoint_url, help="A browser origin to test.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 3600, min_open=True),
    default=10,
    show_default=True,
    help="Timeout for each step, in seconds.",
)
@strict_option
@json_option
def doctor(
    url: str,
    token: str | None,
    origin: str | None,
    timeout: float,
    strict: bool,
    as_json: bool,
) -> None:
    """Connect to a running server and diagnose problems."""
    with result_writer() as write:
        findings = run_checks(url, token, origin, timeout)
        found = [asdict(finding) for finding in findings]
        write(
            format_json({"findings": found}) if as_json else format_findings(findings)
        )

    exit_on_findings(findings, strict)
