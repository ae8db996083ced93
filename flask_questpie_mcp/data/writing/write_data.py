"""Validate the ``data`` of a write, and turn it into values for the model."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from ...compat import type_variant
from ...errors import ConfigurationError, ToolError, logger, suggest
from ...schema.input_problems import MAX_PROBLEMS
from ..access.visibility import CallerView
from ..columns.value_checks import lost_precision
from ..columns.value_kinds import base_type
from ..db.timestamps import UTCTimestamp, to_session_zone
from ..input_errors import invalid, unknown
from ..mapping.fields import Field
from .instances import Values
from .json_columns import JSONText
from .schema_loading import load_values


def settable(
    view: CallerView, writable: Mapping[str, Field], creating: bool
) -> dict[str, Field]:
    """Return the writable fields that this operation takes. A key is set only once."""
    return {n: f for n, f in writable.items() if creating or f not in view.entity.key}


def clearable(field: Field) -> bool:
    return field.nullable and (field.parser is None or field.parser.allow_none)


def read_assigned(view: CallerView) -> dict[str, Any]:
    entity = view.entity
    assign = entity.declared.assign
    assigned = {} if assign is None else assign(view.ctx)

    if not isinstance(assigned, Mapping):
        raise ConfigurationError(f"'assign' of {entity.declared} must return a dict.")

    for name in assigned:
        if not (isinstance(name, str) and hasattr(entity.model, name)):
            raise ConfigurationError(
                f"'assign' of {entity.declared} returned {name!r}, which is not an"
                f" attribute of {entity.model.__name__}."
                f"{suggest(name, entity.mapper.attrs.keys())}"
            )

    return dict(assigned)


def read_data(
    view: CallerView,
    data: Any,
    assigned: Collection[str] | None = None,
    row: Any = None,
) -> Values:
    """Validate what a caller wants stored. ``None`` is a value here, and means NULL.

    :param assigned: For a new record, the attributes that ``assign`` sets.
    :param row: The row to update, if the schema has turned out to need it.
    """
    if not isinstance(data, Mapping):
        raise invalid("data", "Must be an object.")

    creating = assigned is not None
    reserved = assigned_names(view) if assigned is None else assigned
    fields = {
        name: field
        for name, field in settable(view, view.writable(), creating).items()
        if field.attribute not in reserved
    }
    problems = [
        _not_writable(view, name, fields) for name in data if name not in fields
    ]
    problems += [
        invalid(f"data.{name}", "Field may not be null.")
        for name, field in fields.items()
        if name in data and data[name] is None and not clearable(field)
    ]
    problems += [
        invalid(f"data.{name}", "Missing data for required field.")
        for name, field in fields.items()
        if creating and field.required and name not in data
    ]

    sent = {n: v.value if isinstance(v, JSONText) else v for n, v in data.items()}

    if view.entity.schema is None:
        values = Values({f.attribute: sent[n] for n, f in fields.items() if n in sent})
    elif problems:
        values = Values()
    elif (loaded := load_values(view, sent, fields, creating, row)) is not None:
        values = loaded
    else:
        values = Values()
        values.read_again = partial(read_data, view, data, None)

    for name, field in fields.items():
        if isinstance(given := data.get(name), JSONText):
            values.texts[field.attribute] = given.text

        if (value := values.get(field.attribute)) is not None:
            try:
                values[field.attribute] = _column_value(
                    view, field, value, name in data
                )
            except ToolError as e:
                problems.append(e)

    if problems:
        text = "\n".join(problem.message for problem in problems[:MAX_PROBLEMS])
        denied = any(problem.code == "access_denied" for problem in problems)
        raise ToolError(text, "access_denied" if denied else "invalid_input")

    return values


def _column_value(view: CallerView, field: Field, value: Any, sent: bool) -> Any:
    path = f"data.{field.name}"

    if not field.parsed_by_kind:
        value = field.kind.read(value, path, to_store=True)

    # The app's own code may pass 'datetime.now()', as it would to the model.
    if sent and view.exposure.is_tool and field.column is not None:
        stored = base_type(type_variant(field.column.type, view.dialect), view.dialect)

        if problem := lost_precision(stored, value, view.dialect):
            raise invalid(path, problem)

    if isinstance(field.kind.sql_type, UTCTimestamp):
        value = to_session_zone(view.session, view.entity.mapper, value)

        if value is None:
            raise invalid(path, "The database's time zone can't express this moment.")

    return value


def assigned_names(view: CallerView) -> Collection[str]:
    """Return the attributes that ``assign`` sets, which callers can never write."""
    try:
        return read_assigned(view)
    except Exception:
        # It may assume a caller who is allowed to create, and this one need not be.
        logger.debug("'assign' of %s raised.", view.entity.declared, exc_info=True)
        return ()


def _not_writable(view: CallerView, name: Any, fields: Collection[str]) -> ToolError:
    field = view.readable.get(name)

    if field is None:
        return unknown("field", name, fields, "data")

    if callable(field.write_rule):
        return ToolError(f"data.{name}: You may not write this field.", "access_denied")

    return invalid(f"data.{name}", "This field is read-only. Leave it out.")
