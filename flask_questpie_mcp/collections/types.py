"""Choose the kind for a SQLAlchemy type, on the database that is in use.

Of a type with ``with_variant``, the variant for the model's database applies, or the
default if the app binds its sessions only during a request. A ``Numeric`` with no
precision holds whole numbers of ten digits on MariaDB, and ten places on SQLite.
"""

from __future__ import annotations

import datetime as dt
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any

import sqlalchemy as sa
from marshmallow import ValidationError, fields, validate
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.ext.compiler import compiles

from ..compat import type_variant
from ..db.drivers import MYSQL
from ..schema.values import MAX_SAFE_INTEGER, decode_text
from . import kinds
from .custom_types import (
    decorator_kind,
    described_kind,
    kind_for_class,
    library_kind,
    library_name,
    stated_class,
)
from .dialects import UTCTimestamp
from .kinds import (
    AWARE_UTC_DATETIME,
    BY_CLASS,
    EQUALITY,
    INTEGER,
    JSON,
    LOCAL_DATETIME,
    NULL_TESTS,
    PASSWORD,
    TEXT,
    UTC_DATETIME,
    UUID_TEXT,
    Kind,
    NotJSON,
    base_type,
    list_of,
    python_enum,
    text_enum,
)

_NO_DIALECT = DefaultDialect()
#: The functions whose result has no more decimal places than their arguments.
_KEEP_PLACES = ("abs", "coalesce", "greatest", "least", "max", "min", "nullif", "sum")


def kind_of(sql_type: Any, hint: Any, dialect: sa.Dialect | None = None) -> Kind | None:
    """Return the kind for a type, or ``None`` if it has no JSON form.

    :param hint: The attribute's annotation. It says what a ``TypeDecorator`` or an
        untyped expression holds in Python, which SQLAlchemy can't tell.
    :param dialect: Selects the type's variant. Without one, the default type applies.
    """
    dialect = dialect or _NO_DIALECT
    default = _kind(sql_type, hint, dialect)
    variant = type_variant(sql_type, dialect)

    if variant is sql_type or (kind := _kind(variant, hint, dialect)) is None:
        return default

    if default is None:
        return replace(kind, sql_type=kind.sql_type or variant)

    if kind.name == default.name:
        # SQLite's integers all have 64 bits. 'Integer' is there for autoincrement.
        wide = dialect.name == "sqlite" and isinstance(sql_type, sa.BigInteger)
        return default if wide else kind

    # Where the column is text by default, its UUID or address can be searched as text.
    if default.name == TEXT.name and kind.name in ("uuid", "address"):
        kind = replace(kind, operators=default.operators)

    return replace(kind, sql_type=kind.sql_type or variant, converted=True)


def on_clock(kind: Kind, in_utc: bool | None) -> Kind:
    """Apply an attribute's ``mcp_utc``, which says what its naive datetimes are in."""
    if in_utc is None or kind not in (LOCAL_DATETIME, AWARE_UTC_DATETIME):
        return kind

    return UTC_DATETIME if in_utc else LOCAL_DATETIME


def with_own_places(sql: Any) -> Any:
    """Give a computed decimal the places that its arithmetic gives it.

    SQLAlchemy types ``rate * hours`` as ``rate``, so results would be rounded to that
    scale. SQLite computes in floats, whose error must go before they are compared.
    """
    is_decimal = isinstance(sql.type, sa.Numeric) and not isinstance(sql.type, sa.Float)

    if isinstance(sql.expression, sa.Column) or not is_decimal:
        return sql

    places = _places(sql.expression)
    rounded = _Rounded(sql, sa.literal_column(str(places)))
    return sa.type_coerce(rounded, sa.Numeric(scale=places))


def declared_places(sql_type: Any) -> int:
    """SQLAlchemy reads ten places of a decimal whose type has no scale."""
    own = base_type(sql_type)
    scale = 0 if isinstance(own, sa.Integer) else getattr(own, "scale", None)
    return 10 if scale is None else max(scale, 0)


def _places(sql: Any) -> int:
    match sql:
        case sa.Null():
            return 0
        case sa.BindParameter(value=Decimal() | float() | int() as value):
            return len(f"{Decimal(str(value + 0)):f}".partition(".")[2])
        case sa.ScalarSelect():
            return _places(sql.element.selected_columns[0])
        case sa.Grouping() | sa.Label() | sa.UnaryExpression():
            return _places(sql.element)
        case sa.TypeCoerce():
            return _places(sql.clause)
        case sa.BinaryExpression(operator=operator.mul):
            return _places(sql.left) + _places(sql.right)
        case sa.BinaryExpression(operator=operator.add | operator.sub):
            return max(_places(sql.left), _places(sql.right))
        case sa.BinaryExpression():
            return declared_places(None)
        case sa.Case():
            results = [*(result for _, result in sql.whens), sql.else_]
            return max(_places(each) for each in results if each is not None)
        case sa.Function() if sql.name.lower() in _KEEP_PLACES:
            return max(map(_places, sql.clauses))

    return declared_places(sql.type)


class _Rounded(sa.FunctionElement[Any]):
    inherit_cache = True


@compiles(_Rounded)
def _compile_rounded(element: _Rounded, compiler: Any, **options: Any) -> str:
    value, places = (compiler.process(each, **options) for each in element.clauses)
    is_sqlite = compiler.dialect.name == "sqlite"
    return f"round({value}, {places})" if is_sqlite else f"({value})"


def _kind(sql_type: Any, hint: Any, dialect: sa.Dialect) -> Kind | None:
    if library_name(sql_type) == "PasswordType":
        return PASSWORD

    if (described := described_kind(sql_type, dialect)) is not None:
        return described

    if base_type(sql_type) is sql_type:  # It decorates no other type.
        return _builtin_kind(sql_type, hint, dialect)

    resolve = partial(kind_of, hint=hint, dialect=dialect)
    stored = resolve(sql_type.load_dialect_impl(dialect))
    stored = stored or resolve(sql_type.impl_instance)

    if library_name(sql_type):
        return library_kind(sql_type, stored, hint, dialect, resolve)

    return stored and decorator_kind(sql_type, stored, hint, dialect)


def _builtin_kind(sql_type: Any, hint: Any, dialect: sa.Dialect) -> Kind | None:
    # Going by this name saves importing the dialects that the app doesn't use.
    name = getattr(sql_type, "__visit_name__", "")

    if isinstance(sql_type, sa.types.NullType):
        if hint is dt.datetime and dialect.name in ("sqlite", *MYSQL):
            return LOCAL_DATETIME

        return kind_for_class(hint) or JSON

    if isinstance(sql_type, sa.JSON):
        return BY_CLASS[hint] if hint in (dict, list) else JSON

    if isinstance(sql_type, sa.Enum):
        members = sql_type.enum_class
        return python_enum(members) if members else text_enum(sql_type.enums)

    if isinstance(sql_type, sa.ARRAY):
        kind = kind_of(sql_type.item_type, None, dialect)

        for _ in range(sql_type.dimensions or 1):
            kind = kind and list_of(kind)

        return kind

    if isinstance(sql_type, sa.Uuid) and not sql_type.as_uuid:
        return UUID_TEXT

    if name == "DOMAIN":
        # An operand need not pass the domain's constraints.
        kind = kind_of(sql_type.data_type, hint, dialect)
        return kind and replace(kind, sql_type=sql_type.data_type)

    if name == "TIMESTAMP" and dialect.name in MYSQL:
        return replace(UTC_DATETIME, sql_type=UTCTimestamp())

    if name in _DIALECT_KINDS:
        return _DIALECT_KINDS[name](sql_type)

    return _scalar_kind(sql_type, dialect)


def _scalar_kind(sql_type: Any, dialect: sa.Dialect) -> Kind | None:
    held = stated_class(sql_type)
    kind, length = BY_CLASS.get(held), getattr(sql_type, "length", None)

    if kind is None:
        return None

    if held is str and length:
        schema = {**kind.json_schema, "maxLength": length}
        return replace(kind, json_schema=schema, check=validate.Length(max=length))

    if held is bytes and length:
        return replace(kind, check=validate.Length(max=length))

    if held is int:
        low, high = kinds.integer_range(sql_type)
        return _integer(low, high if dialect.name in MYSQL else min(high, 2**63 - 1))

    if held in (Decimal, float):
        return replace(kind, check=_digits_check(sql_type, dialect))

    zoned = getattr(sql_type, "timezone", False)

    if held is dt.datetime and not (zoned and dialect.name == "postgresql"):
        return AWARE_UTC_DATETIME if zoned else LOCAL_DATETIME

    # SQLite and MySQL would drop the offset of a time without applying it.
    if held is dt.time and (not zoned or dialect.name in ("sqlite", *MYSQL)):
        kind = replace(kind, fit=kinds.naive_time)

    # marshmallow's own field for a time may drop its offset.
    return replace(kind, converted=True) if held is dt.time and zoned else kind


def _digits_check(sql_type: Any, dialect: sa.Dialect) -> Callable[[Any], None] | None:
    precision, scale = (getattr(sql_type, n, None) for n in ("precision", "scale"))

    # Only MySQL's floats have a scale, which they round to.
    if isinstance(sql_type, sa.Float):
        rounds = scale is not None and dialect.name in MYSQL
        return partial(kinds.digits, precision, scale) if rounds else None

    # There, a NUMERIC without a size is NUMERIC(10, 0).
    if precision is None and dialect.name in MYSQL:
        precision, scale = 10, 0

    def check(value: Any) -> None:
        kinds.digits(precision, scale, value)

        if dialect.name == "sqlite":
            kinds.sqlite_digits(scale, value)

    return check


def _integer(low: int, high: int) -> Kind:
    types = ["integer", "string"] if high > MAX_SAFE_INTEGER else "integer"
    kind = replace(
        INTEGER, json_schema={"type": types}, check=validate.Range(low, high)
    )

    if high < 2**63:
        return kind

    return replace(kind, fit=partial(kinds.within_64_bits, unsigned=True))


def _address(description: str, fit: Callable[[Any], str]) -> Kind:
    schema = {"type": "string", "description": description}
    return Kind("address", schema, fields.String(), (NotJSON,), fit, show=str)


def _bits(sql_type: Any) -> Kind:
    """MySQL's ``BIT`` is a number, and PostgreSQL's a string of ones and zeros."""
    length = sql_type.length

    if not hasattr(sql_type, "varying"):
        return _integer(0, 2 ** (length or 1) - 1)

    size = f"0,{length or ''}" if sql_type.varying else length or 1
    pattern = f"^[01]{{{size}}}$"
    matches = validate.Regexp(
        f"{pattern[:-1]}\\Z",
        error="Must be ones and zeros, as many as the column holds.",
    )
    return Kind(
        "bits",
        {"type": "string", "pattern": pattern},
        fields.String(validate=matches),
        show=str,
        operators=(*EQUALITY, *NULL_TESTS),
        converted=True,
    )


def _set(members: Sequence[str]) -> Kind:
    def join(value: Any) -> str:
        given = value

        if isinstance(value, str):
            is_json = value[:1] == "["
            given = decode_text(value) if is_json else [*filter(None, value.split(","))]

        if not isinstance(given, list | set | frozenset) or any(
            each not in members for each in given
        ):
            raise ValidationError(f"Must be a list of: {', '.join(members)}.")

        # MySQL compares a set as text, with the members in their declared order.
        return ",".join(member for member in members if member in given)

    return replace(
        list_of(text_enum(members)),
        parser=fields.Raw(),
        fit=join,
        check=None,
        operators=TEXT.operators,
        sortable=True,
        converted=True,
    )


_HSTORE = replace(
    JSON,
    name="text by key",
    json_schema={"type": "object", "additionalProperties": {"type": "string"}},
    parser=fields.Dict(fields.String(), fields.String(allow_none=True)),
    converted=True,
)
_DIALECT_KINDS: dict[str, Callable[[Any], Kind]] = {
    "BIT": _bits,
    "CIDR": lambda _: _address("An IP network", kinds.ip_network),
    "HSTORE": lambda _: _HSTORE,
    "INET": lambda _: _address("An IP address", kinds.ip_interface),
    "INET4": lambda _: _address("IPv4", partial(kinds.ip_address, 4)),
    "INET6": lambda _: _address("IPv6", partial(kinds.ip_address, 6)),
    "MACADDR": lambda _: _address("MAC", partial(kinds.mac_address, 6)),
    "MACADDR8": lambda _: _address("EUI-64", partial(kinds.mac_address, 8)),
    "SET": lambda sql_type: _set(sql_type.values),
    "YEAR": lambda _: _integer(1901, 2155),
}
