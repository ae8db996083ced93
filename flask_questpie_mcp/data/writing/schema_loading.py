"""Load a write's ``data`` through the app's schema, with its validators and hooks."""

from __future__ import annotations

import copy
import traceback
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql import visitors

from ...compat import hook_names
from ...errors import ConfigurationError, ToolError
from ...schema.arguments import Input
from ...schema.input_problems import InputError, input_error
from ...schema.json_values import to_json
from ...schema.marshmallow.introspection import has_own_init
from ...schema.marshmallow.single_field import load_field
from ..access.visibility import CallerView
from ..mapping.entities import attributes_of
from ..mapping.fields import Field
from ..mapping.schema_fields import schema_fields, schema_of
from .instances import Values, rejected

#: What a ``post_load`` hook raises if it needs a field that an update didn't send.
_LACKS_FIELD = (TypeError, KeyError, AttributeError)


def load_values(
    view: CallerView,
    data: Mapping[str, Any],
    fields: Mapping[str, Field],
    creating: bool,
    row: Any,
) -> Values | None:
    """Return the values, or ``None`` if the schema needs the stored ``row`` too.

    :param fields: The fields that the caller may set, by name.
    """
    given = {name: _as_json(fields[name], value) for name, value in data.items()}

    if row is None:
        schema = _input(view, frozenset(fields if creating else ()))
    else:
        schema = _completing_input(view, row)

    try:
        loaded = _load(schema, given)

        if isinstance(loaded, view.entity.model):
            _detach(loaded)

            if creating:
                return _new_row(view, loaded, fields, given)

            return _changes(view, loaded, fields, given, schema, row is not None)
    except _LACKS_FIELD:
        if creating or row is not None or not _hooks(view):
            raise

        return None

    # There is no telling which of these values come from fields that were not sent.
    if row is not None:
        raise ConfigurationError(
            f"A 'post_load' hook of {view.entity.declared} requires a field that an"
            " update didn't send. Make the field optional there."
        )

    return Values(loaded)


def _hooks(view: CallerView) -> list[str]:
    assert view.entity.schema is not None
    return hook_names(view.entity.schema, "post_load")


def _load(schema: Input, given: dict[str, Any]) -> Any:
    try:
        return schema.load(given)
    except InputError as e:
        raise input_error(
            (("data", *path), text) for path, text in e.problems
        ) from None
    except (ValueError, AssertionError) as e:
        if _raised_by_model(e):
            raise rejected("data", e) from e

        raise


def _as_json(field: Field, value: Any) -> Any:
    """``ctx.collections`` takes Python's own values, and a schema only JSON."""
    if value is None or not isinstance(value, field.kind.python_only):
        return value

    if field.parsed_by_kind or field.kind.write_only:
        return value

    return ((field.show if field.kind.opaque else field.kind.show) or to_json)(value)


def _raised_by_model(error: BaseException) -> bool:
    """Whether it came from a constructor or a validator, which SQLAlchemy calls."""
    callers = ("sqlalchemy.orm.state", "sqlalchemy.orm.attributes")
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") in callers for frame, _ in frames)


def _detach(instance: Any) -> None:
    state = sa.inspect(instance)

    if state.session is not None and state.pending:
        state.session.expunge(instance)


def _new_row(
    view: CallerView, instance: Any, fields: Mapping[str, Field], sent: Collection[str]
) -> Values:
    """Use the instance that a ``post_load`` hook built as the row itself."""
    if sa.inspect(instance).has_identity:
        raise ConfigurationError(
            f"The schema of {view.entity.declared} loaded an existing row for 'create'."
            " Have its 'post_load' hook return a new instance, or the data."
        )

    held = _columns(view, instance)
    values = Values(
        {
            field.attribute: held[field.attribute]
            for name, field in fields.items()
            if field.attribute in held
            and (name in sent or held[field.attribute] is not None)
        }
    )
    values.instance, values.processed = instance, set(values)
    return values


def _changes(
    view: CallerView,
    instance: Any,
    fields: Mapping[str, Field],
    given: dict[str, Any],
    schema: Input,
    completed: bool,
) -> Values:
    """Take an update's values from the instance that a ``post_load`` hook built.

    A value that the model's code changed, as by hashing it, must not go through that
    code again. Any other is set as usual, so that validators see the real row.

    :param completed: Whether the hook also got the stored values of other fields.
    """
    values, held = Values(), _columns(view, instance)
    processed: set[str] = set()

    for name, value in given.items():
        field = fields[name]
        loaded = None if value is None else load_field(field.parser, value, field.name)

        if _holds(instance, field.attribute, loaded):
            values[field.attribute] = loaded
        elif field.attribute in view.entity.mapper.column_attrs:
            values[field.attribute] = getattr(instance, field.attribute)
            processed.add(field.attribute)
        else:
            parts = visitors.iterate(field.expression)
            processed.update(attributes_of(view.entity.mapper, parts))

    # A setter may fill other columns too, such as a salt. Those that an instance built
    # from no data also has are the constructor's defaults, and stay as they are.
    if processed and (others := held.keys() - processed - values.keys()):
        if completed:
            processed |= _derived(view, held, others, processed, given, schema)
        else:
            with suppress(ToolError, ValueError, AssertionError):
                processed |= others - _built(view, schema, {}).keys()

    values.update({key: held[key] for key in processed if key in held})
    values.processed = processed
    return values


def _derived(
    view: CallerView,
    held: Mapping[str, Any],
    others: set[str],
    processed: set[str],
    given: dict[str, Any],
    schema: Input,
) -> set[str]:
    """Return the other columns that follow from what was sent, not from the row."""
    unchanged, again = _built(view, schema, {}), _built(view, schema, given)
    varying = {key for key, value in held.items() if again.get(key) != value}
    others = others - {field.attribute for field in view.entity.fields.values()}

    # One may be the salt of a hash, which must be stored, or a token that must not.
    if varying & processed and (unclear := varying & others):
        raise ConfigurationError(
            f"An update of {view.entity.declared} can't tell whether to store the new"
            f" {' and '.join(map(repr, sorted(unclear)))} that its constructor makes."
            " Let the 'post_load' hook build the model from only the fields it gets."
        )

    return {key for key in others - varying if unchanged.get(key) != held[key]}


def _built(view: CallerView, schema: Input, given: dict[str, Any]) -> dict[str, Any]:
    _detach(instance := schema.load(given))
    return _columns(view, instance)


def _holds(instance: Any, attribute: str, value: Any) -> bool:
    try:
        return bool(getattr(instance, attribute) == value)
    except Exception:  # The getter of a write-only password raises.
        return False


def _columns(view: CallerView, instance: Any) -> dict[str, Any]:
    """Return the column attributes that have been set on an instance."""
    columns = view.entity.mapper.column_attrs
    return {key: value for key, value in vars(instance).items() if key in columns}


def _input(view: CallerView, whole: frozenset[str]) -> Input:
    found: Input | None = view.exposure.inputs.get(whole)

    if found is None:
        declared = view.entity.declared
        found = Input(_partial_schema(view, whole), f"The schema of {declared}")

        if not has_own_init(declared.schema):
            view.exposure.inputs[whole] = found

    return found


def _completing_input(view: CallerView, row: Any) -> Input:
    """Return an update's schema, whose hook gets the row's values for unsent fields."""
    schema, first = _partial_schema(view, frozenset()), _hooks(view)[0]
    hook, stored = getattr(schema, first), {}

    for name, field in schema.load_fields.items():
        try:
            value = getattr(row, field.attribute or name)
        except Exception:  # A write-only password. The instance is never stored.
            value = ""

        stored[field.attribute or name] = value

    def complete(data: Any, *args: Any, **kwargs: Any) -> Any:
        return hook(copy.deepcopy(stored) | data, *args, **kwargs)

    setattr(schema, first, complete)
    return Input(schema, f"The schema of {view.entity.declared}")


def _partial_schema(view: CallerView, whole: frozenset[str]) -> Any:
    """Return the schema, set up so that only the ``whole`` fields can be missing."""
    entity = view.entity
    schema: Any = copy.copy(entity.schema)

    if has_own_init(entity.declared.schema):
        schema = schema_of(entity.declared)
        # This replaces the fields that would misread their columns.
        list(schema_fields(entity.declared, entity.mapper, schema))

    # A partial field gets no default either, so its column stays as it is.
    schema.partial = tuple(
        name
        for name, field in schema.fields.items()
        if (field.data_key or name) not in whole
    )
    schema.many = False

    if hasattr(schema, "make_instance") and hasattr(schema, "transient"):
        _adapt_auto_schema(schema)

    return schema


def _adapt_auto_schema(schema: Any) -> None:
    """Keep marshmallow-sqlalchemy's ``load_instance`` from finding or making rows."""
    schema.transient, schema.instance = True, None
    is_stock = schema.make_instance.__module__.startswith("marshmallow_sqlalchemy.")

    # Another hook may expect the instance.
    if is_stock and hook_names(schema, "post_load") == ["make_instance"]:
        schema.make_instance = lambda data, **kwargs: data
