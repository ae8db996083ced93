"""Turn a caller's ``where`` and ``search`` into SQL conditions.

A ``where`` sees only the fields and relations that the caller can read. It is true or
false for a row, never unknown: a test of a null is false, so its negation holds. That
is why ``ne``, ``notIn`` and ``NOT`` keep nulls.

Each word of a ``search`` must occur in one of the searchable fields.
"""

from __future__ import annotations

import datetime as dt
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unicodedata import normalize

import sqlalchemy as sa
from marshmallow import fields
from sqlalchemy.exc import OperationalError

from ..errors import ToolError
from ..schema.coercion import is_numeric, parse_period
from ..schema.marshmallow import load_field
from ..schema.nodes import types_of
from ..schema.values import decode_text
from .access import CallerView
from .dialects import Condition, fold, limit_jit, prepare_sqlite, word_test
from .errors import invalid
from .fields import Field
from .filter_sql import Node, NotTrue, compile_filter
from .filters import FilterParser, Step
from .kinds import TEXT, TEXT_OR_DIGITS
from .relations import check_path_length, follow_path, unknown_name

MAX_LEVELS = 3
MAX_CLAUSES = 16
MAX_VALUES = 100
MAX_PATTERN = 500
#: Each hop is a nested subquery, and SQLite before 3.46 parses about eight of those.
MAX_NESTED_HOPS = 5
MAX_HOPS = 32

_FLAG = fields.Boolean()
_SQLITE_TOO_DEEP = ("parser stack overflow", "Recursion limit")


def read_where(view: CallerView, where: Any) -> list[Condition]:
    """Parse a ``where`` into conditions, all of which a row must meet."""
    return WhereParser(view).conditions(where, "where")


def parse_where(view: CallerView, where: Any) -> list[Node]:
    """Like :func:`read_where`, without building SQL."""
    return [] if where is None else WhereParser(view).parse(where, "where")


@contextmanager
def nesting_errors(view: CallerView) -> Iterator[None]:
    """Around a statement: a filter within our limits may be beyond SQLite's."""
    try:
        yield
    except OperationalError as e:
        if str(e.orig).startswith("Expression tree is too large"):
            message = "The query has too many conditions. Give fewer values."
            raise ToolError(message, "invalid_input") from e

        if not view.follows_relations or str(e.orig) not in _SQLITE_TOO_DEEP:
            raise

        message = "The query is nested too deeply. Follow fewer relations."
        raise ToolError(message, "invalid_input") from e


class WhereParser(FilterParser):
    """Sees the fields and relations that the caller can read. Takes values as JSON."""

    def __init__(self, view: CallerView, parent: WhereParser | None = None) -> None:
        self.view = view
        self._depth: int = parent._depth + 1 if parent else 0
        self._hops: Iterator[int] = parent._hops if parent else itertools.count(1)

    def conditions(self, given: Any, path: str) -> list[Condition]:
        clauses = [] if given is None else self.parse(given, path)
        return [compile_filter(clause, self.view.dialect) for clause in clauses]

    def field(self, name: str, path: str) -> Field | None:
        return self.view.readable.get(name)

    def unknown_name(self, name: str, path: str) -> ToolError:
        return unknown_name(self.view, name, self.view.readable, path)

    def follow(self, name: str, path: str, depth: int) -> Step | None:
        if (followed := follow_path(self.view, name, path)) is None:
            return None

        relation, target = followed
        check_path_length(depth + (not relation.many), path)

        if self._depth == MAX_NESTED_HOPS:
            raise invalid(path, f"Follow at most {MAX_NESTED_HOPS} relations in a row.")

        if (hops := next(self._hops)) > MAX_HOPS:
            raise invalid(path, f"Follow relations at most {MAX_HOPS} times in all.")

        limit_jit(self.view, hops)
        parser = WhereParser(target, self)
        return Step(relation.hop, parser, lambda: target.nested_conditions)

    def negate(self, node: Node) -> Node:
        return NotTrue(node)

    def absent(self, group: Any) -> list[Node] | None:
        return [] if group is None else None

    def value(self, field: Field, given: Any, path: str) -> Any:
        return field.operand(given, path)

    def period(
        self, field: Field, given: Any, path: str
    ) -> tuple[dt.date, dt.date] | None:
        if field.kind.name not in ("date", "datetime") or "gte" not in field.operators:
            return None

        # Where a schema takes timestamps, 2025 is one of those.
        if "number" in types_of(field.json_schema) and is_numeric(given):
            return None

        days = parse_period(given)
        # A list of dates stays one IN.
        is_value = (
            days and days[0] == days[1] and field.json_schema.get("format") == "date"
        )
        return None if is_value else days

    def values(self, given: Any, path: str) -> list[Any]:
        values = decode_text(given)

        if not isinstance(values, list | tuple | set | frozenset):
            raise invalid(path, "Must be a list.")

        if len(values) > MAX_VALUES:
            raise invalid(path, f"Give at most {MAX_VALUES} values.")

        return list(values)

    def text(self, given: Any, path: str) -> str:
        text: str = TEXT.read(given, path)

        if len(text) > MAX_PATTERN:
            raise invalid(path, f"Give at most {MAX_PATTERN} characters.")

        return text

    def spellings(self, text: str) -> Iterable[str]:
        # Nobody can see whether a stored 'é' is one character or two.
        return dict.fromkeys([text, normalize("NFC", text), normalize("NFD", text)])

    def flag(self, given: Any, path: str) -> bool:
        return bool(load_field(_FLAG, given, path))

    def decode(self, given: Any, field: Field | None = None) -> Any:
        if field is None or (
            field.kind.name != TEXT.name and isinstance(given, str) and given[:1] == "{"
        ):
            return decode_text(given)

        return given

    def check_size(self, clauses: int, level: int, path: str) -> None:
        if level > MAX_LEVELS:
            raise invalid(path, f"Nest at most {MAX_LEVELS} levels.")

        if clauses > MAX_CLAUSES:
            raise invalid(path, f"Give at most {MAX_CLAUSES} clauses in a group.")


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
