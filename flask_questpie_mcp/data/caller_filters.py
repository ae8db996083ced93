"""A caller's ``where``, as SQL conditions.

Here a filter is true or false for a row, never unknown: a test of a null is false, so
its negation holds. That is why ``ne``, ``notIn`` and ``NOT`` keep nulls.
"""

from __future__ import annotations

from typing import Any

from marshmallow import fields

from ..schema.arguments import decode_text, load_field
from .db.comparisons import Condition
from .fields import Field
from .filter_parser import FilterParser, Step
from .filter_sql import Node, NotTrue, compile_filter
from .input_errors import invalid
from .kinds import TEXT
from .visibility import View

MAX_LEVELS = 3
MAX_CLAUSES = 16
MAX_VALUES = 100
MAX_PATTERN = 500

_FLAG = fields.Boolean()


def read_where(view: View, where: Any) -> list[Condition]:
    """Return the conditions that a row must meet, all of them."""
    if where is None:
        return []

    clauses = _WhereParser(view).parse(where, "where")
    return [compile_filter(clause, view.dialect) for clause in clauses]


class _WhereParser(FilterParser):
    """Sees the fields that the caller can read, and takes values as JSON."""

    def __init__(self, view: View) -> None:
        self.view = view

    def has_field(self, name: str) -> bool:
        return name in self.view.readable

    def field(self, name: str, path: str) -> Field:
        return self.view.field(name, path)

    def follow(self, name: str, path: str, depth: int) -> Step | None:
        return None  # A caller filters on the collection's own fields only.

    def negate(self, node: Node) -> Node:
        return NotTrue(node)

    def absent(self, group: Any) -> list[Node] | None:
        return [] if group is None else None

    def value(self, field: Field, given: Any, path: str) -> Any:
        return field.operand(given, path)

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
