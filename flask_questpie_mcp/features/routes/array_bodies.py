"""Puts a body that is not an object, such as a list of models, under ``body``."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...schema import adapt
from ...schema.adapter import Adapter
from ...schema.coercion import Coercer, Problem, object_coercer
from ...schema.nodes import Direction, Node


def wrap_non_object(spec: Any, where: str) -> Adapter | None:
    adapter = adapt(spec, where)
    is_object = adapter.describe("load").get("type") == "object"
    return None if is_object else _UnderBody(adapter)


class _UnderBody(Adapter):
    def __init__(self, inner: Adapter) -> None:
        super().__init__(inner.where)
        self._inner = inner

    def describe(self, direction: Direction) -> Node:
        return {
            "type": "object",
            "properties": {"body": self._inner.describe(direction)},
            "required": ["body"],
            "additionalProperties": False,
        }

    def coercer(self) -> Coercer:
        return object_coercer({"body": self._inner.coercer()})

    def validate(self, arguments: dict[str, Any]) -> Iterator[Problem]:
        if "body" not in arguments:
            yield ("body",), "Missing data for required field."
        else:
            for path, message in self._inner.validate(arguments["body"]):
                yield ("body", *path), message
