"""Parse the JSON-RPC messages that arrive, and encode the replies and notifications.

:func:`parse_message` leaves a failure in ``Message.error``, beside whatever could still
be read. :func:`error_reply` decides how each failure is sent: as an ``isError`` result
or as a JSON-RPC error.

A message is parsed before its caller is authenticated, so that must be cheap. Two
mebibytes can hold 700,000 empty lists, and building them would block the process for a
second. So the bytes are counted first, and a message with far more values than any
budget allows is refused without building them.

The sender of a message that can't be parsed still needs an answer with its id. The
message may be too long to keep, so :func:`recover_message` scans it a piece at a time.
"""

from __future__ import annotations

import re
from codecs import BOM_UTF8
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import isfinite
from typing import Any, Literal, TypeGuard

import msgspec

from ..config import MAX_MESSAGE_BYTES, Settings
from ..errors import DEFAULT_TEXTS, ERROR_KEY, ToolError, new_correlation_id
from .errors import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    INVALID_REQUEST,
    PARSE_ERROR,
    RPCError,
)
from .revisions import (
    CAPABILITIES_KEY,
    DEFAULT_VERSION,
    MODERN_VERSIONS,
    VERSION_KEY,
    GetHeader,
    adapt_result,
    check_routing_headers,
    find_version,
)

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


MAY_HAVE_COMMITTED = "Some changes may have been committed. Check before you try again."

_CALLER_ERRORS = {"access_denied", "invalid_input", "input_too_large", "not_found"}

# However small the output budget is, the extension's own messages arrive whole.
_MIN_ERROR_BYTES = 4096


@dataclass(slots=True)
class Reply:
    """A response to send. ``body`` is empty if the message needs none."""

    body: bytes = b""
    status: int = 200
    headers: Sequence[tuple[str, str]] = ()
    outcome: Literal["ok", "error", "input_required"] = "ok"
    code: str | None = None
    rpc_code: int | None = None
    #: A failure's ``result`` or ``error`` under that key, before a revision adapts it.
    failure: dict[str, Any] | None = None
    #: The status line, headers and body after the app's response hooks have run.
    http_response: tuple[str, list[tuple[str, str]], bytes] | None = None
    #: An exception that the app let through. The body says only ``internal``.
    crash: Exception | None = None


class InputRequired(BaseException):
    """Stops a handler that needs answers. Its ``except Exception`` can't catch this."""

    def __init__(self, requests: dict[str, Any], answers: dict[str, Any]) -> None:
        self.requests = requests
        #: The answers that the handler has used, and will need again.
        self.answers = answers


def error_reply(
    error: ToolError,
    message: Message,
    settings: Settings,
    correlation_id: str | None = None,
    may_have_committed: bool = False,
) -> Reply:
    """Build the reply for a failure: an ``isError`` result, or a JSON-RPC error."""
    text, details = describe_error(error, settings, correlation_id, may_have_committed)

    if not isinstance(error, RPCError):
        if message.method == "tools/call" and message.is_request:
            result = error_result(text, details)
            info = settings.server_info
            adapted = adapt_result(result, message.method, message.version, info)
            body = response(message.id, encode(adapted))
            return Reply(
                body, outcome="error", code=error.code, failure={"result": result}
            )

        error = _as_rpc_error(error, message)

    data = error.data | {ERROR_KEY: details}
    failure = {"error": {"code": error.rpc_code, "message": text, "data": data}}
    body = encode({"jsonrpc": "2.0", "id": message.request_id, **failure})
    return Reply(
        body, error.status, error.headers, "error", error.code, error.rpc_code, failure
    )


def error_result(text: str, details: dict[str, Any]) -> dict[str, Any]:
    """Return a failure as a tool's result, which the model can read."""
    content = [{"type": "text", "text": text}]
    return {"content": content, "isError": True, "_meta": {ERROR_KEY: details}}


def describe_error(
    error: ToolError,
    settings: Settings,
    correlation_id: str | None,
    may_have_committed: bool,
) -> tuple[str, dict[str, Any]]:
    """Return the text of a failure, and the details that go under ``ERROR_KEY``."""
    correlation_id = correlation_id or new_correlation_id()
    details: dict[str, Any] = {"code": error.code, "correlationId": correlation_id}
    limit = max(settings.max_output_bytes, _MIN_ERROR_BYTES)
    text = error.message.encode(errors="replace")[:limit].decode(errors="ignore")

    if error.code == "internal":
        text = f"{DEFAULT_TEXTS['internal']} The correlation id is {correlation_id}."

    # The message was too large to tell which tool it was for.
    if settings.uploads and isinstance(error, RPCError) and error.status == 413:
        text += " A large file goes by the link that mcp_upload gives."

    if error.url is not None:
        details["url"] = error.url

    if may_have_committed:
        details["mayHaveCommitted"] = True
        text += "" if text.endswith((".", "!", "?", "…")) else "."
        text += f" {MAY_HAVE_COMMITTED}"

    return text, details


def _as_rpc_error(error: ToolError, message: Message) -> RPCError:
    rpc_code, status = (
        (INVALID_PARAMS, 400) if error.code in _CALLER_ERRORS else (INTERNAL_ERROR, 503)
    )
    # Only a request has a reply to carry its failure. The rest have just the status.
    status = 200 if message.is_request else status
    return RPCError(rpc_code, error.message, error.code, status=status)


LOG_LEVELS = (
    "debug",
    "info",
    "notice",
    "warning",
    "error",
    "critical",
    "alert",
    "emergency",
)

#: The key in ``subscriptions/listen`` that asks for changes to each list.
LIST_FILTERS = {"tools": "toolsListChanged", "prompts": "promptsListChanged"}

_SUBSCRIPTION_KEY = "io.modelcontextprotocol/subscriptionId"


def check_log_level(level: object) -> str:
    if level not in LOG_LEVELS:
        raise RPCError(
            INVALID_PARAMS, f"The log level must be one of: {', '.join(LOG_LEVELS)}."
        )

    return str(level)


def progress_notification(
    token: RequestId, done: float, total: float | None, message: str | None
) -> bytes:
    params = {"progressToken": token, "progress": _number(done)}

    if total is not None and isfinite(total):
        params["total"] = _number(total)

    if message is not None:
        params["message"] = message

    return notification("notifications/progress", params)


def _number(value: float) -> float:
    """Convert a Decimal or a NumPy number to a JSON one."""
    return value if type(value) is int else float(value)


@dataclass(frozen=True)
class Subscription:
    """The changes that a client gets on a stream, in place of a reply."""

    #: The request that opened it, or ``None`` for a legacy session's stream.
    id: RequestId | None
    lists: Collection[str]
    uris: Collection[str]
    #: When the caller's token expires, in seconds since the epoch.
    expires: float

    @property
    def meta(self) -> dict[str, Any]:
        """Return the ``_meta`` that marks a message as part of this subscription."""
        return {} if self.id is None else {"_meta": {_SUBSCRIPTION_KEY: self.id}}

    def acknowledgment(self) -> bytes:
        agreed: dict[str, Any] = {LIST_FILTERS[name]: True for name in self.lists}

        if self.uris:
            agreed["resourceSubscriptions"] = list(self.uris)

        return self._encode("subscriptions/acknowledged", {"notifications": agreed})

    def list_changed(self, name: str) -> bytes:
        return self._encode(f"{name}/list_changed", {})

    def updated(self, uri: str) -> bytes:
        return self._encode("resources/updated", {"uri": uri})

    def _encode(self, method: str, params: dict[str, Any]) -> bytes:
        return notification(f"notifications/{method}", params | self.meta)


#: Enough for the longest valid id, with every character escaped.
_MAX_MEMBER_BYTES = 16_384

_TOKEN = re.compile(rb'[^"\\,{}\[\]]+|.', re.DOTALL)
_RESPONSE_MEMBER = re.compile(rb'\s*"(result|error)"\s*:')


class _IdMember(msgspec.Struct):
    id: str | int | float


def recover_message(pieces: Iterable[bytes], error: RPCError) -> Message:
    """Return a request with ``error`` set, or an error response from the client."""
    id, is_response = None, False

    for member in _members(pieces):
        is_response = is_response or bool(_RESPONSE_MEMBER.match(member))

        with suppress(ValueError, msgspec.DecodeError, RecursionError):
            id = msgspec.json.decode(b"{%b}" % member, type=_IdMember).id

    if isinstance(id, float) and id.is_integer():
        id = int(id)

    if not is_id(id):
        return Message(error=error)

    return Message(id, None) if is_response else Message(id, error=error)


def _members(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the start of each member of the outermost object."""
    member, depth, in_string, escaped = b"", 0, False, False

    for piece in pieces:
        for match in _TOKEN.finditer(piece):
            token = match[0]

            if escaped:
                escaped = False
            elif in_string:
                escaped, in_string = token == b"\\", token != b'"'
            elif token == b'"':
                in_string = True
            elif depth == 1 and token in (b",", b"}"):
                yield member
                member = b""
                depth -= token == b"}"
                continue
            elif token in (b"{", b"["):
                depth += 1

                if depth == 1:
                    continue
            elif token in (b"}", b"]"):
                depth -= 1

            if depth > 0 and len(member) < _MAX_MEMBER_BYTES:
                member += token


_ABSENT = msgspec.Raw(b"null")


class _Params(msgspec.Struct):
    arguments: msgspec.Raw = _ABSENT


class _Envelope(msgspec.Struct):
    id: str | int | None = None
    params: _Params | None = None


_decode_envelope = msgspec.json.Decoder(_Envelope).decode


def split_arguments(data: bytes) -> tuple[str | int | None, bytes]:
    """Return a message's id and its undecoded arguments. Raise if it isn't JSON."""
    try:
        envelope = _decode_envelope(data)
    except msgspec.ValidationError:
        return None, bytes(_ABSENT)

    return envelope.id, bytes((envelope.params or _Params()).arguments)


def surely_exceeds(data: bytes, values: int) -> bool:
    """Return whether JSON exceeds this many values. If not, it has at most double."""
    if len(data) <= values:
        return False

    # A flood of values is dense, so its start is usually enough to tell.
    start = data[: 16 * values]
    return _exceeds(start, values) or (start != data and _exceeds(data, values))


def _exceeds(data: bytes, values: int) -> bool:
    if _min_value_count(data) <= values:
        return False

    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")

    # A value has at most two strings: its key and itself.
    if unescaped.count(b'"') > 4 * values:
        return True

    # Punctuation inside strings doesn't count.
    return _min_value_count(b"".join(unescaped.split(b'"')[::2])) > values


def _min_value_count(data: bytes) -> int:
    return max(data.count(b","), data.count(b"[") + data.count(b"{"))
