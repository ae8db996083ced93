"""Advertise a regular expression as a ``pattern``, or else in the description.

A pattern that JavaScript can't compile makes some hosts drop the whole server.
"""

from __future__ import annotations

import re
from itertools import pairwise
from typing import Any

from .schema_nodes import Direction, Node, note

# The regular expression syntax that means the same in Python and JavaScript.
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


def describe_regex(node: Node, regex: re.Pattern[Any], direction: Direction) -> None:
    """Add a Python expression that a value must match from its start."""
    tokens = None

    if isinstance(regex.pattern, str) and not regex.flags & ~(re.UNICODE | re.ASCII):
        tokens = _portable_tokens(regex.pattern)

    if tokens is None:
        note(node, f"Matches Python's {regex!r}.")
    elif "|" in tokens:
        _add(node, f"^(?:{''.join(tokens)})", direction)
    else:
        _add(node, f"^{''.join(tokens).removeprefix('^')}", direction)


def describe_pattern(node: Node, pattern: str, direction: Direction) -> None:
    """Add an expression that may match anywhere, as JSON Schema's does."""
    if (tokens := _portable_tokens(pattern)) is None:
        note(node, f"Matches {pattern}")
    else:
        _add(node, "".join(tokens), direction)


def _add(node: Node, pattern: str, direction: Direction) -> None:
    # Hosts check results, and their '\w' covers only ASCII, not every script.
    if direction == "dump" and re.search(r"\\[dwsbDWS]", pattern):
        note(node, f"Matches {pattern}")
    elif "pattern" in node:
        node.setdefault("allOf", []).append({"pattern": pattern})
    else:
        node["pattern"] = pattern


def _portable_tokens(pattern: str) -> list[str] | None:
    """Return the pattern's parts as JavaScript writes them, if it has them all."""
    tokens = _TOKEN.findall(pattern)

    if "".join(tokens) != pattern or _repeats_a_lookahead(tokens):
        return None

    return [_ANCHORS.get(token, token) for token in tokens]


def _repeats_a_lookahead(tokens: list[str]) -> bool:
    opened = []

    for token, following in pairwise(tokens):
        if token.startswith("("):
            opened.append(token)
        elif token == ")" and opened.pop() in ("(?=", "(?!") and following[0] in "*+?{":
            return True

    return False
