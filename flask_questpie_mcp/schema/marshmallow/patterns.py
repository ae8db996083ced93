"""Python regular expressions as JSON Schema patterns.

A pattern that JavaScript can't compile makes some hosts drop the whole server, so only
syntax that is known to mean the same there is advertised.
"""

from __future__ import annotations

import re
from itertools import pairwise
from typing import Any

_ESCAPE = r"\\(?:[dwsnrtfv^$\\.*+?()\[\]{}|/]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4})"
_TOKEN = re.compile(
    rf"""
      {_ESCAPE} | \\[DWSbAZ]
    | \[ \^? (?: {_ESCAPE} | \\[-DWS] | [^\\\[\]] )+ \]
    | \( (?: \?[:=!] | (?!\?) )
    | (?: [*+?] | \{{ [0-9]+ (?: ,[0-9]* )? \}} ) (?!\+)
    | [^\\\[\]{{}}(*+?]
    """,
    re.VERBOSE,
)
_ANCHORS = {r"\A": "^", r"\Z": "$"}


def portable_pattern(regex: re.Pattern[Any]) -> str | None:
    """The pattern that finds what ``regex.match`` does, if there is one."""
    if not isinstance(regex.pattern, str) or regex.flags & ~(re.UNICODE | re.ASCII):
        return None

    tokens = _TOKEN.findall(regex.pattern)

    if "".join(tokens) != regex.pattern or _repeats_a_lookahead(tokens):
        return None

    pattern = "".join(_ANCHORS.get(token, token) for token in tokens)

    # Python matches at the start, and JSON Schema anywhere.
    if "|" in tokens:
        return f"^(?:{pattern})"

    return pattern if pattern.startswith("^") else f"^{pattern}"


def _repeats_a_lookahead(tokens: list[str]) -> bool:
    opened = []

    for token, following in pairwise(tokens):
        if token.startswith("("):
            opened.append(token)
        elif token == ")" and opened.pop() in ("(?=", "(?!") and following[0] in "*+?{":
            return True

    return False


def uses_classes(pattern: str) -> bool:
    """Classes such as ``\\w`` cover every script in Python, and ASCII in JavaScript."""
    return re.search(r"\\[dwsbDWS]", pattern) is not None
