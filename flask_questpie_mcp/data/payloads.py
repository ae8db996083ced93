"""From the ``data`` of a write to the values of a model's attributes."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from typing import Any

import sqlalchemy as sa

from ..errors import ConfigurationError, ToolError, logger, suggest
from ..schema.arguments import Input
from ..schema.problems import MAX_PROBLEMS
from ..schema.values import to_json
from .fields import Field
from .visibility import View, invalid, unknown


def settable(
    view: View, writable: Mapping[str, Field], creating: bool
) -> dict[str, Field]:
    """Of the fields that a caller may write, those that this operation takes."""
    return {n: f for n, f in writable.items() if creating or f not in view.entity.key}


def clearable(field: Field) -> bool:
    return field.nullable and (field.parser is None or field.parser.allow_none)


def read_assigned(view: View) -> dict[str, Any]:
    entity = view.entity
    assign = entity.declared.assign
    assigned = {} if assign is None else assign(view.ctx)

    if not isinstance(assigned, Mapping):
        raise ConfigurationError(f"'assign' of {entity.declared} must return a dict.")

    for name in assigned:
        if not (isinstance(name, str) and hasattr(entity.model, name)):
            raise ConfigurationError(
                f"'assign' of {entity.declared} gave {name!r}, which is not an"
                f" attribute of {entity.model.__name__}."
                f"{suggest(name, entity.mapper.attrs.keys())}"
            )

    return dict(assigned)


def read_data(
    view: View, data: Any, assigned: Collection[str] | None = None
) -> dict[str, Any]:
    """Validate what a caller wants stored. ``None`` is a value here, and means NULL.

    :param assigned: For a new record, the attributes that ``assign`` gives it.
    """
    if not isinstance(data, Mapping):
        raise invalid("data", "Must be an object.")

    creating = assigned is not None
    reserved = _would_assign(view) if assigned is None else assigned
    fields = {
        name: field
        for name, field in settable(view, view.writable(), creating).items()
        if field.attribute not in reserved
    }
    problems = [_refuse(view, name, fields) for name in data if name not in fields]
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

    if view.entity.schema is None:
        values = {f.attribute: data[name] for name, f in fields.items() if name in data}
    else:
        values = {} if problems else _load(view, data, fields, creating)

    for name, field in fields.items():
        if (value := values.get(field.attribute)) is not None:
            try:
                values[field.attribute] = field.kind.read(
                    value, f"data.{name}", to_store=True
                )
            except ToolError as e:
                problems.append(e)

    if problems:
        text = "\n".join(problem.message for problem in problems[:MAX_PROBLEMS])
        denied = any(problem.code == "access_denied" for problem in problems)
        raise ToolError(text, "access_denied" if denied else "invalid_input")

    return values


def _would_assign(view: View) -> Collection[str]:
    """Assigned fields are never the caller's, and only ``assign`` can name them."""
    try:
        return read_assigned(view)
    except Exception:
        # It is written for those who may create, which this caller need not be.
        logger.debug("'assign' of %s raised.", view.entity.declared, exc_info=True)
        return ()


def _refuse(view: View, name: Any, fields: Collection[str]) -> ToolError:
    field = view.readable.get(name)

    if field is None:
        return unknown("field", name, fields, "data")

    if callable(field.write_rule):
        return ToolError(f"data.{name}: You may not write this field.", "access_denied")

    return invalid(f"data.{name}", "This field is read-only. Leave it out.")


def _load(
    view: View, data: Mapping[str, Any], fields: Mapping[str, Field], creating: bool
) -> dict[str, Any]:
    """Run the app's schema, with its validators and hooks."""
    entity = view.entity
    given = {
        name: to_json(value)
        if isinstance(value, fields[name].kind.python_only)
        else value
        for name, value in data.items()
    }

    try:
        loaded = _input(view, frozenset(fields if creating else ())).load(given)
    except ToolError as e:
        if e.code != "invalid_input":
            raise

        lines = (f"data.{line}" for line in e.message.split("\n"))
        text = "\n".join(lines).replace("data.arguments:", "data:")
        raise ToolError(text, "invalid_input") from None

    # Many schemas end by making an instance. Only what the caller set is taken from it.
    if isinstance(loaded, entity.model):
        state = sa.inspect(loaded)
        held = {
            f.attribute: getattr(loaded, f.attribute)
            for name, f in fields.items()
            if name in data or (creating and f.attribute in state.dict)
        }

        if state.session is not None and state.pending:
            state.session.expunge(loaded)

        return held

    return dict(loaded)


def _input(view: View, whole: frozenset[str]) -> Input:
    """The schema as it loads when only the ``whole`` fields can be missed."""
    plans, entity = view.exposure.plans, view.entity
    found: Input | None = plans.get(whole)

    if found is None:
        schema: Any = copy.copy(entity.schema)
        # A field that is let off gets no default either, so it stays as it is.
        schema.partial = tuple(
            name
            for name, field in schema.fields.items()
            if (field.data_key or name) not in whole
        )
        schema.many = False
        found = plans[whole] = Input(schema, f"The schema of {entity.declared}")

    return found
