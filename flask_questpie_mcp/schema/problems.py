"""The ``invalid_input`` error, as short ``path: message`` lines."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

from ..errors import ToolError, failure
from .coercion import Path
from .values import to_json

MAX_PROBLEMS = 8
_MAX_NAME = 64
MAX_MESSAGE = 400


def input_error(problems: Iterable[tuple[Path, str]]) -> ToolError:
    pairs = list(islice(problems, MAX_PROBLEMS + 1))
    lines = [
        f"{_dotted(path)}: {_cut(message, MAX_MESSAGE)}"
        for path, message in pairs[:MAX_PROBLEMS]
    ]

    if not lines:
        return failure("invalid_input")

    if len(pairs) > MAX_PROBLEMS:
        lines[-1] += " (More problems follow.)"

    return ToolError(to_json("\n".join(lines)), "invalid_input")


def _dotted(path: Path) -> str:
    # An unknown name is the caller's own text, of any length and with any characters.
    names = (_cut(str(name), _MAX_NAME) for name in path)
    return ".".join(n if n.isprintable() else ascii(n) for n in names) or "arguments"


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}..."
