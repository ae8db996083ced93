"""The ``invalid_input`` error, as short ``path: message`` lines."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Any

from ..errors import ToolError, failure, suggest
from .coercion import Path, Problems
from .json_values import to_json

#: marshmallow's words, which every kind of schema uses.
MISSING_FIELD = "Missing data for required field."
UNKNOWN_FIELD = "Unknown field."

MAX_PROBLEMS = 8
_MAX_NAME = 64
_MAX_MESSAGE = 400
#: A shorter value is more likely to be in a message by chance than as a quotation.
_MIN_QUOTE = 4


class InputError(ToolError):
    """``invalid_input``, with its problems, for code that reports them elsewhere."""

    def __init__(self, message: str, problems: Problems) -> None:
        super().__init__(message, "invalid_input")
        self.problems = problems


def input_error(problems: Iterable[tuple[Path, str]]) -> ToolError:
    pairs = list(islice(problems, MAX_PROBLEMS + 1))
    lines = [
        f"{_dotted(path)}: {_cut(message, _MAX_MESSAGE)}"
        for path, message in pairs[:MAX_PROBLEMS]
    ]

    if not lines:
        return failure("invalid_input")

    if len(pairs) > MAX_PROBLEMS:
        lines[-1] += " (More problems follow.)"

    return InputError(to_json("\n".join(lines)), pairs)


def unknown_field(name: object, known: Collection[str]) -> str:
    """Return the message for an unknown name, with a near match if there is one."""
    return f"{UNKNOWN_FIELD}{suggest(name, known)}"


def _dotted(path: Path) -> str:
    # An unknown name is the caller's own text, of any length and with any characters.
    names = (_cut(str(name), _MAX_NAME) for name in path)
    return ".".join(n if n.isprintable() else ascii(n) for n in names) or "arguments"


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}..."


def without_value(message: str, given: Any, rule: object = "") -> str:
    """Take the value out of a message that the app wrote, as with ``{input}``.

    :param rule: Text in its ``repr``, such as a bound or a choice, is not the caller's.
    """
    for text in _texts(given):
        if len(text) >= _MIN_QUOTE and text in message and text not in repr(rule):
            if len(message) > _MAX_MESSAGE:
                return "Invalid value."

            message = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", "...", message)

    return message


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
    elif isinstance(value, str):
        yield from (value, repr(value)[1:-1])
    elif type(value) in (int, float):
        yield str(value)
