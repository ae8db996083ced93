"""Set values on an instance of a model, running the model's own code once."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm.attributes import flag_modified, set_committed_value

from ...errors import ToolError, logger
from ..access.visibility import CallerView
from ..columns.value_kinds import JSON, base_type
from ..db.timestamps import UTCTimestamp, from_session_zone
from ..input_errors import invalid
from ..mapping.fields import Field
from .json_columns import keep_unchanged


class Values(dict[str, Any]):
    """What a caller's ``data`` sets, by attribute."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        super().__init__(values or {})
        #: The new row, if the app's schema has built it already.
        self.instance: Any = None
        #: Attributes whose values have been through the model's setters already.
        self.processed: set[str] = set()
        #: The text that a JSON value was decoded from.
        self.texts: dict[str, str] = {}
        #: Returns the real values, if they can be read only beside the stored row.
        self.read_again: Callable[[Any], Values] | None = None


def build(view: CallerView, values: Values, assigned: Mapping[str, Any]) -> Any:
    """Return a new instance. Its constructor gets the values that it names."""
    given = {**values, **assigned}
    arguments = {} if values.instance is not None else _arguments(view, given)

    if (row := values.instance) is None:
        with _as_invalid_input("data"):
            row = view.entity.model(**arguments)

    _set(view, row, values, [k for k in values if k not in {*arguments, *assigned}])

    # These come from the app, so an error here is not the caller's.
    for attribute, value in assigned.items():
        if attribute not in arguments:
            setattr(row, attribute, value)

    return row


def put(view: CallerView, row: Any, values: Values) -> None:
    """Set values on an existing row."""
    for field in view.entity.fields.values():
        key = field.attribute

        if field.kind.name == JSON.name and values.get(key) is not None:
            stored = getattr(row, key)
            is_same_text = key in values.texts and values.texts[key] == stored
            values[key] = (
                stored if is_same_text else keep_unchanged(values[key], stored)
            )

    _set(view, row, values, values)


def as_operands(
    view: CallerView, fields: Iterable[Field], held: Iterable[Any]
) -> list[Any]:
    """Convert the values of an instance's attributes to the form that filters use."""
    return [
        from_session_zone(view.session, view.entity.mapper, value)
        if isinstance(field.kind.sql_type, UTCTimestamp)
        else value
        for field, value in zip(fields, held, strict=True)
    ]


def columns_of(view: CallerView, row: Any) -> dict[str, Any]:
    """Return the row's foreign keys, to tell later which of them a write changed."""
    return {
        attribute: getattr(row, attribute)
        for reference in view.entity.references
        for attribute in (*reference.attributes, *reference.chosen_by)
    }


def keep_nulls(
    view: CallerView, row: Any, values: Mapping[str, Any], creating: bool
) -> None:
    """Store ``None`` as NULL where the ORM would store a default or JSON's null."""
    mapper = view.entity.mapper

    for attribute, value in values.items():
        # A '@validates' method would receive the SQL expression in place of None.
        if value is not None or attribute in mapper.validators:
            continue

        if attribute in mapper.column_attrs and getattr(row, attribute) is None:
            column = mapper.column_attrs[attribute].columns[0]
            defaulted = creating and (column.default or column.server_default)

            if defaulted or isinstance(base_type(column.type, view.dialect), sa.JSON):
                setattr(row, attribute, sa.null())


def rejected(path: str, error: Exception) -> ToolError:
    """Return the caller's error for one that a ``@validates`` method raised."""
    # Its text may be sensitive. To show a message, a model raises 'ToolError'.
    logger.info("A model rejected %s.", path, exc_info=error)
    return invalid(path, "The value is not allowed.")


def _arguments(view: CallerView, values: Mapping[str, Any]) -> dict[str, Any]:
    named = list(inspect.signature(view.entity.model.__init__).parameters.values())[1:]
    arguments = {
        each.name: values.get(each.name)
        for each in named
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        and (each.name in values or each.default is each.empty)
    }

    # A constructor that takes '**kwargs' may use any of them.
    if any(each.kind is each.VAR_KEYWORD for each in named):
        if not _has_stock_constructor(view):
            arguments |= values

    return arguments


def _set(view: CallerView, row: Any, values: Values, attributes: Iterable[str]) -> None:
    names = {field.attribute: name for name, field in view.entity.fields.items()}
    writable = view.writable()

    for attribute in attributes:
        name = names.get(attribute)

        if attribute not in values.processed:
            with _as_invalid_input(f"data.{name}" if name in writable else "data"):
                setattr(row, attribute, values[attribute])
        elif vars(row).get(attribute, ...) is not values[attribute]:
            set_committed_value(row, attribute, values[attribute])
            flag_modified(row, attribute)


def _has_stock_constructor(view: CallerView) -> bool:
    """Whether it only sets attributes, which :func:`_set` does with better errors."""
    original = view.entity.mapper.class_manager.original_init
    return bool(original.__module__.startswith("sqlalchemy."))


@contextmanager
def _as_invalid_input(path: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, AssertionError) as e:
        raise rejected(path, e) from e
