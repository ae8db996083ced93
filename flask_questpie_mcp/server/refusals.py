"""How a denial reads. What is hidden must look exactly like what does not exist."""

from __future__ import annotations

from mcp_types import INVALID_PARAMS

from ..auth.challenge import challenge
from ..protocol.messages import RPCError
from ..settings import Settings
from .turn import Turn

_LEGACY_RESOURCE_NOT_FOUND = -32002
_LONGEST_ECHO = 2048


def unknown(kind: str) -> RPCError:
    """For a tool or a prompt."""
    return RPCError(
        INVALID_PARAMS, f"The {kind} is unknown, or not open to you.", "access_denied"
    )


def unknown_resource(uri: str, turn: Turn) -> RPCError:
    return RPCError(
        INVALID_PARAMS if turn.message.modern else _LEGACY_RESOURCE_NOT_FOUND,
        "The resource is unknown, or not open to you.",
        "not_found",
        data={"uri": uri[:_LONGEST_ECHO]},
    )


def step_up(scopes: tuple[str, ...], turn: Turn, settings: Settings) -> RPCError | None:
    """The challenge for a caller whom a token with more scopes would get through.

    This reveals that the thing exists, on purpose: the client has no other way to learn
    which scopes to ask for.
    """
    if not scopes or turn.transport != "http" or turn.context.principal is None:
        return None

    return RPCError(
        INVALID_PARAMS,
        f"This needs a token with these scopes: {' '.join(scopes)}.",
        "access_denied",
        status=403,
        headers=[challenge(settings, "insufficient_scope", scopes)],
    )
