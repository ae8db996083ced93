"""Changes to tools at run time: title, description, and being enabled or removed.

Changes live in the store, one field each, so that racing ones don't undo each other.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from ..context import Context
from ..schema.json_values import encode_text
from ..store.base import Store
from .tools import Tool

#: The topic on which changes to the list of tools are announced, and their record.
TOOLS = "tools"


@dataclass(frozen=True, slots=True)
class Flags:
    """A snapshot of the changes."""

    fields: Mapping[str, str]

    def offers(self, name: str) -> bool:
        if not self.fields:
            return True

        return not (self.fields.get(f"{name}:disabled") or self.removed(name))

    def removed(self, name: str) -> bool:
        return f"{name}:removed" in self.fields

    def select(self, tools: Iterable[Tool]) -> Iterable[Tool]:
        return [t for t in tools if self.offers(t.name)] if self.fields else tools

    def listings(self, tools: Iterable[Tool], ctx: Context) -> list[bytes]:
        return [
            self.listing(tool, ctx)
            if self.fields or tool.definition_for
            else tool.encoded
            for tool in self.select(tools)
        ]

    def listing(self, tool: Tool, ctx: Context) -> bytes:
        """Return the tool as this caller sees it, encoded."""
        overrides = self._overrides(tool.name)

        if tool.definition_for is None and not overrides:
            return tool.encoded

        definition = (
            tool.definition_for(ctx) if tool.definition_for else tool.definition
        )
        return msgspec.json.encode({**definition, **overrides}, enc_hook=encode_text)

    def _overrides(self, name: str) -> dict[str, Any]:
        return {
            key: self.fields[f"{name}:{key}"]
            for key in ("title", "description")
            if f"{name}:{key}" in self.fields
        }


_NONE = Flags({})


class ToolFlags:
    def __init__(self, store: Store, initial: Mapping[str, str]) -> None:
        self._store = store
        self._initial = initial

    def read(self) -> Flags:
        stored = self._store.read(TOOLS)
        return Flags({**self._initial, **stored}) if stored or self._initial else _NONE

    def change(self, fields: Mapping[str, str]) -> None:
        self._store.write(TOOLS, fields)
        self._store.publish(TOOLS, b"")


def flag_fields(name: str, **changes: str) -> dict[str, str]:
    return {f"{name}:{key}": str.__str__(value) for key, value in changes.items()}
