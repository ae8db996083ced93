"""Guess from its name whether a field holds a secret."""

from __future__ import annotations

import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Whole words, so that 'keywords', 'hashtag' and 'secretary' pass.
_SECRET = re.compile(
    r".*pass(word|wd|phrase|code).*"
    r"|.*(token|secret|credential)s?"
    r"|.*hash(ed|es)?"
    r"|(api|access|auth|private|secret|session)?keys?"
    r"|pass|pwd?|salt|[ht]?otp|jwt|uniquifier"
)


def looks_secret(name: str) -> bool:
    return any(_SECRET.fullmatch(word.lower()) for word in _WORD.findall(name))
