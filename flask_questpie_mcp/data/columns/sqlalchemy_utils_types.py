"""Kinds for the column types of SQLAlchemy-Utils, which is never imported here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import sqlalchemy as sa
from marshmallow import ValidationError, validate

from ...errors import ConfigurationError
from ..db.drivers import MYSQL
from .custom_types import decorator_kind, kind_for_class
from .value_kinds import (
    EQUALITY,
    JSON,
    LOCAL_DATETIME,
    NULL_TESTS,
    PATTERNS,
    RANGES,
    TEXT,
    UTC_DATETIME,
    Kind,
    NotJSON,
    enum_kind,
    list_of,
    python_enum,
)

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
