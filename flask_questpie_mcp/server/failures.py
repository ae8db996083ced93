"""Turns exceptions into public errors. A hidden operation must look nonexistent."""

from __future__ import annotations

from werkzeug.exceptions import HTTPException

from ..auth.callers import Unauthenticated
from ..auth.oauth_discovery import challenge
from ..context import Context
from ..errors import STATUS_CODES, ToolError, failure, logger
from ..protocol.messages import Message
from ..protocol.rpc_errors import INVALID_PARAMS, LEGACY_RESOURCE_NOT_FOUND, RPCError
from ..settings import Settings

MAX_URI_LENGTH = 2048


class Denied(ToolError):
    """The caller may not use an operation. ``scopes`` is set if only they deny it."""

    def __init__(self, scopes: tuple[str, ...] = ()) -> None:
        super().__init__("Access denied.", "access_denied")
        self.scopes = scopes


class Unknown(RPCError):
    """A tool, a prompt or a resource is missing, or hidden from this caller."""


def public_error(
    error: BaseException, settings: Settings, operation: str, correlation_id: str
) -> ToolError:
    """Return the error that the caller sees. Log an unexpected exception."""
    if isinstance(error, Unauthenticated):
        reason = "invalid_token" if error.bad_token else None
        header = challenge(settings, reason, error.scopes)
        return RPCError(
            INVALID_PARAMS, error.message, error.code, status=401, headers=[header]
        )

    if isinstance(error, ToolError) and error.code != "internal":
        return error

    if isinstance(error, HTTPException) and error.code in STATUS_CODES:
        return failure(STATUS_CODES[error.code])

    logger.error(
        "%s failed (correlation id %s).", operation, correlation_id, exc_info=error
    )
    return failure("internal")


def error_code(error: BaseException) -> str:
    """Return the public code of an exception."""
    if isinstance(error, HTTPException):
        return STATUS_CODES.get(error.code or 0, "internal")

    return error.code if isinstance(error, ToolError) else "internal"


def unknown(kind: str) -> RPCError:
    """Return the error for a tool or a prompt that is missing or hidden."""
    return Unknown(
        INVALID_PARAMS, f"The {kind} is unknown, or not open to you.", "access_denied"
    )


def unknown_resource(uri: str, message: Message) -> RPCError:
    return Unknown(
        INVALID_PARAMS if message.modern else LEGACY_RESOURCE_NOT_FOUND,
        "The resource is unknown, or not open to you.",
        "not_found",
        data={"uri": uri[:MAX_URI_LENGTH]},
    )


def scope_challenge(
    denied: Denied, ctx: Context, settings: Settings
) -> RPCError | None:
    """Return the 403 for a caller whose token only needs more scopes.

    This reveals that the operation exists, on purpose: the client has no other way to
    learn which scopes to ask for.
    """
    if not denied.scopes or ctx.transport != "http" or ctx.principal is None:
        return None

    return RPCError(
        INVALID_PARAMS,
        f"This needs a token with these scopes: {' '.join(denied.scopes)}.",
        "access_denied",
        status=403,
        headers=[challenge(settings, "insufficient_scope", denied.scopes)],
    )
