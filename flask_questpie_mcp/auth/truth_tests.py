"""Catch a running rule when it asks Python whether a SQL expression is true.

SQLAlchemy gives ``a == b`` and mapped attributes a truth value. So
``x == 1 and y == 2`` silently becomes ``x == 1``, and ``all([...])`` becomes ``True``.
The result shows no trace of that, so the truth test itself is observed.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import QueryableAttribute
from sqlalchemy.sql import visitors

from .. import compat
from ..context import Context

FIX = (
    "Join SQL conditions with '&', '|' and '~', each in parentheses, and use '.in_()'"
    " and '.not_in()'. Python's 'and', 'or', 'not', 'if', 'in', 'all' and 'any' can't"
    " evaluate SQL."
)

#: Code called from these modules is not the rule's own: the app's session events, its
#: user loader, or a module that the rule imports.
_BOUNDARIES = (
    "sqlalchemy.event.",
    "sqlalchemy.orm.mapper",
    "sqlalchemy.orm.session",
    "flask_login.login_manager",
    "flask_questpie_mcp.",
    "importlib.",
)


class TruthTestError(Exception):
    """A rule tested the truth of SQL. The message says where."""


@dataclass(frozen=True)
class _TruthTest:
    location: str
    #: Set if the test is harmless provided that the rule's result uses this attribute,
    #: as in ``if column: return column == value``.
    attribute: QueryableAttribute[Any] | None = None


#: The truth tests of the rule that is running, if one is.
_tests: ContextVar[list[_TruthTest] | None] = ContextVar("truth_tests", default=None)


def run_rule(rule: Callable[[Context], Any], ctx: Context) -> Any:
    """Return the rule's result, or raise :class:`TruthTestError`."""
    _install()
    tests: list[_TruthTest] = []
    token = _tests.set(tests)

    try:
        result = rule(ctx)
    except TypeError as error:
        # SQLAlchemy refuses the other operators itself, but doesn't name the fix.
        if str(error).startswith("Boolean value of this clause"):
            raise TruthTestError("see the traceback") from error

        raise
    finally:
        _tests.reset(token)

    for test in tests:
        if test.attribute is None or not _columns(test.attribute) & _columns(result):
            raise TruthTestError(test.location)

    return result


@cache
def _install() -> None:
    compat.observe_truth_tests(_tests.get, _observe)


def _observe(tests: list[_TruthTest], tested: Any, frame: FrameType) -> None:
    if _module(frame).startswith("sqlalchemy.") or not _called_from_rule(frame):
        return

    code = frame.f_code
    location = f"{code.co_filename}:{frame.f_lineno}"

    if isinstance(tested, QueryableAttribute):
        named = tested.key in code.co_names
        is_flag = isinstance(getattr(tested, "type", None), sa.Boolean)

        # These ask whether there is a column at all: 'if order_by:', or
        # 'if getattr(model, "tenant_id", None):' before 'model.tenant_id'.
        if not (named or is_flag) or (named and tested.key in code.co_consts):
            return

        if not (named and is_flag):
            tests.append(_TruthTest(location, tested))
            return
    elif _compares_column_objects(tested, code.co_names):
        return

    # Raised so that no cache keeps the wrong result, and recorded in case it is caught.
    tests.append(_TruthTest(location))
    raise TruthTestError(location)


def _compares_column_objects(
    comparison: sa.BinaryExpression[Any], names: tuple[str, ...]
) -> bool:
    """Whether this is Python looking for a column, as in ``column in columns``."""
    left, right = sides = comparison.left, comparison.right
    return hash(left) == hash(right) or (
        all(isinstance(side, sa.ColumnClause) for side in sides)
        and not all(compat.attribute_name(side) in names for side in sides)
    )


def _called_from_rule(frame: FrameType | None) -> bool:
    while frame is not None and not _module(frame).startswith(_BOUNDARIES):
        frame = frame.f_back

    return frame is not None and frame.f_code is run_rule.__code__


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _columns(value: object) -> set[int]:
    """Return the hashes of the columns in an expression, which annotation preserves."""
    if isinstance(value, QueryableAttribute):
        value = value.expression

    if not isinstance(value, sa.ClauseElement):
        return set()

    return {hash(e) for e in visitors.iterate(value) if isinstance(e, sa.ColumnClause)}
