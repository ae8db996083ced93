"""Arguments that are lists of names, such as ``columns``, ``sort`` and ``with``."""

from __future__ import annotations

from typing import Any

from ..schema.json_values import decode_text
from .input_errors import invalid


def read_names(given: Any, path: str) -> tuple[str, ...]:
    """Read a list of names. Models also send one name, or several with commas."""
    if given is None:
        return ()

    if isinstance(given, str):
        given = decode_text(given) if given.lstrip()[:1] == "[" else given.split(",")

    if not isinstance(given, list | tuple) or not all(
        isinstance(name, str) for name in given
    ):
        raise invalid(path, "Must be a list of names.")

    return tuple(dict.fromkeys(filter(None, map(str.strip, given))))
