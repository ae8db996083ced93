"""What ``check`` and ``doctor`` report, and how it is printed."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import click

from ._output import LINE_WIDTH, pluralize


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
        LINE_WIDTH,
        initial_indent=head,
        subsequent_indent=" " * len(head),
        break_long_words=False,
        break_on_hyphens=False,
    )
