"""Learn what a ``TypeDecorator`` does, by trying its methods on sample values.

Only these fixed samples are ever loaded. A caller's input must never reach
``process_result_value``, which may unpickle or evaluate what it assumes was stored.
"""

from __future__ import annotations

import copy
import datetime as dt
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from ipaddress import ip_address, ip_network
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from ...schema.json_values import to_json
from .value_kinds import (
    EQUALITY,
    JSON,
    PATTERNS,
    RANGES,
    Kind,
)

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
