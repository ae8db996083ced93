"""Writing a JSON column: text that holds JSON, and values that are written back."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...schema.json_values import MAX_SAFE_INTEGER, to_json

_Path = tuple[str | None, ...]


@dataclass(frozen=True)
class JSONText:
    """An object or list that the caller sent as text."""

    text: str
    value: Any


def keep_unchanged(new: Any, stored: Any) -> Any:
    """Return ``new``, with the stored type of each value that was only echoed back.

    A result shows a large integer as a string, and a JavaScript host turns ``1.0``
    into ``1``. Neither should change when another part of the document does.
    """
    leaves = list(_leaves(stored, ()))
    strings = {(path, value) for path, value in leaves if isinstance(value, str)}
    # By path without list positions, since items may have been added or removed.
    large = {
        (path, str(value)): value
        for path, value in leaves
        if type(value) is int and abs(value) > MAX_SAFE_INTEGER
    }

    def restore(value: Any, old: Any, path: _Path) -> Any:
        if type(value) is dict:
            members = old if isinstance(old, dict) else {}
            return {k: restore(v, members.get(k), (*path, k)) for k, v in value.items()}

        if type(value) is list:
            items = dict(enumerate(old)) if isinstance(old, list) else {}
            return [
                restore(v, items.get(i), (*path, None)) for i, v in enumerate(value)
            ]

        if type(old) in (int, float) and type(value) is not bool:
            if value is not None and value == to_json(old):
                return old

        if isinstance(value, str) and (path, value) not in strings:
            return large.get((path, value), value)

        return value

    return restore(new, stored, ())


def _leaves(value: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, (*path, None))
    else:
        yield path, value
