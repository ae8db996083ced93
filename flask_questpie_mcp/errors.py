"""The error codes that callers see, and the exceptions that carry them."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher, get_close_matches
from typing import Any


class _EnabledLogger(logging.LoggerAdapter):  # type: ignore[type-arg]
    """Undoes ``disable_existing_loggers``.

    ``fileConfig``, which Alembic calls, and ``dictConfig`` disable every logger that
    already exists. The log is the only record of an ``internal`` error.
    """

    def isEnabledFor(self, level: int) -> bool:
        self.logger.disabled = False
        return super().isEnabledFor(level)


LOGGER_NAME = "flask_questpie_mcp"
logger = _EnabledLogger(logging.getLogger(LOGGER_NAME))

#: The key of a failure's details, in a result's ``_meta`` or an error's ``data``.
ERROR_KEY = "questpie/error"

#: Every public code, with its default message.
DEFAULT_TEXTS = {
    "access_denied": "Access denied.",
    "approval_required": "A person must approve this first.",
    "invalid_input": "The input is not valid.",
    "input_too_large": "The input is too large. Send less.",
    "output_too_large": "The result is too large. Ask for less.",
    "timeout": "The call ran out of time.",
    "cancelled": "The call was cancelled.",
    "busy": "The server is busy. Try again shortly.",
    "not_found": "Not found.",
    "conflict": "The call conflicts with what is stored.",
    "tool_error": "The tool failed.",
    "internal": "Internal error.",
}

#: The error code for each HTTP status, from ``abort()`` or a view's response.
STATUS_CODES = {
    400: "invalid_input",
    401: "access_denied",
    403: "access_denied",
    404: "not_found",
    409: "conflict",
    413: "input_too_large",
    422: "invalid_input",
    429: "busy",
}


class ConfigurationError(RuntimeError):
    """A declaration or a config key is invalid. The message says how to fix it."""


class ToolError(Exception):
    """An expected error. Its message is sent to the caller.

    :param message: Text for the model. It is sent as written.
    :param code: One of the public error codes.
    """

    #: For ``approval_required``, the page where a person decides.
    url: str | None = None

    def __init__(self, message: str, code: str = "tool_error") -> None:
        if code not in DEFAULT_TEXTS:
            raise ValueError(
                f"Unknown error code {code!r}. Use one of: {', '.join(DEFAULT_TEXTS)}."
            )

        super().__init__(message)
        # 'str' alone may return a subclass, such as Markup, which would not encode.
        self.message = str.__str__(str(message))
        self.code = str.__str__(code)


def failure(code: str) -> ToolError:
    """Return the error for a code, with its default message."""
    return ToolError(DEFAULT_TEXTS[code], code)


def new_correlation_id() -> str:
    return os.urandom(16).hex()


def suggest(name: object, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" if the name looks like a typo, or else ``""``.

    Apart from case and punctuation, one character may differ, or two in a long name.
    ``comments_delete`` is similar to ``comments_create``, but is not a typo for it.
    """
    # Matching is quadratic, and the name may come from a caller.
    typed = _letters(str(name)[:100])
    names = {_letters(each): each for each in known}

    for match in get_close_matches(typed, names, cutoff=0.65) if typed else ():
        blocks = SequenceMatcher(None, match, typed).get_matching_blocks()
        length = max(len(match), len(typed))

        if length - sum(block.size for block in blocks) <= (1 if length < 12 else 2):
            return f" Did you mean {str.__str__(names[match])!r}?"

    return ""


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def public_error_code(value: object) -> str | None:
    """Return the public error code of a result or an exception, or ``None``.

    :param value: One of this package's exceptions or the official client's, an
        ``mcp_types`` result or error, or the same as a plain dict.
    """
    if isinstance(value, ToolError):
        return value.code

    value = _member(value, "result") or _member(value, "error") or value

    for name in ("_meta", "meta", "data"):
        code = _member(_member(_member(value, name), ERROR_KEY), "code")

        if isinstance(code, str) and code in DEFAULT_TEXTS:
            return code

    return None


def _member(value: object, name: str) -> Any:
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
