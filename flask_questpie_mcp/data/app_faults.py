"""Errors that are due to the app or its stored data, though they arise in a call.

They must reach the caller as ``internal``, and the log with the field's name. The
database's own error would pass for a rejection of the caller's input.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from sqlalchemy.exc import DBAPIError

from .db.error_codes import is_missing_value
from .entities import Entity
from .fields import Field, needs_value


class DataFault(RuntimeError):
    pass


def unreadable(entity: Entity, fields: Sequence[Field]) -> DataFault:
    names = " or ".join(repr(field.name) for field in fields)
    return DataFault(
        f"A stored value of {names} in {entity.declared} can't be read. Correct the"
        " row, or if the type is your own, describe it with 'mcp_field'."
    )


@contextmanager
def blaming_columns(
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
