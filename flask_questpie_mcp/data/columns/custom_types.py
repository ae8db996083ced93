"""Kinds for an app's own column types.

A type can describe itself with ``mcp_field``. Otherwise its Python class is taken from
``python_type``, the attribute's annotation, or what the type does to sample values.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
import ipaddress
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import sqlalchemy as sa
from marshmallow import ValidationError, fields

from ...errors import ConfigurationError
from ...schema.json_values import to_json
from ...schema.marshmallow.schema_export import export_field
from . import value_checks
from .decorator_trials import (
    observed_classes,
    overrides,
    processors,
    stores_shown_text,
    stores_utc,
    unusable_operators,
)
from .value_kinds import (
    ARRAY_TESTS,
    AWARE_UTC_DATETIME,
    BY_CLASS,
    EQUALITY,
    JSON,
    LOCAL_DATETIME,
    NULL_TESTS,
    PASSWORD,
    PATTERNS,
    RANGES,
    TEXT,
    UUID_TEXT,
    Kind,
    NotJSON,
    python_enum,
)

# An interface is a subclass of an address, so it comes first.
_IP_CLASSES: Sequence[tuple[tuple[type, ...], Callable[[Any], Any]]] = (
    ((ipaddress.IPv4Interface, ipaddress.IPv6Interface), ipaddress.ip_interface),
    ((ipaddress.IPv4Address, ipaddress.IPv6Address), ipaddress.ip_address),
    ((ipaddress.IPv4Network, ipaddress.IPv6Network), ipaddress.ip_network),
)


def described_kind(sql_type: Any, dialect: sa.Dialect) -> Kind | None:
    """Return the kind that a type's ``mcp_field`` describes, if it has one."""
    if (given := getattr(sql_type, "mcp_field", None)) is None:
        return None

    where = f"'mcp_field' of {type(sql_type).__name__}"

    if not isinstance(given, fields.Field):
        raise ConfigurationError(
            f"{where} must be a marshmallow field instance, such as 'fields.String()'."
        )

    if given.load_only:
        return replace(PASSWORD, parser=given, parsed=None)

    parser = copy.copy(given)
    schema = export_field(parser, "load", where)
    is_scalar = schema.get("type") in ("string", "integer", "number", "boolean")
    kind = Kind(
        str(schema["type"]) if is_scalar else JSON.name,
        schema,
        parser,
        python_only=(NotJSON,),
        fit=value_checks.storable_if_text,
        show=lambda value: to_json(parser.serialize("value", {"value": value})),
        operators=(*EQUALITY, *NULL_TESTS) if is_scalar else NULL_TESTS,
        sortable=False,
        converted=True,
    )
    return _with_bind_checks(kind, sql_type, dialect)


def decorator_kind(
    decorator: Any, stored: Kind, hint: Any, dialect: sa.Dialect
) -> Kind:
    """Return the kind for a ``TypeDecorator`` whose ``impl`` is ``stored``."""
    binds = overrides(decorator, "process_bind_param")
    loads = overrides(decorator, "process_result_value")
    names = " ".join(each.__name__ for each in type(decorator).__mro__).lower()

    if stored.write_only or (binds and "password" in names):
        return PASSWORD

    found = next(_candidates(decorator, stored, hint, dialect), None)
    kind = stored if found is None else _kind_for_found(found, stored, loads)
    in_sql = any(
        overrides(decorator, n) for n in ("column_expression", "result_processor")
    )

    if kind is not stored:
        # The storage type limits what can be compared, and patterns would miss.
        unusable = {*EQUALITY, *RANGES, *ARRAY_TESTS} - {*stored.operators}
        kind = kind.without({*PATTERNS, *(unusable if stored.converted else ())})
        kind = replace(kind, converted=True)
    elif binds and kind.name == "datetime":
        # Such a type is nearly always there to insist on a time zone.
        if stored.in_utc or stores_utc(decorator, dialect):
            kind = AWARE_UTC_DATETIME
        else:
            kind = replace(LOCAL_DATETIME, fit=value_checks.in_app_zone)
    elif kind.sql_type is not None and (binds or loads):
        kind = replace(kind, sql_type=None)

    if in_sql:
        bound = decorator.bind_expression(sa.bindparam("value"))
        kind = kind.without(PATTERNS)

        # The database's own encryption, as with pgcrypto, is salted.
        if "crypt" in str(bound).lower():
            kind = kind.without((*EQUALITY, *RANGES))
    elif loads and stored.name in ("text", "base64"):
        kind = kind.without(unusable_operators(decorator, kind, dialect))

    if binds and not (in_sql or stored.converted or kind.opaque):
        if stores_shown_text(decorator, kind, dialect):
            kind = replace(kind, operators=(*dict.fromkeys(kind.operators + PATTERNS),))

    kind = replace(kind, show=kind.show or to_json, assumed=loads and found is None)
    return _with_bind_checks(kind, decorator, dialect)


def kind_for_class(held: Any) -> Kind | None:
    """Return the kind for values of a Python class, if they have a JSON form."""
    if not isinstance(held, type):
        return None

    if issubclass(held, enum.Enum):
        return python_enum(held)

    if dataclasses.is_dataclass(held):
        return _structured(held, partial(msgspec.convert, type=held, strict=False))

    if hasattr(held, "model_validate"):  # pydantic
        kind = _structured(held, held.model_validate)
        return replace(kind, show=lambda row: to_json(row.model_dump(mode="json")))

    for base in held.__mro__:
        if base in BY_CLASS:
            return BY_CLASS[base]

    for classes, parse in _IP_CLASSES:
        if issubclass(held, classes):
            fit = partial(_build, parse)
            return replace(TEXT, python_only=classes, fit=fit, show=str)

    if hasattr(held, "__html__"):  # A lazy translation, for example.
        return replace(TEXT, show=to_json)

    if issubclass(held, bytearray | memoryview):
        return BY_CLASS[bytes]

    if issubclass(held, Mapping):
        return BY_CLASS[dict]

    if held in (set, frozenset, tuple):
        return replace(BY_CLASS[list], python_only=(held,), fit=partial(_collect, held))

    return BY_CLASS[list] if issubclass(held, Sequence | Set) else None


def stated_class(sql_type: Any) -> Any:
    """Return a type's ``python_type``. A decorator must state its own."""
    if type(sql_type).python_type is sa.TypeDecorator.python_type:
        return None

    try:
        return sql_type.python_type
    except NotImplementedError:
        return None


def _candidates(
    decorator: Any, stored: Kind, hint: Any, dialect: sa.Dialect
) -> Iterator[Any]:
    """Yield what the decorator may hold, as a class or a kind, most reliable first."""
    stated = [
        each
        for each in (stated_class(decorator), hint)
        if isinstance(each, type) and each not in (object, Any)
    ]
    yield from filter(kind_for_class, stated)

    if not overrides(decorator, "process_result_value"):
        return

    # As in 'IntEnum(Status)' or 'PydanticType(Settings)'.
    for each in vars(decorator).values():
        if isinstance(each, type) and (kind := kind_for_class(each)) is not None:
            if each in kind.python_only and each not in BY_CLASS:
                yield each

    yield from observed_classes(decorator, stored, dialect)
    yield from stated


def _kind_for_found(found: Any, stored: Kind, loads: bool) -> Kind:
    """Return the kind for a class or kind that was found, or ``stored`` if equal."""
    kind = found if isinstance(found, Kind) else kind_for_class(found)

    if kind is None:
        return replace(stored, python_only=(NotJSON,), opaque=found, sql_type=None)

    if kind is TEXT and stored.name == "uuid":
        return UUID_TEXT

    if kind is TEXT and stored.name in ("enum", "address") and not loads:
        return stored

    if found is list and stored.name.startswith("list of"):
        return stored

    # The stored kind also knows the column's length, precision and time zone.
    is_plain = kind in BY_CLASS.values() and kind.name != JSON.name
    return stored if is_plain and kind.name == stored.name else kind


def _with_bind_checks(kind: Kind, sql_type: Any, dialect: sa.Dialect) -> Kind:
    """Try the type's conversion early, while an error can still name the argument."""
    if not overrides(sql_type, "process_bind_param"):
        return kind

    bind, _ = processors(sql_type, dialect)

    def fit(value: Any) -> Any:
        value = value if kind.fit is None else kind.fit(value)

        try:
            bind(value)
        except ValueError:
            raise ValidationError("Not a valid value.") from None
        except TypeError:
            # Only the type itself knows what a container's items may be.
            if isinstance(value, list | tuple | set | frozenset | dict):
                raise ValidationError("Has an item of the wrong type.") from None
        except Exception:
            pass  # A fault of the type. The statement will fail with it.

        return value

    def check_operand(value: Any) -> None:
        first, second = bind(value), bind(value)

        if isinstance(first, str | bytes) and first != second:
            raise ValidationError("This field is encrypted, and can't be compared.")

    return replace(kind, fit=fit, check_operand=check_operand)


def _structured(held: type, build: Callable[[Any], Any]) -> Kind:
    return replace(BY_CLASS[dict], python_only=(held,), fit=partial(_build, build))


def _build(build: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, NotJSON):
        return value

    try:
        return build(value_checks.storable_json(value))
    except msgspec.ValidationError as e:
        raise ValidationError(f"{e}.") from None
    except ValueError:
        raise ValidationError("Not a valid value.") from None


def _collect(held: type, value: Any) -> Any:
    try:
        return _build(held, value)
    except TypeError:
        raise ValidationError("Must not contain lists or objects.") from None
