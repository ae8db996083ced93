"""The argument ``search``: words that must each occur in a searchable field."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from ..access.visibility import CallerView
from ..columns.value_kinds import TEXT_OR_DIGITS
from ..db.comparisons import Condition
from ..db.word_matching import contains_word, fold
from ..input_errors import invalid

MAX_WORDS = 8
MAX_LENGTH = 200


def read_search(view: CallerView, given: Any) -> list[Condition]:
    """Return one condition for each word."""
    if given is None:
        return []

    if len(text := TEXT_OR_DIGITS.read(given, "search")) > MAX_LENGTH:
        raise invalid("search", f"Give at most {MAX_LENGTH} characters.")

    if not (words := dict.fromkeys(fold(text).split())):
        return []

    if not (fields := view.searchable()):
        raise invalid("search", f"{view.entity.name} has no search. Use 'where'.")

    if len(words) > MAX_WORDS:
        raise invalid("search", f"Give at most {MAX_WORDS} words.")

    return [
        sa.or_(*(contains_word(f.expression, word, view.dialect) for f in fields))
        for word in words
    ]
