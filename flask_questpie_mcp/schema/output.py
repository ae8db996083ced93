"""Dumping a handler's value through its output schema, and checking the result."""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Mapping
from math import inf
from typing import Any

from marshmallow import Schema, fields

from ..errors import ConfigurationError
from .checks import Misfit, compile_check, library_check
from .constraints import Node, types_of
from .export import as_schema, export_schema
from .flat import flat_test
from .lookup import without_methods
from .raw import JSONSchema
from .readers import Reader, array_reader, lazy, object_reader, unchanged
from .sizes import may_be_long, surely_dumps_over
from .structure import Field, is_iso_datetime, is_many, members, plucked, written
from .values import to_json, too_large, too_many


class Output:
    """The result that a tool promises. It takes what :class:`Input` does."""

    def __init__(self, spec: Any, where: str) -> None:
        self._schema: Schema | None = None
        self._finish: Reader | None = None
        self._is_dumped: Callable[[Any], bool] | None = None
        #: The schema, if the size of its dumps is worth counting first.
        self._long: Schema | None = None

        if isinstance(spec, JSONSchema):
            node = spec.schema
            self._check = library_check(node, where)
        else:
            schema = as_schema(spec, where)
            node = export_schema(schema, "dump", where)
            self._check = compile_check(node, where)
            self._finish = _schema_finisher(schema, schema.many)
            self._is_dumped = flat_test(schema)
            self._long = schema if may_be_long(schema) else None
            self._schema = without_methods(schema)

        self._wrapped = node.get("type") != "object"
        self.json_schema = _under_value(node, where) if self._wrapped else node

    def dump(self, value: Any, most: float = inf) -> Any:
        """The value as JSON that fits. One that is not an object is not yet wrapped.

        :param most: How many values a result may have.
        """
        if self._long is not None and surely_dumps_over(most, self._long, value):
            raise too_large(too_many(most))

        is_dumped = self._is_dumped is not None and self._is_dumped(value)

        if self._schema is not None and not is_dumped:
            value = _dump(self._schema, value)

        value = to_json(value, most)

        if self._finish is not None:
            value = self._finish(value, (), [])

        self._check(value)
        return value

    def check(self, value: Any) -> None:
        """Raise unless this JSON fits, whether or not it is already under ``value``."""
        if self._wrapped and isinstance(value, dict) and value.keys() == {"value"}:
            value = value["value"]

        self._check(value)


def _dump(schema: Schema, value: Any) -> Any:
    # marshmallow finds no field on a value of the wrong shape, and dumps empty objects.
    wrong = (Mapping, str) if schema.many else (list, str, int, float)

    if isinstance(value, wrong) and not schema._hooks.get("pre_dump"):
        raise Misfit(f"Must be {'a list' if schema.many else 'an object'}.")

    return schema.dump(value)


def _under_value(node: Node, where: str) -> Node:
    if not types_of(node) or "object" in types_of(node):
        raise ConfigurationError(
            f"{where} must have a 'type' at its root: either 'object', or only others."
        )

    # With an '$id' it is a document of its own, wherever it is put.
    inner = dict(node) if "$id" in node else _rebased(node)
    dialect = {"$schema": inner.pop("$schema")} if "$schema" in inner else {}
    return {
        **dialect,
        "type": "object",
        "properties": {"value": inner},
        "required": ["value"],
    }


def _rebased(node: Any) -> Any:
    """A copy whose references follow it to its new place."""
    if isinstance(node, list):
        return [_rebased(each) for each in node]

    if not isinstance(node, dict):
        return node

    copy = {key: _rebased(each) for key, each in node.items()}
    reference = node.get("$ref")

    if isinstance(reference, str) and reference.split("/")[0] == "#":
        copy["$ref"] = f"#/properties/value{reference[1:]}"

    return copy


def _schema_finisher(schema: Schema, many: bool = False) -> Reader | None:
    """Mends what marshmallow dumps in a form that hosts refuse, if there is any."""
    finishers = {
        member.key: finish
        for member in members(schema, "dump")
        if (finish := _finisher(member.field))
    }

    if not finishers:
        return None

    finish = object_reader(finishers)
    return array_reader(finish) if many else finish


def _finisher(field: Field) -> Reader | None:
    match field:
        case fields.DateTime() if is_iso_datetime(field):
            return lambda value, path, problems: _with_offset(field, value)
        case fields.Boolean():
            # marshmallow 4 passes on the 0 and 1 of SQLite and MariaDB.
            return lambda value, path, problems: (
                bool(value) if value in (0, 1) else value
            )
        case fields.Nested():
            finish = lazy(lambda: _nested_finisher(field) or unchanged)
            return array_reader(finish) if is_many(field) else finish
        case fields.List() if items := _finisher(field.inner):
            return array_reader(items)
        case fields.Tuple():
            positions = [_finisher(each) or unchanged for each in field.tuple_fields]
            return array_reader(unchanged, positions)
        case fields.Mapping() if field.value_field is not None:
            if values := _finisher(field.value_field):
                return object_reader({}, others=values)

    return None


def _nested_finisher(field: fields.Nested) -> Reader | None:
    if isinstance(field, fields.Pluck):
        return _finisher(plucked(field))

    return _schema_finisher(field.schema)


def _with_offset(field: Field, value: Any) -> Any:
    try:
        return written(field, dt.datetime.fromisoformat(value))
    except (TypeError, ValueError):
        return value
