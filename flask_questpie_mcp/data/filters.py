"""From ``where`` to a SQL condition.

Every condition here is true or false for a row, never unknown: a test of a null is
false, so its negation holds. That is why ``ne``, ``notIn`` and ``NOT`` keep nulls.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import sqlalchemy as sa
from marshmallow import fields

from ..schema.arguments import decode_text, load_field
from .db.comparisons import (
    ANY_CHARACTER,
    ANY_TEXT,
    Condition,
    compare,
    is_null,
    matches,
    one_of,
)
from .fields import Field
from .kinds import ARRAY_TESTS, OPERATORS, TEXT
from .visibility import View, invalid, unknown

MAX_LEVELS = 3
MAX_CLAUSES = 16
MAX_VALUES = 100
MAX_PATTERN = 500

_NEGATIONS = {"ne": "eq", "notIn": "in", "notLike": "like", "notIlike": "ilike"}
_ARRAY_SQL = dict(zip(ARRAY_TESTS, ("@>", "<@", "&&"), strict=True))
_FLAG = fields.Boolean()


def read_where(view: View, where: Any) -> list[Condition]:
    """The conditions that a row must meet, all of them."""
    return [] if where is None else list(_group(view, where, "where", 1))


def _group(view: View, group: Any, path: str, level: int) -> Iterator[Condition]:
    group = decode_text(group)

    if not isinstance(group, Mapping):
        raise invalid(path, 'Must be an object, such as {"field": "value"}.')

    if level > MAX_LEVELS:
        raise invalid(path, f"Nest at most {MAX_LEVELS} levels.")

    if len(group) > MAX_CLAUSES:
        raise invalid(path, f"Give at most {MAX_CLAUSES} clauses in a group.")

    for name, value in group.items():
        if name in ("and", "or", "not") and name not in view.readable:
            name = name.upper()

        if name not in ("AND", "OR", "NOT"):
            field = view.field(name, path)
            yield from _tests(view, field, value, f"{path}.{name}")
        elif value is not None:
            members = _members(view, value, f"{path}.{name}", level + 1)
            joined = sa.and_(*members) if name == "AND" else sa.or_(*members)
            yield _negate(joined) if name == "NOT" else joined


def _members(view: View, value: Any, path: str, level: int) -> list[Condition]:
    value = decode_text(value)
    groups = {path: value}

    if isinstance(value, list | tuple):
        if len(value) > MAX_CLAUSES:
            raise invalid(path, f"Give at most {MAX_CLAUSES} clauses in a group.")

        groups = {f"{path}.{index}": group for index, group in enumerate(value)}
    elif isinstance(value, Mapping) and len(value) > 1 and path.endswith("OR"):
        raise invalid(path, 'Must be a list of objects, such as [{"a": 1}, {"b": 2}].')

    members = [list(_group(view, group, at, level)) for at, group in groups.items()]

    # Whether an empty group means every row or none is anybody's guess.
    if not members or not all(members):
        raise invalid(path, "Must not be empty. Give a condition, or leave it out.")

    return [sa.and_(*member) for member in members]


def _tests(view: View, field: Field, given: Any, path: str) -> Iterator[Condition]:
    if field.kind.name != TEXT.name and isinstance(given, str) and given[:1] == "{":
        given = decode_text(given)

    if isinstance(given, list | tuple) and "in" in field.operators:
        raise invalid(path, 'To match any of several values, use {"in": [...]}.')

    if not isinstance(given, Mapping):
        yield _test(view, field, "eq", given, path)
        return

    if not given:
        raise invalid(path, 'Give a value, or an operator such as {"eq": value}.')

    for name, operand in given.items():
        if name not in OPERATORS:
            raise unknown("operator", name, field.operators, path)

        yield _test(view, field, name, operand, f"{path}.{name}")


def _test(view: View, field: Field, name: str, operand: Any, path: str) -> Condition:
    if operand is None and name in ("eq", "ne"):
        name, operand = "isNull", name == "eq"

    if name not in field.operators:
        raise invalid(path, f"This field takes only: {', '.join(field.operators)}.")

    if operand is None:
        raise invalid(path, "Must not be null. To find nulls, use isNull.")

    if name in _NEGATIONS:
        return _negate(_test(view, field, _NEGATIONS[name], operand, path))

    if name in ("isNull", "isNotNull"):
        wanted = load_field(_FLAG, operand, path) == (name == "isNull")
        return is_null(field) if wanted else ~is_null(field)

    if name == "in":
        given = _values(operand, path)
        values = [field.operand(value, path) for value in given if value is not None]
        condition = one_of(field, values, view.dialect)
        return sa.or_(condition, *([is_null(field)] if None in given else []))

    if name in _ARRAY_SQL:
        values = field.operand(_values(operand, path), path)
        array = sa.literal(values, field.expression.type)
        column: sa.ColumnElement[Any] = field.expression
        return column.bool_op(_ARRAY_SQL[name])(array)

    if name in ("like", "ilike", "contains", "startsWith", "endsWith"):
        pattern = _pattern(name, TEXT.read(operand, path), path)
        return matches(field, pattern, name != "like", view.dialect)

    return compare(field, name, field.operand(operand, path), view.dialect)


def _negate(condition: Condition) -> Condition:
    return sa.Grouping(condition).is_not(sa.true())


def _values(operand: Any, path: str) -> list[Any]:
    values = decode_text(operand)

    if not isinstance(values, list | tuple | set | frozenset):
        raise invalid(path, "Must be a list.")

    if len(values) > MAX_VALUES:
        raise invalid(path, f"Give at most {MAX_VALUES} values.")

    return list(values)


def _pattern(name: str, text: str, path: str) -> list[str | int]:
    if len(text) > MAX_PATTERN:
        raise invalid(path, f"Give at most {MAX_PATTERN} characters.")

    if name not in ("like", "ilike"):
        before = [] if name == "startsWith" else [ANY_TEXT]
        after = [] if name == "endsWith" else [ANY_TEXT]
        return [*before, *text, *after]

    wildcards = {"%": ANY_TEXT, "_": ANY_CHARACTER}
    characters = iter(text)
    return [
        next(characters, each) if each == "\\" else wildcards.get(each, each)
        for each in characters
    ]
