"""Validate a write's ``data``, and set it on an instance of the model.

:func:`read_data` checks that the caller may write each field, and loads the values by
their kinds, or through the app's schema with its validators and hooks. :func:`build`
then makes a new row of them, and :func:`put` changes a stored one. What must stay true:

- A field that an update doesn't name doesn't change. The schema is loaded as partial,
  so its defaults don't apply.
- The model's own code converts a value once. A ``post_load`` hook may have built an
  instance already, and a password that it hashed must not be hashed again.
- A part of a JSON document that a caller only sent back keeps its stored type, though a
  result shows a large integer as a string.

On an update, a ``post_load`` hook gets what was sent and, if it can't build the model
from that, the row's values for the other fields. Only the fields that were sent are
copied to the row, with any columns that the model fills from them.
"""

from __future__ import annotations

import ast
import copy
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial, wraps
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import MANYTOONE
from sqlalchemy.orm.attributes import flag_modified, set_committed_value
from sqlalchemy.sql import visitors

from ..auth.rule_lint import definitions_of
from ..compat import hook_names, signature, type_variant
from ..errors import ConfigurationError, ToolError, logger, suggest
from ..schema import Input
from ..schema.coercion import MAX_PROBLEMS, InputError, input_error
from ..schema.marshmallow import load_field
from ..schema.marshmallow.introspection import has_own_init
from ..schema.values import MAX_SAFE_INTEGER, to_json
from .access import CallerView
from .dialects import UTCTimestamp, from_session_zone, to_session_zone
from .entities import Entity, attributes_of
from .errors import invalid, unknown
from .fields import Field, schema_fields, schema_of
from .kinds import JSON, base_type, lost_precision


def settable(
    entity: Entity, writable: Mapping[str, Field], creating: bool
) -> dict[str, Field]:
    """Return the writable fields that this operation takes. A key is set only once."""
    return {n: f for n, f in writable.items() if creating or f not in entity.key}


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
    reserved = assigned_names(view, assigned)
    fields = {
        name: field
        for name, field in settable(view.entity, view.writable(), creating).items()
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

    if type(value) in (str, int, bool):  # These have no precision, and no zone.
        return value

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


def assigned_names(view: CallerView, keys: Collection[str] | None = None) -> set[str]:
    """Return the attributes that ``assign`` sets, which callers can never write.

    :param keys: Those of its result, if it has just run.
    """
    mapper = view.entity.mapper
    names = set(_assigned_keys(view) if keys is None else keys)

    for name in [*names]:
        if (to := mapper.relationships.get(name)) and to.direction is MANYTOONE:
            names.update(attributes_of(mapper, to.local_columns))

    return names


def _assigned_keys(view: CallerView) -> Collection[str]:
    declared = view.entity.declared

    try:
        return read_assigned(view)
    except Exception:
        # It may assume a caller who is allowed to create, and this one need not be.
        code = getattr(declared.assign, "__code__", None)
        trees = definitions_of(code) if code else []
        keys = [key for each in trees for key in _keys(each)]

        if view.ctx.access_mode == "system" or (keys and None not in keys):
            return [key for key in keys if key is not None]

        logger.warning(
            "'assign' of %s raised, and its source doesn't spell out its keys, so an"
            " update may write no field. Have it return a dict for this caller too.",
            declared,
            exc_info=True,
        )
        return [field.attribute for field in view.entity.fields.values()]


def _keys(node: ast.AST | None) -> list[str | None]:
    """Return every key that a function's result may have. ``None`` stands for any."""
    match node:
        case ast.FunctionDef():
            parts = [e.value for e in ast.walk(node) if isinstance(e, ast.Return)]
        case ast.Lambda():
            parts = [node.body]
        case ast.IfExp():
            parts = [node.body, node.orelse]
        case ast.Dict():
            return [
                str(k.value) if type(k) is ast.Constant else None for k in node.keys
            ]
        case ast.Call(func=ast.Name(id="dict"), args=[]):
            return [each.arg for each in node.keywords]
        case _:
            return [] if node is None or isinstance(node, ast.Constant) else [None]

    return [key for each in parts for key in _keys(each)]


def _not_writable(view: CallerView, name: Any, fields: Collection[str]) -> ToolError:
    field = view.readable.get(name)

    if field is None:
        return unknown("field", name, fields, "data")

    if callable(field.write_rule):
        return ToolError(f"data.{name}: You may not write this field.", "access_denied")

    return invalid(f"data.{name}", "This field is read-only. Leave it out.")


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

    @wraps(hook)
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
        # Before 3.22, marshmallow reads the hook's options from the method.
        schema.make_instance = wraps(schema.make_instance)(lambda data, **kwargs: data)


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
        try:
            row = view.entity.model(**arguments)
        except (ValueError, AssertionError) as e:
            raise rejected("data", e) from e

    done = {*arguments, *assigned}
    _set(view, row, values, [key for key in values if key not in done])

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


@lru_cache(maxsize=1024)
def _parameters(constructor: Callable[..., Any]) -> list[Any]:
    return list(signature(constructor).parameters.values())[1:]


def _arguments(view: CallerView, values: Mapping[str, Any]) -> dict[str, Any]:
    named = _parameters(view.entity.model.__init__)
    arguments = {
        each.name: values.get(each.name)
        for each in named
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        and (each.name in values or each.default is each.empty)
    }

    # A constructor that takes '**kwargs' may use any of them.
    if any(each.kind is each.VAR_KEYWORD for each in named):
        if not has_stock_constructor(view):
            arguments |= values

    return arguments


def _set(view: CallerView, row: Any, values: Values, attributes: Iterable[str]) -> None:
    for attribute in attributes:
        if attribute not in values.processed:
            try:
                setattr(row, attribute, values[attribute])
            except (ValueError, AssertionError) as e:
                paths = {f.attribute: f"data.{n}" for n, f in view.writable().items()}
                raise rejected(paths.get(attribute, "data"), e) from e
        elif vars(row).get(attribute, ...) is not values[attribute]:
            set_committed_value(row, attribute, values[attribute])
            flag_modified(row, attribute)


def has_stock_constructor(view: CallerView) -> bool:
    """Whether it only sets attributes, which :func:`_set` does with better errors."""
    original = view.entity.mapper.class_manager.original_init
    return bool(original.__module__.startswith("sqlalchemy."))


_Path = tuple[str | None, ...]


@dataclass(frozen=True)
class JSONText:
    """An object or list that the caller sent as text."""

    text: str
    value: Any


def keep_unchanged(new: Any, stored: Any) -> Any:
    """Return ``new``, with the stored type of each value that was only echoed back.

    A result shows a large integer as a string, and a JavaScript host turns ``1.0``
    into ``1``. Neither should change when another part of the document does.
    """
    leaves = list(_leaves(stored, ()))
    strings = {(path, value) for path, value in leaves if isinstance(value, str)}
    # By path without list positions, since items may have been added or removed.
    large = {
        (path, str(value)): value
        for path, value in leaves
        if type(value) is int and abs(value) > MAX_SAFE_INTEGER
    }

    def restore(value: Any, old: Any, path: _Path) -> Any:
        if type(value) is dict:
            members = old if isinstance(old, dict) else {}
            return {k: restore(v, members.get(k), (*path, k)) for k, v in value.items()}

        if type(value) is list:
            items = dict(enumerate(old)) if isinstance(old, list) else {}
            return [
                restore(v, items.get(i), (*path, None)) for i, v in enumerate(value)
            ]

        if type(old) in (int, float) and type(value) is not bool:
            if value is not None and value == to_json(old):
                return old

        if isinstance(value, str) and (path, value) not in strings:
            return large.get((path, value), value)

        return value

    return restore(new, stored, ())


def _leaves(value: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, (*path, None))
    else:
        yield path, value
