"""JSON-RPC messages: reading what arrives, and writing what leaves."""

from __future__ import annotations

from codecs import BOM_UTF8
from collections.abc import Sequence
from typing import Any, TypeGuard

import msgspec
from mcp_types import (
    DEFAULT_NEGOTIATED_VERSION,
    INVALID_PARAMS,
    INVALID_REQUEST,
    PARSE_ERROR,
)

from ..errors import ToolError
from ..settings import MAX_MESSAGE_BYTES
from .bulk import outline, surely_exceeds

RequestId = str | int

# The id is echoed, logged and traced, so it must not be a way to carry bulk.
_LONGEST_ID = 1024
_LARGEST_ID = 10**100
#: How many values a message may have besides its arguments and its answers.
_SPARE_VALUES = 5_000

encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode


class RPCError(ToolError):
    """A failure that is a JSON-RPC error, even for ``tools/call``."""

    #: The id of a message that could be read only that far.
    request_id: RequestId | None = None

    def __init__(
        self,
        rpc_code: int,
        message: str,
        code: str = "invalid_input",
        *,
        status: int = 200,
        data: dict[str, Any] | None = None,
        headers: Sequence[tuple[str, str]] = (),
    ) -> None:
        super().__init__(message, code)
        self.rpc_code = rpc_code
        self.status = status
        self.data = data or {}
        self.headers = headers


class Message:
    """A request; a notification, with no ``id``; or a response, with no ``method``.

    A response's ``params`` hold its ``result`` or its ``error``.
    """

    version = DEFAULT_NEGOTIATED_VERSION
    modern = False

    def __init__(
        self,
        id: RequestId | None,
        method: str | None,
        params: dict[str, Any],
        meta: dict[str, Any],
    ) -> None:
        self.id = id
        self.method = method
        self.params = params
        self.meta = meta
        #: The id that a reply must carry. A response's id is not one.
        self.request_id = None if method is None else id
        self.is_request = self.request_id is not None

    def text(self, name: str) -> str:
        """A parameter that must be a string."""
        value = self.params.get(name)

        if not isinstance(value, str):
            raise RPCError(INVALID_PARAMS, f"The parameter {name!r} must be a string.")

        return value


def read_message(data: bytes, max_value_nodes: int) -> Message:
    if len(data) > MAX_MESSAGE_BYTES:
        raise too_large()

    try:
        data = data.removeprefix(BOM_UTF8)
        is_short = len(data) <= _SPARE_VALUES
        body = _decode(data) if is_short else _decode_within(data, max_value_nodes)
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise RPCError(
            PARSE_ERROR,
            "The message is not JSON in UTF-8, or its nesting or a number in it is"
            " beyond what can be read.",
            status=400,
        ) from None

    if not isinstance(body, dict):
        if isinstance(body, list):
            raise _invalid("Batches are not supported. Send one message at a time.")

        raise _invalid("The message must be a JSON-RPC object.")

    id, method, params = body.get("id"), body.get("method"), body.get("params")
    is_response = "method" not in body and ("result" in body or "error" in body)

    if type(id) is float and id.is_integer():  # As some libraries write every number.
        id = int(id)

    if "id" in body and not is_id(id) and not (is_response and id is None):
        raise _invalid("The 'id' must be an integer or a short string.")

    if body.get("jsonrpc") != "2.0":
        raise _invalid('The message must have "jsonrpc": "2.0".', id)

    if is_response:
        return Message(id, None, body, {})

    if not isinstance(method, str):
        raise _invalid("The 'method' must be a string.", id)

    if params is None:
        params = {}
    elif not isinstance(params, dict):
        raise _invalid("The 'params' must be an object.", id)

    meta = params.get("_meta")
    return Message(id, method, params, meta if isinstance(meta, dict) else {})


def _decode_within(data: bytes, max_value_nodes: int) -> Any:
    """Arguments that are far too many stay ``Raw``, for the input budget to refuse."""
    most = 2 * max_value_nodes + _SPARE_VALUES

    if not surely_exceeds(data, most):
        return _decode(data)

    id, arguments = outline(data)
    rest = data.replace(arguments, b"null", 1)

    if surely_exceeds(rest, most) or not surely_exceeds(arguments, max_value_nodes):
        error = too_large(f"{most} values")
        error.request_id = id if is_id(id) else None
        raise error

    body = _decode(rest)
    body["params"]["arguments"] = msgspec.Raw(arguments)
    return body


def is_id(value: object) -> TypeGuard[RequestId]:
    if type(value) is int:
        return abs(value) < _LARGEST_ID

    return isinstance(value, str) and len(value) <= _LONGEST_ID


def too_large(limit: str = f"{MAX_MESSAGE_BYTES} bytes") -> RPCError:
    return RPCError(
        INVALID_REQUEST,
        f"The message is over the limit of {limit}. Send less.",
        "input_too_large",
        status=413,
    )


def response(id: RequestId | None, result: bytes) -> bytes:
    return b'{"jsonrpc":"2.0","id":%b,"result":%b}' % (encode(id), result)


def notification(method: str, params: dict[str, Any]) -> bytes:
    return encode({"jsonrpc": "2.0", "method": method, "params": params})


def _invalid(text: str, id: RequestId | None = None) -> RPCError:
    error = RPCError(INVALID_REQUEST, text, status=400)
    error.request_id = id
    return error
