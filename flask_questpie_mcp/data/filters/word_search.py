"""The argument ``search``: words that must each occur in a searchable field."""

from __future__ import annotations

import re
from typing import Any

import sqlalchemy as sa

from ..access.visibility import CallerView
from ..columns.value_kinds import TEXT_OR_DIGITS
from ..db.comparisons import Condition
from ..db.word_matching import fold, prepare_sqlite, word_test
from ..input_errors import invalid

MAX_WORDS = 8
MAX_LENGTH = 200

# What is typed around words, as in `"Rojas, Luis"`, and not in them, as in `5"`.
_QUOTED = re.compile(r'(?<!\S)["“]([^"“”]+)["”]')
_COMMA = re.compile(r"(?<=\S),(?!\S)")


def read_search(view: CallerView, given: Any) -> list[Condition]:
    """Return one condition for each word."""
    if given is None:
        return []

    if len(text := TEXT_OR_DIGITS.read(given, "search")) > MAX_LENGTH:
        raise invalid("search", f"Give at most {MAX_LENGTH} characters.")

    text = _COMMA.sub("", _QUOTED.sub(r"\1", text))

    if not (words := {fold(word): word for word in text.split() if fold(word)}):
        return []

    if not (fields := view.searchable()):
        raise invalid("search", f"{view.entity.name} has no search. Use 'where'.")

    if len(words) > MAX_WORDS:
        raise invalid("search", f"Give at most {MAX_WORDS} words.")

    # One character can fold to three letters, and MariaDB limits a pattern's size.
    if max(map(len, words)) > MAX_LENGTH:
        raise invalid("search", f"Give words of at most {MAX_LENGTH} letters.")

    if view.dialect.name == "sqlite":
        prepare_sqlite(view.connection())

    tests = [word_test(word, view.dialect) for word in words.values()]
    return [sa.or_(*(test(field.expression) for field in fields)) for test in tests]
