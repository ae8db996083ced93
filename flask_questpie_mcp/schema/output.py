"""Dump a handler's value through its output schema, and validate the result."""

from __future__ import annotations

from math import inf
from typing import Any

from ..errors import ConfigurationError
from . import adapt
from .portable_profile import portable_enums
from .schema_nodes import Node, types_of, with_references_under
from .validation import ResultValidator


class Output:
    """A tool's output schema. It takes the same kinds of schema as :class:`.Input`."""

    def __init__(self, spec: Any, where: str) -> None:
        self._adapter = adapter = adapt(spec, where)
        exact = adapter.describe("dump")
        # Hosts assert formats, so it is better to fail here, where the log says why.
        self._validator = ResultValidator(exact, where, formats=not adapter.verbatim)
        self._wrapped = exact.get("type") != "object"
        node = exact if adapter.verbatim else portable_enums(exact)
        #: The JSON Schema to advertise.
        self.json_schema = _under_value(node, where) if self._wrapped else node

    def dump(self, value: Any, max_values: float = inf) -> Any:
        """Return the value as valid JSON. A non-object is not put under ``value``."""
        value = self._adapter.dump(value, max_values)
        self._validator.check(value)
        return value

    def check(self, value: Any) -> None:
        """Raise unless this JSON is valid, whether or not it is under ``value``."""
        if self._wrapped and isinstance(value, dict) and value.keys() == {"value"}:
            value = value["value"]

        self._validator.check(value)


def _under_value(node: Node, where: str) -> Node:
    if not types_of(node) or "object" in types_of(node):
        raise ConfigurationError(
            f"{where} must have a 'type' at its root: either 'object', or only others."
        )

    # With an '$id' it is a document of its own, wherever it is put.
    inner = dict(node) if "$id" in node else with_references_under("value", node)
    dialect = {"$schema": inner.pop("$schema")} if "$schema" in inner else {}
    return {
        **dialect,
        "type": "object",
        "properties": {"value": inner},
        "required": ["value"],
    }
