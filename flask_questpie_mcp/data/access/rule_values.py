"""Check that a value in a rule's filter has its column's Python type.

Databases convert a mismatch each in their own way: on MariaDB, ``name = 0`` is true of
nearly every row.
"""

from __future__ import annotations

import datetime as dt
import math
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.orm import Mapper

from ...errors import ToolError
from ..columns.value_kinds import EQUALITY, NULL_TESTS, RANGES, Kind, NotJSON, base_type
from ..input_errors import invalid
from ..mapping.fields import Field, expression_field

#: By the name of a kind. An ``int`` serves for any number, as it does in Python.
_TYPES: dict[str, tuple[type, ...]] = {
    "text": (str,),
    "integer": (int,),
    "boolean": (bool,),
    "number": (float, int),
    "decimal": (Decimal, int),
    "datetime": (dt.datetime,),
    "date": (dt.date,),
    "time": (dt.time,),
    "seconds": (dt.timedelta,),
    "uuid": (UUID,),
    "base64": (bytes,),
}
#: Subclasses whose meaning differs from their base class's.
_DISTINCT = (bool, dt.datetime)
_OPAQUE = Kind("opaque", {}, None, operators=(*EQUALITY, *RANGES, *NULL_TESTS))


def checked_value(
    field: Field, value: Any, path: str, get_dialect: Callable[[], sa.Dialect]
) -> Any:
    """Return the value to bind, or raise ``ToolError``."""
    sql_type = field.sql_type
    stored = base_type(sql_type)

    if isinstance(stored, sa.ARRAY):
        _check_items(value, _stated_types(stored.item_type), path)
        return field.kind.read(list(value), path)

    types = _types_of(field.kind, sql_type)

    if _is_instance(value, types):
        if isinstance(value, float) and not math.isfinite(value):
            raise invalid(path, "Must be a finite number.")

        if field.kind is _OPAQUE:
            return value

        return field.kind.read(_plain(value, field.kind), path)

    if sql_type is not stored and _round_trips(value, sql_type, get_dialect()):
        return value

    raise wrong_type(value, types[0].__name__, path)


def opaque_field(mapper: Mapper[Any], name: str) -> Field:
    """Return a field for a column with no JSON form, which only rules can test."""
    return expression_field(name, getattr(mapper.class_, name), _OPAQUE)


def wrong_type(value: Any, expected: str, path: str) -> ToolError:
    # The value itself may be a secret, so only its type is named.
    return invalid(path, f"Must be {expected}, not {type(value).__name__}.")


@lru_cache(maxsize=1024)
def _types_of(kind: Kind, sql_type: Any) -> tuple[type, ...]:
    stored = base_type(sql_type)

    if isinstance(stored, sa.Uuid) and not stored.as_uuid:
        return (str,)

    # Such a kind takes any object from code, so only its JSON form can be checked.
    if NotJSON in kind.python_only and kind.name not in _TYPES:
        return (int,) if kind.json_schema.get("type") == "integer" else (str,)

    return _TYPES.get(kind.name) or kind.python_only or _stated_types(sql_type)


def _stated_types(sql_type: Any) -> tuple[type, ...]:
    """A type that names no Python type, such as PostgreSQL's ``INET``, takes text."""
    with suppress(NotImplementedError):
        if (stated := sql_type.python_type) is not object:
            return next((t for t in _TYPES.values() if t[0] is stated), (stated,))

    return (str,)


def _is_instance(value: Any, types: tuple[type, ...]) -> bool:
    # Not 'isinstance', which a proxy passes though no driver can bind it.
    own = type(value)

    if own in types:
        return True

    if any(issubclass(own, each) and each not in types for each in _DISTINCT):
        return False

    return issubclass(own, types)


def _check_items(items: Any, types: tuple[type, ...], path: str) -> None:
    if not isinstance(items, list | tuple):
        raise wrong_type(items, "a list", path)

    for item in items:
        if isinstance(item, list | tuple):
            _check_items(item, types, path)
        elif not _is_instance(item, types):
            raise wrong_type(item, f"a list of {types[0].__name__}", path)


def _plain(value: Any, kind: Kind) -> Any:
    """Drivers bind a ``str`` or ``int`` enum by its name, so pass them its value."""
    if isinstance(value, kind.python_only) or isinstance(value, bool):
        return value

    if isinstance(value, str):
        return str.__str__(value)

    return int.__index__(value) if isinstance(value, int) else value


def _round_trips(value: Any, decorator: Any, dialect: sa.Dialect) -> bool:
    """Whether a ``TypeDecorator`` would load the value back as it is.

    That is the only way to learn the Python type of one that doesn't state it.
    """
    try:
        stored = decorator.process_bind_param(value, dialect)
        loaded = decorator.process_result_value(stored, dialect)
        converted = type(stored) is not type(value) or isinstance(value, UUID)
        return converted and type(loaded) is type(value) and bool(loaded == value)
    except Exception:
        return False
