"""Finds a word in a text, ignoring case and accents, whatever the collation.

A word is found if its :func:`fold` is part of the text's. Folding follows Unicode's
tables, and can make several letters of one character: ``ß`` is ``ss``, and ``ﬁ`` is
``fi``. No database folds that way, so each gets there differently:

- SQLite calls :func:`fold` itself, which takes time linear in the text.
- PostgreSQL strips the text's accents, and matches a regular expression that lists
  each letter's other variants. A trigram index can serve that, since they are few.
- MariaDB can't normalize. Its expression also lists the accented letters, and the
  decomposed spellings.

On each of them, a text is found by any of its own words.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple
from unicodedata import is_normalized, normalize

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from .comparisons import Condition
from .drivers import MYSQL, SQLITE_SEARCH

_ACCENT = "[\u0300-\u036f]"
#: Characters that people type as plainer ones, but that Unicode does not decompose.
_PLAIN_LETTERS = {
    **{"ø": "o", "ł": "l", "đ": "d", "ħ": "h", "ŧ": "t", "\u0131": "i"},
    **{"æ": "ae", "œ": "oe", "\u2019": "'"},
}
#: Normalizing a run of combining marks takes quadratic time, so runs are cut.
_LONG_RUN = re.compile(r"([^\w\x00-\u02ff]{30})")
#: Unicode has no case and no canonical decomposition beyond its first three planes.
_PLANES = 0x30000
#: ``sss`` is also ``ßs`` and ``sß``, and the ways to spell a longer run soon get out of
#: hand. They are listed for this many letters at a time.
_MAX_RUN = 4


def fold(text: str) -> str:
    """Return the text in lower case and without accents."""
    if text.isascii():
        return text.lower()

    text = _without_accents(text).casefold()

    for letter, plain in _PLAIN_LETTERS.items():
        text = text.replace(letter, plain)

    return text


def _without_accents(text: str) -> str:
    return "".join(
        normalize("NFC", re.sub(_ACCENT, "", normalize("NFD", piece)))
        for piece in _LONG_RUN.split(text)
    )


def prepare_sqlite(connection: sa.Connection) -> None:
    """Define the function that :func:`word_test` uses on SQLite."""
    if SQLITE_SEARCH not in connection.info:
        driver: Any = connection.connection.driver_connection
        driver.create_function(SQLITE_SEARCH, 2, _has_word)
        connection.info[SQLITE_SEARCH] = True


def _has_word(text: str | None, folded: str) -> bool:
    return text is not None and folded in fold(text)


def word_test(word: str, dialect: sa.Dialect) -> Callable[[Any], Condition]:
    """Return a function that makes the condition that an expression has this word."""
    if dialect.name == "sqlite":
        search, folded = getattr(sa.func, SQLITE_SEARCH), fold(word)
        return lambda text: search(sa.cast(text, sa.Text), folded, type_=sa.Boolean)

    if dialect.name == "postgresql":
        pattern = _pattern(word, _stripped_letter)
        return lambda text: _indexed_text(text).regexp_match(pattern)

    # A syllable is not found in a longer one. Marks may be stored in any order, and
    # the word as it was typed has at least one of those.
    last = fold(word)[-1]
    longer = [x for x in _tables().endings if len(normalize("NFC", last + x)) == 1]
    end = f"(?!{_one_of(longer)})" if longer else ""
    pattern = f"(?:{_pattern(word, _stored_letter)}|{re.escape(word)}){end}"

    if dialect.name not in MYSQL:
        return lambda text: sa.cast(text, sa.Text).regexp_match(pattern)

    utf8 = mysql.CHAR(charset="utf8mb4")
    return lambda text: sa.cast(text, utf8).collate("utf8mb4_bin").regexp_match(pattern)


def _indexed_text(expression: Any) -> sa.ColumnElement[str]:
    """The manual gives this expression for an index, so it must not change."""
    sql: Any = sa.literal_column
    text = sa.func.normalize(sa.cast(expression, sa.Text), sql("NFD"))
    accents = sql(r"E'[\u0300-\u036f]'")
    bare = sa.func.regexp_replace(text, accents, sql("''"), sql("'g'"))
    return sa.func.lower(sa.func.normalize(bare, sql("NFC")), type_=sa.Text())


def _pattern(word: str, letter: Callable[[list[str]], str]) -> str:
    """Return a regular expression for the spellings of a word.

    :param letter: Returns the expression for one of several characters.
    """
    folded, variants = fold(word), _tables().variants
    size = len(folded)
    # The characters that can stand for 'folded[start:end]', by start and then by end.
    steps = [{i + 1: [x, *variants.get(x, ())]} for i, x in enumerate(folded)]

    # A character may reach beyond either end of the word: 'stras' is in 'Straße'.
    for letters in _tables().expansions:
        for at in range(1 - len(letters), size):
            start, end = max(at, 0), min(at + len(letters), size)

            if folded[start:end] == letters[start - at : end - at]:
                steps[start].setdefault(end, []).extend(variants[letters])

    def between(start: int, stop: int) -> str:
        ways = [
            letter(characters) + (between(end, stop) if end < stop else "")
            for end, characters in steps[start].items()
            if end <= stop
        ]
        return ways[0] if len(ways) == 1 else f"(?:{'|'.join(ways)})"

    parts, start, stop = [], 0, 0

    # Cut only between the word's own characters, so that its own spelling remains.
    for character in _without_accents(word):
        stop += len(fold(character))

        if stop - start >= _MAX_RUN or max(map(max, steps[start:stop])) == stop:
            parts.append(between(start, stop))
            start = stop

    return "".join(parts)


def _stripped_letter(characters: list[str]) -> str:
    # In the C locale, 'lower' changes only ASCII.
    gone = re.compile(f"{_ACCENT}|[A-Z]")
    return _one_of(x for x in characters if not gone.search(normalize("NFD", x)))


def _stored_letter(characters: list[str]) -> str:
    whole = f"{_one_of(characters)}{_ACCENT}*"
    first = characters[0]

    if first != fold(first) or len(parts := normalize("NFD", first)) == 1:
        return whole

    start = _stored_letter([normalize("NFC", parts[:-1])])
    return f"(?:{whole}|{start}{parts[-1]}{_ACCENT}*)"


def _one_of(characters: Iterable[str]) -> str:
    return f"[{''.join(map(re.escape, dict.fromkeys(characters)))}]"


class _Tables(NamedTuple):
    #: The other characters that fold to each letter, or to each run of letters.
    variants: dict[str, list[str]]
    #: The keys of ``variants`` that are runs, such as ``ss``.
    expansions: list[str]
    #: What joins the character before it without being an accent, as in Hangul.
    endings: list[str]


@cache
def _tables() -> _Tables:
    variants, endings = defaultdict(list), set()

    for each in map(chr, range(1, _PLANES)):
        if (
            each != each.casefold()
            or each in _PLAIN_LETTERS
            or not is_normalized("NFD", each)
        ):
            if (folded := fold(each)) == each:
                endings.add(normalize("NFD", each)[-1])
            else:
                variants[folded].append(each)

    return _Tables(dict(variants), [x for x in variants if len(x) > 1], sorted(endings))
