"""One pass of one message through the app, and the client at its other end."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf, isfinite
from typing import Any, get_args

from mcp_types import (
    CLIENT_CAPABILITIES_META_KEY,
    INVALID_PARAMS,
    LOG_LEVEL_META_KEY,
    LoggingLevel,
)
from mcp_types.methods import INPUT_REQUIRED_METHODS

from ..cancellation import Deadline
from ..context import Answer, Transport
from ..errors import ConfigurationError, ToolError, logger
from ..features.budgets import check_input
from ..features.operation import Arguments, Result
from ..protocol.messages import Message, RPCError, is_id, notification, response
from ..protocol.revisions import Headers, encode_result
from ..schema.values import to_json
from ..settings import Settings
from .call import Call
from .elicitation import Questions
from .replies import Reply, failed, server_info
from .sessions import Session
from .signing import Signer

LOG_LEVELS: tuple[str, ...] = get_args(LoggingLevel)

_STATE_PURPOSE = "request-state.v1"
_STATE_SECONDS = 600


@dataclass(slots=True)
class Client:
    """What a transport knows of the other end."""

    transport: Transport
    signer: Signer
    #: Whether messages can reach the client ahead of the reply.
    streams: bool
    #: Whether two of its requests can meet: in the store, or in this one process.
    meets: bool
    #: Whether the server can hold this request open and still serve others.
    waits: bool = True
    #: ``None`` unless the request came over HTTP.
    headers: Headers | None = None
    #: Tells whether an HTTP client has closed its connection.
    has_gone: Callable[[], bool] | None = None
    #: A legacy client's session. Over HTTP it is found anew for each message.
    session: Session | None = None


class Turn(Call):
    #: The least level that the client wants logged, or ``None`` for no logs.
    log_level: str | None = None
    #: Checks that only one kind of operation needs.
    check_headers: Callable[[Arguments], None] | None = None
    _questions: Questions | None = None
    _progress = -inf

    def __init__(
        self,
        message: Message,
        client: Client,
        settings: Settings,
        correlation_id: str,
        signal: Deadline,
        answers: Mapping[str, Any],
    ) -> None:
        super().__init__(client.transport, message.request_id, correlation_id, signal)
        self.message = message
        self.client = client
        self._settings = settings
        self._answers = answers

    @property
    def owner(self) -> str:
        """Whom signed state is bound to. An anonymous caller's address may change."""
        principal = self.context.principal
        kind = "workload" if self.transport == "workload" else self.context.access_mode
        return f"{kind}:{principal.id if principal else ''}"

    @property
    def client_capabilities(self) -> Mapping[str, Any]:
        if self.message.modern:
            declared: dict[str, Any] = self.message.meta[CLIENT_CAPABILITIES_META_KEY]
            return declared

        return self.client.session.capabilities if self.client.session else {}

    def is_abandoned(self) -> bool:
        # Closing the connection is how a modern client cancels, and only that one.
        has_gone = self.client.has_gone
        return self.message.modern and has_gone is not None and has_gone()

    def vet(self, arguments: Arguments) -> None:
        if self.check_headers is not None:
            self.check_headers(arguments)

        params = self.message.params

        if self.message.modern and (
            "inputResponses" in params or "requestState" in params
        ):
            self._answers = self._read_answers()

    def encode(self, result: Result) -> bytes:
        return encode_result(result, self.message, server_info(self._settings))

    def reply(self, result: bytes | Result) -> Reply:
        encoded = result if isinstance(result, bytes) else self.encode(result)
        return Reply(response(self.request_id, encoded))

    def fail(self, error: ToolError) -> Reply:
        return failed(
            error,
            self.message,
            self._settings,
            self.correlation_id,
            self.signal.may_have_committed,
        )

    def read_log_level(self) -> None:
        level = self.message.meta.get(LOG_LEVEL_META_KEY)
        self.log_level = None if level is None else check_log_level(level)

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        token = self.message.meta.get("progressToken")

        # The specification wants each report to be further on than the last.
        if not (is_id(token) and isfinite(done) and done > self._progress):
            return

        self._progress = done
        params = {"progressToken": token, "progress": _number(done)}

        if total is not None and isfinite(total):
            params["total"] = _number(total)

        if message is not None:
            params["message"] = to_json(str(message))

        self._send("notifications/progress", params)

    def log(self, level: str, data: Any) -> None:
        if level not in LOG_LEVELS:
            raise ValueError(f"The log level must be one of: {', '.join(LOG_LEVELS)}.")

        least = self.log_level

        if least and LOG_LEVELS.index(level) >= LOG_LEVELS.index(least):
            self._send("notifications/message", {"level": level, "data": to_json(data)})

    def ask(self, key: str, message: str, schema: Any) -> Answer:
        return self._ask().ask(key, message, schema)

    def request_input(self, requests: Mapping[str, Any]) -> dict[str, Any]:
        return self._ask().request_input(requests)

    def sign_answers(self, answers: Mapping[str, Any]) -> str:
        return self.client.signer.sign(answers, _STATE_PURPOSE, self._subject())

    def _read_answers(self) -> Mapping[str, Any]:
        params = self.message.params
        fresh, state = params.get("inputResponses"), params.get("requestState")
        earlier = {}

        if not isinstance(fresh, dict | None):
            raise RPCError(INVALID_PARAMS, "'inputResponses' must be an object.")

        if state is not None:
            earlier = self.client.signer.read(
                state, _STATE_PURPOSE, self._subject(), _STATE_SECONDS
            )

        if earlier is None:
            raise RPCError(
                INVALID_PARAMS,
                "'requestState' is not valid for this call, or has expired. Start again"
                " without it.",
            )

        answers = (fresh or {}) | earlier
        check_input(answers, self._settings)
        return answers

    def _subject(self) -> list[Any]:
        """The caller and the call, which signed answers are good for."""
        params = self.message.params
        target = params.get(
            "uri" if self.message.method == "resources/read" else "name"
        )
        return [self.owner, self.message.method, target, params.get("arguments") or {}]

    def _ask(self) -> Questions:
        if self.message.method not in INPUT_REQUIRED_METHODS or not self.has_permit:
            raise ConfigurationError(
                "Only the handler of a tool, a prompt or a resource can ask questions."
            )

        if self._questions is None:
            self._questions = Questions(
                self.message, self.client_capabilities, self._answers
            )

        return self._questions

    def _send(self, method: str, params: dict[str, Any]) -> None:
        if not self.client.streams or self.signal.cancelled:
            return

        encoded = notification(method, params)

        if len(encoded) > self._settings.max_output_bytes:
            logger.warning(
                "Dropped a notification over MCP_MAX_OUTPUT_BYTES (correlation id %s).",
                self.correlation_id,
            )
        else:
            self.notify(encoded)


def check_log_level(level: object) -> str:
    if level not in LOG_LEVELS:
        raise RPCError(
            INVALID_PARAMS, f"The log level must be one of: {', '.join(LOG_LEVELS)}."
        )

    return str(level)


def _number(value: float) -> float:
    """A Decimal or a NumPy number as a JSON one."""
    return value if type(value) is int else float(value)
