"""SQL that measures a value, and withholds one that is too large.

Drivers buffer a whole result, so a value that must not be read must not be sent.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from ..columns.value_kinds import base_type
from .drivers import MYSQL

MAX_VALUE_BYTES = sa.bindparam("questpie_mcp_max_value_bytes", type_=sa.BigInteger())
#: No cursor can hold sort values of this many bytes.
MAX_CURSOR_BYTES = 2_000

#: A column that the database limits to this length is not worth measuring.
_SHORT = 255
_DIALECTS = ("sqlite", "postgresql", *MYSQL)
_BINARY = (sa.LargeBinary, sa.BINARY, sa.VARBINARY)
_FIXED_SIZE = (
    *(sa.Boolean, sa.Integer, sa.Numeric, sa.Float, sa.Enum, sa.Uuid),
    *(sa.Date, sa.DateTime, sa.Time, sa.Interval),
)


def may_be_large(expression: Any, dialect: sa.Dialect) -> bool:
    """Whether the expression needs measuring, and this database can measure it."""
    stored = base_type(expression.type, dialect)

    if isinstance(stored, _FIXED_SIZE) or dialect.name not in _DIALECTS:
        return False

    # SQLite enforces no length, and the others none on TEXT and BLOB.
    if dialect.name == "sqlite" or isinstance(stored, sa.Text | sa.LargeBinary):
        return True

    # A hybrid such as 'title + body' has the type of its first operand.
    is_column = isinstance(expression.expression, sa.Column)
    return not (is_column and 0 < (getattr(stored, "length", None) or 0) <= _SHORT)


def total_size(expressions: Iterable[Any]) -> Any:
    """Return SQL for the bytes that these values take together."""
    return _TotalSize(sa.tuple_(*expressions), type_=sa.BigInteger())


def capped(expression: Any) -> Any:
    """Return SQL for a value, or NULL if over the parameter ``MAX_VALUE_BYTES``."""
    return _cap(_Capped, expression)


def capped_for_cursor(expression: Any) -> Any:
    """Return SQL for a value, or NULL if it is over ``MAX_CURSOR_BYTES``."""
    return _cap(_CappedForCursor, expression)


def allow_null(expression: Any) -> Any:
    """Return the expression, for a query in which a NOT NULL column may be NULL."""
    type_ = _nullable_type(expression.expression)
    return sa.type_coerce(expression, type_) if type(type_) is _PassNull else expression


def _cap(element: type[_Capped], expression: Any) -> Any:
    column = expression.expression
    return element(column, type_=_nullable_type(column))


def _nullable_type(column: Any) -> Any:
    own = column.type
    is_custom = isinstance(own, sa.TypeDecorator) and not isinstance(own, sa.Interval)
    return (
        _PassNull(own) if is_custom and not getattr(column, "nullable", True) else own
    )


# These expand when they are compiled. Written out in the statement, their SQL would be
# traversed for a cache key on every execution, which slows a small page by a third.
class _TotalSize(sa.UnaryExpression[int]):
    inherit_cache = True


class _Capped(sa.UnaryExpression[Any]):
    inherit_cache = True
    max_bytes: Any = MAX_VALUE_BYTES


class _CappedForCursor(_Capped):
    inherit_cache = True
    max_bytes = sa.literal_column(str(MAX_CURSOR_BYTES))


@compiles(_TotalSize)
def _compile_total_size(element: Any, compiler: SQLCompiler, **options: Any) -> str:
    zero: Any = sa.literal_column("0")
    sizes = (_size(each, compiler.dialect) for each in element.element.clauses)
    total = reduce(operator.add, (sa.func.coalesce(size, zero) for size in sizes))
    return compiler.process(total, **options)


@compiles(_Capped)
def _compile_capped(element: _Capped, compiler: SQLCompiler, **options: Any) -> str:
    fits = _size(element.element, compiler.dialect) <= element.max_bytes
    return compiler.process(sa.case((fits, element.element)), **options)


def _size(expression: Any, dialect: sa.Dialect) -> Any:
    is_binary = isinstance(base_type(expression.type, dialect), _BINARY)

    if dialect.name == "postgresql" and not is_binary:
        expression = sa.cast(expression, sa.Text)
    elif dialect.name == "sqlite" and (dialect.server_version_info or ()) < (3, 43):
        # There is no octet_length, so SQLite itself loads a text to measure it.
        blob = expression if is_binary else sa.cast(expression, sa.LargeBinary)
        return sa.func.length(blob, type_=sa.Integer())

    return sa.func.octet_length(expression, type_=sa.Integer())


class _PassNull(sa.TypeDecorator[Any]):
    """Keeps NULL away from the type of a NOT NULL column, which may not expect it."""

    impl = sa.types.NullType
    cache_ok = True

    def __init__(self, wrapped: Any) -> None:
        self.impl = self.wrapped = wrapped

    def result_processor(
        self, dialect: sa.Dialect, coltype: Any
    ) -> Callable[[Any], Any] | None:
        process = super().result_processor(dialect, coltype)

        if process is None:
            return None

        return lambda value: None if value is None else process(value)
