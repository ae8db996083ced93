"""Coerce and load one value by a marshmallow field, outside any schema."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from marshmallow import ValidationError

from ..coercion import Problems
from ..input_problems import input_error
from .error_messages import flatten_messages
from .field_coercers import field_coercer
from .introspection import Field

# Filters load many values with the same few fields.
_cached_coercer = lru_cache(maxsize=1024)(field_coercer)


def normalize_field(field: Field, value: Any) -> Any:
    return _cached_coercer(field)(value, (), [])


def load_field(field: Field, value: Any, path: str) -> Any:
    """Coerce and load one value. Errors are reported at ``path``."""
    problems: Problems = []
    value = _cached_coercer(field)(value, (path,), problems)

    if problems:
        raise input_error(problems)

    try:
        return field.deserialize(value)
    except ValidationError as e:
        found = flatten_messages(e.messages, field, value, (path,))
        raise input_error(found) from None
