"""The first look at what a client sent, which is the same on every transport."""

from __future__ import annotations

from ..errors import ToolError, new_correlation_id
from ..protocol.messages import Message, RequestId, RPCError, read_message
from ..protocol.revisions import Headers, settle_revision
from ..settings import Settings
from .replies import Reply, failed


def receive(
    data: bytes | None, settings: Settings, headers: Headers | None = None
) -> tuple[Message, RPCError | None]:
    """As much of the message as can be read, and why it is refused, if it is.

    :param data: ``None`` for an HTTP request that has only headers.
    """
    try:
        message = (
            read_message(data, settings.max_value_nodes)
            if data is not None
            else _unread()
        )
    except RPCError as error:
        return _unread(error.request_id), error

    try:
        settle_revision(message, headers)
    except RPCError as error:
        return message, error

    return message, None


def refuse_at_once(
    error: ToolError, settings: Settings, message: Message | None = None
) -> Reply:
    """The reply to something that never becomes a call."""
    return failed(error, message or _unread(), settings, new_correlation_id())


def _unread(id: RequestId | None = None) -> Message:
    return Message(id, "", {}, {})
