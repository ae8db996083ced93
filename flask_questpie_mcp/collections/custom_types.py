"""Choose the kind for a ``TypeDecorator``, the app's own or from SQLAlchemy-Utils.

A type can describe itself with ``mcp_field``. Otherwise :func:`decorator_kind` takes
its Python class from ``python_type``, the attribute's annotation, or what its methods
do to sample values. The samples also show which operators would be wrong on what is
stored, as when it is encrypted, and the kind goes without those.

Only these fixed samples are ever loaded. A caller's input must never reach the
``process_result_value`` of an app's type, which may unpickle or evaluate what it
assumes was stored.

The types of SQLAlchemy-Utils are known by name, and the library is never imported here.
"""

from __future__ import annotations

import copy
import dataclasses
import datetime as dt
import enum
import ipaddress
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import partial
from ipaddress import ip_address, ip_network
from typing import Any
from uuid import UUID

import msgspec
import sqlalchemy as sa
from marshmallow import ValidationError, fields, validate

from ..db.drivers import MYSQL
from ..errors import ConfigurationError
from ..schema.marshmallow.export import export_field
from ..schema.values import to_json
from . import kinds
from .kinds import (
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
    UTC_DATETIME,
    UUID_TEXT,
    Kind,
    NotJSON,
    enum_kind,
    list_of,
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
        fit=kinds.storable_if_text,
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
            kind = replace(LOCAL_DATETIME, fit=kinds.in_app_zone)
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
        return build(kinds.storable_json(value))
    except msgspec.ValidationError as e:
        raise ValidationError(f"{e}.") from None
    except ValueError:
        raise ValidationError("Not a valid value.") from None


def _collect(held: type, value: Any) -> Any:
    try:
        return _build(held, value)
    except TypeError:
        raise ValidationError("Must not contain lists or objects.") from None


_NUMBERS = (1, 2, 9, 10, 11, 20, 99, 100)
_START = dt.datetime(2001, 1, 1, tzinfo=dt.timezone.utc)
#: Ascending values for each kind, to see what a decorator makes of them.
_SAMPLES: dict[str, Sequence[Any]] = {
    "text": [f"sample{n:03}" for n in _NUMBERS],
    "base64": [b"sample%03d" % n for n in _NUMBERS],
    "boolean": [False, True],
    "integer": _NUMBERS,
    "number": [float(n) for n in _NUMBERS],
    "decimal": [Decimal(n) for n in _NUMBERS],
    "datetime": [_START + dt.timedelta(37 * n) for n in _NUMBERS],
    "date": [_START.date() + dt.timedelta(37 * n) for n in _NUMBERS],
    "time": [dt.time(n // 5, n % 5) for n in _NUMBERS],
    "seconds": [dt.timedelta(seconds=n) for n in _NUMBERS],
    "uuid": [UUID(int=n << 120) for n in _NUMBERS],
}
_IP_SAMPLES = (ip_address("192.0.2.1"), ip_network("192.0.2.0/24"))


def observed_classes(
    decorator: Any, stored: Kind, dialect: sa.Dialect
) -> Iterator[Any]:
    """Yield the classes that the decorator returns for sample values."""
    bind, load = processors(decorator, dialect)

    def survives(sample: Any) -> bool:
        try:
            packed = bind(copy.deepcopy(sample))
            loaded = load(packed)
        except Exception:
            return False

        # A value that is merely passed through proves nothing.
        converted = type(packed) is not type(sample)
        return converted and type(loaded) is type(sample) and bool(loaded == sample)

    if stored.name in ("text", "base64"):
        if survives({"a": [1]}):
            yield JSON

        if survives(["a", "b"]) or survives([1, 2]):
            yield list

    own = [{}] if stored.name == JSON.name else _SAMPLES.get(stored.name, ())[:1]

    for sample in own:
        for prepare in (bind, copy.copy):
            with suppress(Exception):
                if (value := load(prepare(copy.copy(sample)))) is not None:
                    yield stored if type(value) is type(sample) else type(value)

    others = [*(samples[-1] for samples in _SAMPLES.values()), *_IP_SAMPLES]
    yield from map(type, filter(survives, others))


def unusable_operators(decorator: Any, kind: Kind, dialect: sa.Dialect) -> set[str]:
    """Return the operators that would be wrong on the stored text, as if encrypted."""
    bind, load = processors(decorator, dialect)

    if (samples := _SAMPLES.get(kind.name)) is None:
        return set()

    try:
        packed = [bind(sample) for sample in samples]
        unusable = set() if sorted(packed) == packed else {*RANGES}

        if bind(samples[0]) != packed[0]:
            return {*EQUALITY, *RANGES, *PATTERNS}

        return (
            unusable if str(packed[0]).lower() == samples[0] else unusable | {*PATTERNS}
        )
    except Exception:
        # It validates its input, or needs a key that only a request has.
        with suppress(Exception):
            if kind.name == "uuid" or str(load(samples[0])).lower() == samples[0]:
                return set()

        return {*RANGES, *PATTERNS}


def stores_shown_text(decorator: Any, kind: Kind, dialect: sa.Dialect) -> bool:
    """Whether patterns can match, as with a UUID that is stored as its usual text."""
    bind, _ = processors(decorator, dialect)

    is_text = isinstance(decorator.impl_instance, sa.String)

    try:
        if kind.name == JSON.name:
            return is_text and bind(["sample"]) == "sample"

        some: Any = kind.python_only[0] if kind.name == "enum" else _SAMPLES[kind.name]
        shown = to_json(sample := next(iter(some)))
        return is_text and isinstance(shown, str) and str(bind(sample)) == shown
    except Exception:
        return False


def stores_utc(decorator: Any, dialect: sa.Dialect) -> bool:
    """Whether the decorator converts datetimes to UTC, or takes no others."""
    bind, _ = processors(decorator, dialect)

    try:
        stored = bind(_START.astimezone(dt.timezone(dt.timedelta(hours=5))))
        return bool(stored.replace(tzinfo=dt.timezone.utc) == _START)
    except Exception:
        return True


def processors(
    decorator: Any, dialect: sa.Dialect
) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """Return the decorator's functions to bind a value and to load one."""

    def processor(name: str) -> Callable[[Any], Any]:
        if not overrides(decorator, name):
            return lambda value: value

        method = getattr(decorator, name)
        return lambda value: method(value, dialect)

    return processor("process_bind_param"), processor("process_result_value")


def overrides(sql_type: Any, method: str) -> bool:
    return isinstance(sql_type, sa.TypeDecorator) and getattr(
        type(sql_type), method
    ) is not getattr(sa.TypeDecorator, method)


#: Types whose objects are shown as they are stored, with an example for callers.
_SHOWN_AS_STORED = {
    "ColorType": "A color, such as #ff8800",
    "CountryType": "A country code, such as DE",
    "CurrencyType": "A currency code, such as EUR",
    "EnrichedDateTimeType": None,
    "EnrichedDateType": None,
    "IPAddressType": "An IP address",
    "LocaleType": "A locale, such as en_US",
    "PhoneNumberType": "A phone number, such as +14155550123",
    "TimezoneType": "A time zone, such as Europe/Paris",
    "URLType": "A URL",
    "WeekDaysType": "Seven of 0 or 1, from Monday",
}
_OTHERS = (
    *("ChoiceType", "EmailType", "JSONType", "PasswordType", "RangeType"),
    *("ScalarListType", "StringEncryptedType"),
)
_ZONE = "Europe/Paris"
_BUGS = (AttributeError, ImportError, NameError, RuntimeError)


def library_name(sql_type: Any) -> str | None:
    """Return the name of the library's type that this one is or extends."""
    for each in type(sql_type).__mro__:
        if each.__module__.startswith("sqlalchemy_utils."):
            if each.__name__ in _SHOWN_AS_STORED or each.__name__ in _OTHERS:
                return each.__name__

    return None


def library_kind(
    sql_type: Any,
    stored: Kind | None,
    hint: Any,
    dialect: sa.Dialect,
    resolve: Callable[[Any], Kind | None],
) -> Kind | None:
    """:param stored: The kind of the type that it decorates."""
    name = library_name(sql_type)

    # The library misreads week days from MySQL, and ranges from current drivers.
    if (
        stored is None
        or name == "RangeType"
        or (name == "WeekDaysType" and dialect.name in MYSQL)
    ):
        return None

    if name == "StringEncryptedType":
        plain = resolve(sql_type.underlying_type)
        return plain and _encrypted(sql_type, plain)

    if name == "EmailType" or _extends_conversions(sql_type):
        return decorator_kind(sql_type, stored, hint, dialect)

    if name == "ChoiceType":
        return _choice(sql_type, stored, dialect)

    if name == "JSONType":
        kind = kind_for_class(hint) if hint in (dict, list) else None
        return replace(kind or JSON, converted=True)

    if name == "ScalarListType":
        return _scalar_list(sql_type)

    if name == "TimezoneType" and sql_type.process_bind_param(_ZONE, dialect) != _ZONE:
        raise ConfigurationError(
            "With this version of python-dateutil, TimezoneType stores a file's path"
            " in place of a zone's name. Use TimezoneType(backend='zoneinfo')."
        )

    # The library stores these in UTC.
    if stored is LOCAL_DATETIME:
        stored = UTC_DATETIME

    if example := _SHOWN_AS_STORED[str(name)]:
        schema = {**stored.json_schema, "description": example}
        stored = replace(stored, json_schema=schema)

    return _shown_as_stored(sql_type, stored, dialect)


def _extends_conversions(sql_type: Any) -> bool:
    """Whether a subclass loads values its own way, unlike the library."""
    return not sql_type.process_result_value.__module__.startswith("sqlalchemy_utils.")


def _shown_as_stored(sql_type: Any, stored: Kind, dialect: sa.Dialect) -> Kind:
    def dump(value: Any) -> Any:
        return sql_type.process_bind_param(value, dialect)

    def load(value: Any) -> Any:
        if isinstance(value, NotJSON) and not isinstance(value, stored.python_only):
            return value

        value = value if stored.fit is None else stored.fit(value)

        try:
            loaded = sql_type.process_result_value(value, dialect)
        except _BUGS:
            raise
        except Exception:  # Each of the libraries behind these types has its own.
            loaded = None

        if loaded is None:
            example = stored.json_schema.get("description")
            raise ValidationError(f"Not valid. {example}." if example else "Not valid.")

        return loaded

    check, show = stored.check, stored.show or str
    return replace(
        stored,
        python_only=(NotJSON,),
        fit=load,
        check=check and (lambda value: check(dump(value))),
        show=lambda value: None if (plain := dump(value)) is None else show(plain),
        sql_type=None,
        converted=True,
    )


def _choice(sql_type: Any, stored: Kind, dialect: sa.Dialect) -> Kind:
    if isinstance(sql_type.choices, type):
        kind = python_enum(sql_type.choices)
    else:
        labels = {code: str(label) for code, label in dict(sql_type.choices).items()}
        is_choice = validate.OneOf(list(labels))
        codes = enum_kind(list(labels.items()), stored.parser)
        kind = _shown_as_stored(sql_type, replace(codes, fit=is_choice), dialect)

    return replace(kind, operators=stored.operators, converted=True)


def _scalar_list(sql_type: Any) -> Kind:
    # A function in place of a class still takes text.
    item = kind_for_class(sql_type.coerce_func) or TEXT
    kind = replace(list_of(item), operators=("eq", "ne", *PATTERNS, *NULL_TESTS))

    def check(values: list[Any]) -> None:
        if any(v in (None, "") or sql_type.separator in str(v) for v in values):
            raise ValidationError(
                f"An item must not be null or empty, or contain {sql_type.separator!r}."
            )

    return replace(kind, check_operand=check, check=check, converted=True)


def _encrypted(sql_type: Any, plain: Kind) -> Kind:
    kind = plain.without((*RANGES, *PATTERNS))

    # Only this engine encrypts equal values alike.
    if type(sql_type.engine).__name__ != "AesEngine":
        kind = kind.without(EQUALITY)

    # The library would encrypt the 'repr' of these, which it can't load again.
    if kind.name in ("decimal", "uuid") and not plain.converted:
        fit = plain.fit or (lambda value: value)
        kind = replace(kind, fit=lambda value: str(fit(value)))

    return replace(kind, sql_type=None, converted=True)
