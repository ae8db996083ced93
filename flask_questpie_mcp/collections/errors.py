"""Errors that say whose fault a failed operation is, the caller's or the app's.

A caller's mistake is ``invalid_input``, and names the argument. A fault of the app or
of its stored data must reach the caller as ``internal``, and the log with the field's
name. The database's own error would look like a rejection of the caller's input.

:func:`read_names` reads the arguments that are lists of names, such as ``sort``.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from ..db.errors import is_bad_value, is_missing_value, is_stored_data_error
from ..errors import ConfigurationError, ToolError, suggest
from ..schema.values import decode_text
from .entities import Entity
from .fields import needs_value


class DataFault(RuntimeError):
    """Its message is for the log. The caller gets ``internal``."""


def unreadable(entity: Entity, names: Iterable[str]) -> DataFault:
    return DataFault(
        f"A stored value of {' or '.join(map(repr, names))} in {entity.declared} can't"
        " be read. Correct the row or, for a type of your own, give it an 'mcp_field'."
    )


def fetch_rows(
    run: Callable[[Any], Sequence[Any]],
    entity: Entity,
    statement: Any,
    columns: Callable[[], Mapping[str, Any]],
) -> Sequence[Any]:
    """Return ``run(statement)``. If a stored value breaks it, name the value's field.

    :param columns: Returns what the statement selects, by name. Called only on failure.
    """
    try:
        return run(statement)
    except Exception as e:
        if is_stored_data_error(e):
            # The transaction may be aborted, so no query can find the field.
            raise unreadable(entity, columns()) from e

        if isinstance(e, ToolError) or getattr(e, "statement", None) is not None:
            raise

        def fails(column: Any) -> bool:
            alone = statement.with_only_columns(column, maintain_column_froms=True)

            try:
                run(alone)
            except Exception:
                return True

            return False

        # Neither the drivers nor SQLAlchemy say which column they couldn't convert.
        if not isinstance(e, PoolTimeout) and not fails(sa.literal_column("1")):
            if names := [name for name, column in columns().items() if fails(column)]:
                raise unreadable(entity, names) from e

        raise


@contextmanager
def missing_value_faults(
    entity: Entity, row: Any, values: Mapping[str, Any]
) -> Iterator[None]:
    """Around a flush: a NULL that the caller didn't ask for is the app's omission."""
    # Read first, since a failed flush expires the row.
    held = dict(vars(row))

    try:
        yield
    except DBAPIError as e:
        if not is_missing_value(e) or any(value is None for value in values.values()):
            raise

        empty = [
            repr(key)
            for key, each in entity.mapper.column_attrs.items()
            if held.get(key) is None
            and needs_value(entity.mapper, key, each.columns[0])
        ]
        raise DataFault(
            f"A write to {entity.declared} left {' and '.join(empty) or 'a column'}"
            " without the value that the database requires. Add it to 'writable' or"
            " 'assign', or give it a default."
        ) from e


@contextmanager
def assign_faults(entity: Entity, assigned: Mapping[str, Any]) -> Iterator[None]:
    """Around an insert: a value from ``assign`` that doesn't fit is the app's fault."""
    try:
        yield
    except DBAPIError as e:
        for key, value in assigned.items():
            if is_bad_value(e) and value is not None and not _fits(entity, key, value):
                raise DataFault(
                    f"'assign' of {entity.declared} returned a value for {key!r} that"
                    " its column can't store."
                ) from e

        raise


def _fits(entity: Entity, attribute: str, value: Any) -> bool:
    try:
        entity.field_for(attribute).kind.read(value, attribute, to_store=True)
    except ConfigurationError:
        pass  # A relationship, or a type whose limits are unknown.
    except ToolError:
        return False

    return True


def invalid(path: str, message: str) -> ToolError:
    return ToolError(f"{path}: {message}", "invalid_input")


def unknown(noun: str, name: object, known: Collection[str], path: str) -> ToolError:
    """Return the error for an unknown name. It suggests only names in ``known``."""
    hint = suggest(name, known)

    if not hint and 0 < len(known) <= 40:
        hint = f" Use one of: {', '.join(known)}."

    return invalid(path, f"Unknown {noun} {str(name)[:64]!r}.{hint}")


def read_names(given: Any, path: str) -> tuple[str, ...]:
    """Read a list of names. Models also send one name, or several with commas."""
    if given is None:
        return ()

    if isinstance(given, str):
        given = decode_text(given) if given.lstrip()[:1] == "[" else given.split(",")

    if not isinstance(given, list | tuple) or not all(
        isinstance(name, str) for name in given
    ):
        raise invalid(path, "Must be a list of names.")

    return tuple(dict.fromkeys(filter(None, map(str.strip, given))))
