"""Finds a word in a text, ignoring case and accents, whatever the collation.

The word becomes a regular expression that lists each letter's variants. PostgreSQL
strips the accents from the text instead, since a trigram index is of no use with so
many alternatives.
"""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from .comparisons import Condition
from .drivers import MYSQL

_ACCENT = "[\u0300-\u036f]"
#: Letters that Unicode does not decompose. ``casefold`` takes care of the sharp s.
_PLAIN_LETTERS = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ħ": "h", "ŧ": "t", "\u0131": "i", "æ": "ae"}
    | {"œ": "oe", "\u2019": "'"}
)
_UNITS = re.compile("ss|ae|oe|.", re.DOTALL)
#: The scripts that have case or accents, and punctuation, come before this.
_LAST_VARIANT = 0x2020


def fold(text: str) -> str:
    """Return the text in lower case and without accents."""
    bare = re.sub(_ACCENT, "", unicodedata.normalize("NFD", text)).casefold()
    return unicodedata.normalize("NFC", bare.translate(_PLAIN_LETTERS))


def contains_word(expression: Any, word: str, dialect: sa.Dialect) -> Condition:
    """:param word: A word that has been through :func:`fold`."""
    text: Any = sa.cast(expression, sa.Text)
    stripped = dialect.name == "postgresql"

    if stripped:
        text = _without_accents(text)
    elif dialect.name in MYSQL:
        text = sa.cast(expression, mysql.CHAR(charset="utf8mb4")).collate("utf8mb4_bin")

    pattern = "".join(_pattern(unit, stripped) for unit in _UNITS.findall(word))
    condition: Condition = text.regexp_match(pattern)
    return condition


def _without_accents(text: Any) -> Any:
    """The manual gives this expression for an index, so it must not change."""
    sql: Any = sa.literal_column
    text = sa.func.normalize(text, sql("NFD"))
    accents = sql(r"E'[\u0300-\u036f]'")
    text = sa.func.regexp_replace(text, accents, sql("''"), sql("'g'"))
    return sa.func.lower(sa.func.normalize(text, sql("NFC")), type_=sa.Text())


def _pattern(unit: str, stripped: bool) -> str:
    letters = _variants().get(unit) or dict.fromkeys(unit + unit.upper())

    # In the C locale, 'lower' changes only ASCII.
    if stripped:
        letters = [
            each
            for each in letters
            if not re.search(f"{_ACCENT}|[A-Z]", unicodedata.normalize("NFD", each))
        ]

    pattern = f"[{''.join(map(re.escape, letters))}]"

    if not stripped:
        pattern += f"{_ACCENT}*"

    if len(unit) == 1:
        return pattern

    return f"(?:{''.join(_pattern(each, stripped) for each in unit)}|{pattern})"


@cache
def _variants() -> dict[str, Any]:
    """Map a letter, or a pair such as ``ss``, to the characters that fold to it."""
    found = defaultdict(list)

    for character in map(chr, range(1, _LAST_VARIANT)):
        found[fold(character)].append(character)

    return dict(found)
