"""Errors that name the argument at fault."""

from __future__ import annotations

from collections.abc import Collection

from ..errors import ToolError, suggest


def invalid(path: str, message: str) -> ToolError:
    return ToolError(f"{path}: {message}", "invalid_input")


def unknown(noun: str, name: object, known: Collection[str], path: str) -> ToolError:
    """Return the error for an unknown name. It suggests only names in ``known``."""
    hint = suggest(name, known)

    if not hint and 0 < len(known) <= 40:
        hint = f" Use one of: {', '.join(known)}."

    return invalid(path, f"Unknown {noun} {str(name)[:64]!r}.{hint}")
