"""Map database errors to the error codes and messages that callers get.

Every message is fixed, since a driver's may quote SQL, or another row's values.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from decimal import Decimal
from typing import Any

from sqlalchemy import Connection, Table, exc, inspect
from sqlalchemy.orm.exc import ObjectDeletedError, StaleDataError

from ..errors import ToolError

_TAKEN = "conflict", "A record with one of these values already exists."
_REFERENCE = (
    "conflict",
    "A record that this one refers to does not exist, or others still refer to it.",
)
_CONSTRAINT = "conflict", "The change conflicts with what is stored."
_STALE = "conflict", "The record was changed or deleted meanwhile. Read it again."
_RACE = "conflict", "Another change was made at the same time. Try again."
_MISSING = "invalid_input", "A required value is missing."
_CHECK = "invalid_input", "A value is not one that the database allows."
_BAD_VALUE = "invalid_input", "A value is too long, out of range or of the wrong type."
_LOCKED = (
    "busy",
    "Another transaction held a database lock for longer than this call may wait."
    " Try again in a few seconds, and send writes one at a time.",
)
_NO_CONNECTION = (
    "busy",
    "All of the app's database connections are in use. Try again in a few seconds,"
    " with fewer calls at once.",
)

_SQLSTATES = {
    "23502": _MISSING,
    "23503": _REFERENCE,
    "23001": _REFERENCE,
    "23505": _TAKEN,
    "23514": _CHECK,
    "40001": _RACE,
    "40P01": _RACE,
    "54000": _BAD_VALUE,  # Too large for its index.
    "55P03": _LOCKED,
}

# MySQL's SQLSTATEs are too coarse, and its drivers class several of these as
# operational errors.
_MYSQL_NUMBERS = {
    1020: _STALE,
    1038: ("output_too_large", "A value is too large to sort or group by."),
    1048: _MISSING,
    1062: _TAKEN,
    1205: _LOCKED,
    1213: _RACE,
    1264: _BAD_VALUE,
    1265: _BAD_VALUE,
    1292: _BAD_VALUE,
    1364: _MISSING,
    1366: _BAD_VALUE,
    1406: _BAD_VALUE,
    1451: _REFERENCE,
    1452: _REFERENCE,
    1690: _BAD_VALUE,
    3819: _CHECK,
    4025: _CHECK,
}

# Before Python 3.11, SQLite's errors have only their text.
_SQLITE_TEXTS = {
    "UNIQUE constraint failed": _TAKEN,
    "FOREIGN KEY constraint failed": _REFERENCE,
    "NOT NULL constraint failed": _MISSING,
    "CHECK constraint failed": _CHECK,
    "datatype mismatch": _BAD_VALUE,
    "database is locked": _LOCKED,
}


def public_failure(error: BaseException) -> ToolError | None:
    """Return the ``ToolError`` for an error that the caller can act on, or ``None``."""
    found = _classify(error)
    return None if found is None else ToolError(found[1], found[0])


def first_cause(error: BaseException) -> BaseException:
    """MariaDB ends a deadlock by dropping the savepoints, so rolling back fails too."""
    cause = error.__context__

    while cause is not None and not isinstance(cause, exc.SQLAlchemyError):
        cause = cause.__context__

    return cause if cause is not None and _classify(cause) else error


def lock_timeout() -> ToolError:
    return ToolError(_LOCKED[1], _LOCKED[0])


def changed_meanwhile() -> ToolError:
    return ToolError(_STALE[1], _STALE[0])


def duplicated_columns(
    error: exc.DBAPIError, table: Table, connection: Connection
) -> Collection[str | None]:
    """Return the columns of the table's unique key that a write failed on, if known."""
    quoted = re.escape(connection.dialect.identifier_preparer.quote(table.name))
    target = rf"(INSERT INTO|UPDATE) (\S+\.)?{quoted} "

    if _classify(error) is not _TAKEN or not re.match(target, error.statement or ""):
        return ()

    cause: Any = error.orig
    text, prefix = str(cause.args[-1]), f"{table.name}."

    if hasattr(cause, "diag"):
        name = cause.diag.constraint_name
    elif last_quoted := re.search(r"'([^']*)'[^']*$", text):
        name = last_quoted[1].removeprefix(prefix)
    else:  # SQLite lists the columns, unless the index is on an expression.
        listed = text.partition(": ")[2].split(", ")
        return [each.removeprefix(prefix) for each in listed]

    for index in table.indexes:
        if index.name == name:
            return [column.name for column in index.columns]

    # The model may not declare it, and the database names those that have no name.
    inspector = inspect(connection)
    where = table.name, connection.schema_for_object(table)

    try:
        primary = inspector.get_pk_constraint(*where)
        indexes = (
            () if connection.dialect.name == "sqlite" else inspector.get_indexes(*where)
        )
    except exc.SQLAlchemyError:
        return ()

    if name in ("PRIMARY", primary["name"]):
        return primary["constrained_columns"]

    return next((each["column_names"] for each in indexes if each["name"] == name), ())


def is_stored_data_error(error: BaseException) -> bool:
    """Whether a SELECT failed on a value that is stored, or is computed from one."""
    if not isinstance(error, exc.DBAPIError) or _classify(error) is not _BAD_VALUE:
        return False

    # Only PostgreSQL rejects an operand, and it or its driver usually reports that.
    if (diag := getattr(error.orig, "diag", None)) is None:
        return True

    if not diag.sqlstate or diag.statement_position or "$" in (diag.context or ""):
        return False

    # The exception is a number that overflows in the cast to its column's type.
    given = error.params if isinstance(error.params, dict) else {}
    operands = [v for name, v in given.items() if name.startswith("param_")]
    return diag.sqlstate != "22003" or not _has_large_number(operands)


def _has_large_number(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_has_large_number, value))

    return isinstance(value, int | float | Decimal) and not -(2**15) <= value < 2**15


def is_refusal(error: BaseException) -> bool:
    """Whether the database refused a value, and would do so again."""
    known = _TAKEN, _REFERENCE, _CONSTRAINT, _MISSING, _CHECK, _BAD_VALUE
    return _classify(error) in known


def is_bad_value(error: BaseException) -> bool:
    return _classify(error) is _BAD_VALUE


def is_missing_value(error: BaseException) -> bool:
    return _classify(error) is _MISSING


def _classify(error: BaseException) -> tuple[str, str] | None:
    if isinstance(error, StaleDataError | ObjectDeletedError):
        return _STALE

    if isinstance(error, exc.TimeoutError):
        return _NO_CONNECTION

    # SQLite's driver raises this one itself, and SQLAlchemy doesn't wrap it.
    if isinstance(error, OverflowError) and "SQLite INTEGER" in str(error):
        return _BAD_VALUE

    if not isinstance(error, exc.DBAPIError):
        return None

    # With no statement, it arose while rows were fetched: the driver can't convert a
    # stored value, such as PostgreSQL's 'infinity'.
    if isinstance(error, exc.DataError) and error.statement is None:
        return None

    if (known := _by_driver(error.orig)) is not None:
        return known

    if isinstance(error, exc.IntegrityError):
        return _CONSTRAINT

    return _BAD_VALUE if isinstance(error, exc.DataError) else None


def _by_driver(error: BaseException | None) -> tuple[str, str] | None:
    first = error.args[0] if error is not None and error.args else None

    if isinstance(first, int):
        return _MYSQL_NUMBERS.get(first)

    if state := getattr(error, "sqlstate", None) or getattr(error, "pgcode", None):
        return _SQLSTATES.get(state)

    return _SQLITE_TEXTS.get(str(first).partition(":")[0])
