"""Flatten marshmallow's nested error messages into ``(path, message)`` pairs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from marshmallow import Schema, fields
from marshmallow.exceptions import SCHEMA

from ...errors import suggest
from ..coercion import Path
from ..input_problems import without_value
from ..parsers import BAD_DATE, BAD_DATETIME, BAD_NUMBER, BAD_TIME
from .introspection import Field, is_many, members, plucked, time_format
from .one_of_schema import select_variant, type_field, variants

#: marshmallow's own messages, and ours that go on to say what to write.
_EXPLAINED = {
    f"{each.partition('.')[0]}.": each
    for each in (BAD_DATE, BAD_TIME, BAD_DATETIME, BAD_NUMBER)
}


def flatten_messages(
    messages: Any,
    source: Schema | Field | None = None,
    given: Any = None,
    path: Path = (),
) -> Iterator[tuple[Path, str]]:
    """Flatten marshmallow's messages, given the schema and value they are about."""
    if isinstance(messages, list | tuple):
        for each in messages:
            yield from flatten_messages(each, source, given, path)
    elif isinstance(messages, Mapping):
        for key, each in messages.items():
            if key == SCHEMA:
                yield from flatten_messages(each, source, given, path)
            else:
                yield from _within(key, each, source, given, path)
    elif str(messages) in _EXPLAINED and (
        isinstance(source, fields.Number)
        or (hasattr(source, "OBJ_TYPE") and time_format(source) == "iso")
    ):
        yield path, _EXPLAINED[str(messages)]
    else:
        yield path, without_value(str(messages), given, source)


def _within(
    key: Any, messages: Any, source: Any, given: Any, path: Path
) -> Iterator[tuple[Path, str]]:
    here, value, inner = (*path, key), _item(given, key), None

    match source:
        case fields.Pluck() if not isinstance(key, int):
            here, value, inner = path, given, plucked(source)
        case fields.Nested() if isinstance(key, int) and is_many(source):
            inner = source
        case fields.Nested() | Schema():
            schema = source if isinstance(source, Schema) else source.schema
            options = variants(schema)

            if variant := select_variant(options, type_field(schema), given):
                schema = variant
            elif options and key == type_field(schema) and value is not None:
                yield here, f"Must be one of: {', '.join(map(str, options))}."
                return

            known = {member.key: member.field for member in members(schema, "load")}
            inner = known.get(key)

            if inner is None and messages == [schema.error_messages["unknown"]]:
                yield here, f"{messages[0]}{suggest(key, known)}"
                return
        case fields.List():
            inner = source.inner
        case fields.Tuple() if isinstance(key, int):
            inner = source.tuple_fields[key]
        case fields.Mapping() if isinstance(messages, Mapping):
            if messages.keys() <= {"key", "value"}:
                for _, text in flatten_messages(
                    messages.get("key", ()), source.key_field
                ):
                    yield here, f"Not a valid key. {text}"

                messages, inner = messages.get("value", ()), source.value_field

    yield from flatten_messages(messages, inner, value, here)


def _item(given: Any, key: Any) -> Any:
    try:
        return given[key]
    except (LookupError, TypeError):
        return None
