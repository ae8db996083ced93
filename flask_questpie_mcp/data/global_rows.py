"""Read and update globals: tables with one row, which may not exist yet."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import sqlalchemy as sa

from ..errors import ToolError
from .access.app_query_filters import query_filter
from .access.visibility import CallerView
from .db.column_selects import execute
from .db.locks import first_row_lock, locked
from .mapping.fields import Field
from .reading.field_paths import Paths
from .reading.reads import first_record
from .reading.record_shapes import Record
from .reading.related_records import read_with
from .row_keys import not_found
from .writing.write_data import read_assigned, read_data
from .writing.write_guard import atomic
from .writing.writes import change, insert, lock_row, read_version, stale

#: The version of a global that has no row yet.
NO_VERSION = 0


def get_global(view: CallerView, columns: Any = None, with_: Any = None) -> Record:
    view.require("read")
    paths = Paths(view)
    fields, followed = paths.columns(columns), read_with(view, with_)
    # In this order, a row that is added in between is not mistaken for a hidden one.
    hidden = view.rows("read") is not True and _exists(view, _any_row(view))

    if (record := first_record(view, (), fields, followed, paths)) is not None:
        return record

    if hidden:
        raise not_found(view.entity)

    record = {field.name: _default(view, field) for field in fields}
    return record | {r.name: [] if r.many else None for r, _ in followed}


def update_global(view: CallerView, data: Any, expected_version: Any = None) -> Record:
    view.require("update")
    expects_none = expected_version in (NO_VERSION, str(NO_VERSION))
    version = NO_VERSION if expects_none else read_version(view, expected_version)
    values = read_data(view, data)

    with atomic(view), ExitStack() as held:
        if not _exists(view, _any_row(view)):
            held.enter_context(first_row_lock(view))

        if (row := lock_row(view, (), "update", version)) is not None:
            return change(view, row, values)

        if _exists(view, locked(view, _any_row(view))):
            raise not_found(view.entity)

        if version not in (None, NO_VERSION):
            raise stale()

        assigned = read_assigned(view) or _first_key(view)
        return insert(view, read_data(view, data, assigned), assigned, "update")


def _any_row(view: CallerView) -> sa.Select[Any]:
    conditions = query_filter(view.entity, view.session)
    return sa.select(view.entity.key[0].expression).where(*conditions).limit(1)


def _exists(view: CallerView, statement: sa.Select[Any]) -> bool:
    return execute(view.session, view.entity, statement).first() is not None


def _first_key(view: CallerView) -> dict[str, Any]:
    """Return a fixed key, so that two concurrent calls can't both add a row."""
    field, *others = view.entity.key
    column = field.column

    if others or column is None or field.kind.name != "integer":
        return {}

    return {} if column.default or column.identity else {field.attribute: 1}


def _default(view: CallerView, field: Field) -> Any:
    """Return the value that the field would have in a new, empty row."""
    if field is view.entity.version:
        return NO_VERSION

    if field.column is None or field in view.entity.key:
        return None

    value = _default_value(view, field, field.column)
    return value if value is None or field.show is None else field.show(value)


def _default_value(view: CallerView, field: Field, column: sa.Column[Any]) -> Any:
    value = getattr(column.default or column.server_default, "arg", None)

    if isinstance(value, sa.TextClause):
        value = sa.literal_column(value.text)

    if isinstance(value, sa.ColumnElement):
        query = sa.select(sa.type_coerce(value, field.sql_type))
        value = view.session.scalar(
            query, bind_arguments={"mapper": view.entity.mapper}
        )
    elif callable(value):
        try:
            value = value(None)
        except AttributeError:
            return None  # It needs the context of an INSERT.

    if column.default is not None or not isinstance(value, str):
        return value

    # A server default is text, whatever the column's type.
    try:
        return field.kind.read(value, field.name)
    except ToolError:
        return None
