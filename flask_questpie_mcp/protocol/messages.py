"""Parse the JSON-RPC messages that arrive, and encode the ones that leave."""

from __future__ import annotations

from codecs import BOM_UTF8
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import msgspec

from ..settings import MAX_MESSAGE_BYTES
from .oversized import split_arguments, surely_exceeds
from .revisions import (
    CAPABILITIES_KEY,
    DEFAULT_VERSION,
    MODERN_VERSIONS,
    VERSION_KEY,
    GetHeader,
    check_routing_headers,
    find_version,
)
from .rpc_errors import INVALID_PARAMS, INVALID_REQUEST, PARSE_ERROR, RPCError

RequestId = str | int

# The id is echoed, logged and traced, so it must stay small.
_MAX_ID_LENGTH = 1024
_MAX_ID = 10**100

#: How many values a message may have besides its arguments and its answers.
_EXTRA_VALUES = 5_000

# The hook encodes subclasses of str, and raises TypeError for anything else.
encode = msgspec.json.Encoder(enc_hook=str.__str__).encode
_decode = msgspec.json.Decoder().decode


@dataclass(slots=True, eq=False)
class Message:
    """A request, a notification (no ``id``) or a response (no ``method``).

    A response's ``params`` hold its ``result`` or ``error``.
    """

    id: RequestId | None = None
    method: str | None = ""
    params: dict[str, Any] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)
    #: The message as it arrived, which the app's hooks see as the request body.
    data: bytes = b""
    version: str = DEFAULT_VERSION
    modern: bool = False
    #: Why the message is invalid. The other fields hold what could still be parsed.
    error: RPCError | None = None
    #: The id that a reply must carry. A response's id is not one.
    request_id: RequestId | None = field(init=False)
    is_request: bool = field(init=False)

    def __post_init__(self) -> None:
        self.request_id = None if self.method is None else self.id
        self.is_request = self.request_id is not None

    def text(self, name: str) -> str:
        """Return a parameter that must be a string."""
        value = self.params.get(name)

        if not isinstance(value, str):
            raise RPCError(INVALID_PARAMS, f"The parameter {name!r} must be a string.")

        return value


def parse_message(
    data: bytes | None, max_value_nodes: int, header: GetHeader | None = None
) -> Message:
    """Parse a message and find its revision. A failure is left in ``Message.error``.

    :param data: ``None`` for an HTTP request that has only headers.
    """
    try:
        message = Message() if data is None else _parse(data, max_value_nodes)
    except RPCError as error:
        return Message(error.request_id, data=data or b"", error=error)

    method, is_request = message.method, message.is_request

    try:
        message.version = find_version(method, message.meta, is_request, header)
        message.modern = message.version in MODERN_VERSIONS

        if header and message.modern and is_request:
            check_routing_headers(method or "", message.params, header)
    except RPCError as error:
        message.error = error

    return message


def _parse(data: bytes, max_value_nodes: int) -> Message:
    if len(data) > MAX_MESSAGE_BYTES:
        raise too_large()

    try:
        text = data.removeprefix(BOM_UTF8)
        is_short = len(text) <= _EXTRA_VALUES
        body = _decode(text) if is_short else _decode_long(text, max_value_nodes)
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise RPCError(
            PARSE_ERROR,
            "The message is not JSON in UTF-8, has half of a surrogate pair such as"
            " \\ud83d, or has nesting or a number beyond what can be read.",
            status=400,
        ) from None

    if not isinstance(body, dict):
        if isinstance(body, list):
            raise _invalid("Batches are not supported. Send one message at a time.")

        raise _invalid("The message must be a JSON-RPC object.")

    id, method, params = body.get("id"), body.get("method"), body.get("params")
    is_response = "method" not in body and ("result" in body or "error" in body)

    if type(id) is float and id.is_integer():  # Some libraries write every number so.
        id = int(id)

    if "id" in body and not is_id(id) and not (is_response and id is None):
        raise _invalid("The 'id' must be an integer or a short string.")

    if body.get("jsonrpc") != "2.0":
        raise _invalid('The message must have "jsonrpc": "2.0".', id)

    if is_response:
        return Message(id, None, body, {}, data)

    if not isinstance(method, str):
        raise _invalid("The 'method' must be a string.", id)

    if params is None:
        params = {}
    elif not isinstance(params, dict):
        raise _invalid("The 'params' must be an object.", id)

    meta = params.get("_meta")
    return Message(id, method, params, meta if isinstance(meta, dict) else {}, data)


def _decode_long(data: bytes, max_value_nodes: int) -> Any:
    """Arguments with far too many values stay ``Raw``, which the pipeline refuses."""
    limit = 2 * max_value_nodes + _EXTRA_VALUES

    if not surely_exceeds(data, limit):
        return _decode(data)

    id, arguments = split_arguments(data)
    rest = data.replace(arguments, b"null", 1)

    if surely_exceeds(rest, limit) or not surely_exceeds(arguments, max_value_nodes):
        error = too_large(f"{limit} values")
        error.request_id = id if is_id(id) else None
        raise error

    body = _decode(rest)
    body["params"]["arguments"] = msgspec.Raw(arguments)
    return body


def is_id(value: object) -> TypeGuard[RequestId]:
    if type(value) is int:
        return abs(value) < _MAX_ID

    return isinstance(value, str) and len(value) <= _MAX_ID_LENGTH


def too_large(limit: str = f"{MAX_MESSAGE_BYTES} bytes") -> RPCError:
    return RPCError(
        INVALID_REQUEST,
        f"The message is over the limit of {limit}. Send less.",
        "input_too_large",
        status=413,
    )


def _invalid(text: str, id: RequestId | None = None) -> RPCError:
    error = RPCError(INVALID_REQUEST, text, status=400)
    error.request_id = id
    return error


def response(id: RequestId | None, result: bytes) -> bytes:
    return b'{"jsonrpc":"2.0","id":%b,"result":%b}' % (encode(id), result)


def notification(method: str, params: dict[str, Any]) -> bytes:
    return encode({"jsonrpc": "2.0", "method": method, "params": params})


def modern_request(
    id: RequestId,
    method: str,
    params: dict[str, Any] | None = None,
    capabilities: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Build a request of the newest revision, for a client inside the process."""
    params = params or {}
    meta = {
        VERSION_KEY: MODERN_VERSIONS[-1],
        CAPABILITIES_KEY: capabilities or {},
        **params.get("_meta", {}),
    }
    params = params | {"_meta": meta}
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
