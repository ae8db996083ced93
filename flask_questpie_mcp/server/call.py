"""One message being served, the client that sent it, and the error if it fails.

The supervisor and the worker share a :class:`Call`. Its permits are released once both
its work and its response have ended, in either order. A handler's notifications wait in
an :class:`Outbox`, so it never waits for a slow client.

:func:`public_error` decides what a caller is told of an exception. An unexpected one is
logged, and sent as ``internal``. A hidden operation must look like one that doesn't
exist, except to a caller whose token lacks only scopes.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from math import inf, isfinite
from typing import TYPE_CHECKING, Any, NamedTuple

from flask import Request
from werkzeug.exceptions import HTTPException

from ..auth.callers import Unauthenticated, challenge
from ..auth.rules import Access
from ..concurrency import Deadline, Event, Permit, ReleasePermit, Signal, native_lock
from ..config import Settings
from ..context import Context, Identity, Principal, Transport
from ..db.transaction import Guard
from ..errors import (
    STATUS_CODES,
    ConfigurationError,
    ToolError,
    failure,
    logger,
    new_correlation_id,
)
from ..operation import HandOff, Permission, Result, Tool
from ..protocol.errors import INVALID_PARAMS, LEGACY_RESOURCE_NOT_FOUND, RPCError
from ..protocol.messages import (
    LOG_LEVELS,
    InputRequired,
    Message,
    Reply,
    Subscription,
    encode,
    error_reply,
    is_id,
    notification,
    progress_notification,
    response,
)
from ..protocol.revisions import (
    ALL_VERSIONS,
    CAPABILITIES_KEY,
    CLIENT_METHODS,
    HANDLER_METHODS,
    GetHeader,
    adapt_result,
)
from ..release import Phase
from ..schema.values import to_json
from .endpoint import FEATURES, Endpoint, Signer, StreamLimits, ThreadLimits
from .sessions import Session

if TYPE_CHECKING:
    from .elicitation import Questions


#: A reply, or a subscription or questions that keep the request open until then.
Outcome = Reply | Subscription | InputRequired
Handler = Callable[["Call"], Outcome]

#: The claim in which a token of sign-in names its connection.
CONNECTION_ID_CLAIM = "mcp_connection_id"


class Approved(NamedTuple):
    """The approval that a call used, and who gave it. A form's answer has neither."""

    id: str | None = None
    by: str | None = None


class Client:
    """The sender of messages. Each transport has a subclass.

    The server calls these methods without knowing which kind of client it has.
    """

    transport: Transport
    endpoint: Endpoint
    #: Signs the session ids and request state that travel through this client.
    signer: Signer
    versions: tuple[str, ...] = ALL_VERSIONS
    features = FEATURES
    #: Whether it can receive messages ahead of the reply.
    can_stream = False
    #: Whether the server can hold its request open and still serve others.
    can_wait = True
    #: The limits on the server's threads, if its requests hold some of a known number.
    thread_limits: ThreadLimits | None = None
    #: Whether its requests share a store: Redis, or this one process's memory.
    shares_store = True
    #: Whether :meth:`authenticate` knows the caller. If not, the app's login finds it.
    has_credentials = True
    #: Reads an HTTP header. ``None`` on the other transports.
    header: GetHeader | None = None
    #: A legacy client's session. Over HTTP it is looked up for each message.
    session: Session | None = None

    def run(self, call: Call) -> Outcome:
        """Take a call through the app. Runs in the worker."""
        raise NotImplementedError

    def authenticate(self, call: Call) -> Identity:
        """Return the caller. Called in the request, before the app's hooks run."""
        raise NotImplementedError

    def bucket(self, principal: Principal | None, request: Request) -> str:
        """Return the key under which the caller's limits are counted."""
        return f"user:{principal.id}" if principal else f"address:{request.remote_addr}"

    def owner(self, ctx: Context) -> str:
        """Return the key that signed state is bound to. It omits the IP address."""
        id = ctx.principal.id if ctx.principal else ""
        # The prefix differs, so that no user's id can spell another's id and tenant.
        return repr([id, ctx.tenant]) if ctx.tenant else f"{ctx.access_mode}:{id}"

    def authorize(
        self, call: Call, denied_by: str | None, member: Tool | None, phase: Phase
    ) -> HandOff | None:
        """Return what calls an operation's handler, or ``None`` to deny it.

        :param denied_by: Whether its ``rule`` or its ``scopes`` deny it already.
        """
        return _call_directly

    def is_disconnected(self) -> bool:
        return False

    def is_retiring(self) -> bool:
        """Return whether the process that serves this client is waiting to exit."""
        return False

    def stream_limits(self) -> StreamLimits:
        """Return the stream limits. A process's only client needn't share them."""
        process = StreamLimits.resolve(self.endpoint.settings).process
        return StreamLimits(process, process)


class Call:
    """One message being served: its deadline, its permits and its outcome.

    The supervisor and the worker share it, and ``ctx`` holds it. Each field is set by
    the one step that learns it: the supervisor, the Flask request, ``dispatch`` or the
    pipeline. Transports and features only read fields, or call methods.

    :param handler: What to run once the caller is known and the hooks have passed.
    """

    #: See :meth:`identify`.
    context: Context
    bucket: str
    #: Names the call in logs and diagnostics: never text that the caller chose.
    operation: str
    principal: Principal | None = None
    #: The tenant that its URL names, whether or not the caller is in it.
    url_tenant: str | None = None
    #: See :meth:`outlast_request`.
    _has_left_tenant: Callable[[], bool] | None = None
    #: Follows the SQL of its Flask request, and holds its transaction.
    guard: Guard
    #: The lowest level that the client wants logged, or ``None`` for no logs.
    log_level: str | None = None
    outbox: Outbox | None = None
    #: Whether the client withdrew the request, and so expects no reply.
    cancelled = False
    _responding = False
    #: The process permit of the current run, unless it has a reserved one.
    permit: Permit | None = None
    #: Its place among the server's threads, until the response has ended.
    thread: Permit | None = None
    #: The id of its audit record, if one is written before the call runs.
    audit_id: str | None = None
    #: The operation's arguments, once they are normalized.
    arguments: Mapping[str, Any]
    #: Set by a transfer's handler, to be run again once its client is ready.
    has_more = False
    #: Set by a step that had to end the transaction, to begin the Flask request again.
    runs_again = False
    #: The id of the approval whose approver has just been checked.
    checked_approval: str | None = None

    def __init__(
        self,
        client: Client,
        message: Message,
        handler: Handler,
        correlation_id: str | None = None,
    ) -> None:
        self.client = client
        self.message = message
        self.handler = handler
        self.endpoint = client.endpoint
        tools = self.endpoint.catalog.tools
        self.transport = client.transport
        self.request_id = message.request_id
        self._given_id = correlation_id
        #: The method, if it is safe to log. A caller can send any text as one.
        self.method = message.method if message.method in CLIENT_METHODS else "unknown"
        name = message.params.get("name") if self.method == "tools/call" else None
        self.tool = tools.get(name) if isinstance(name, str) else None
        #: Set when there is something for the supervisor to see.
        self.wakeup = Event()
        #: Cancel this to end a subscription or a question, but not running work.
        self.waiting = Signal()
        #: Run in reverse when the work ends, however late. None of them may raise.
        self.cleanups: list[Callable[[], object]] = []
        #: Released once both the work and the response have ended.
        self.permits: list[ReleasePermit] = []
        self._start({})

    @cached_property
    def correlation_id(self) -> str:
        """Made on first use, since most calls never log or fail."""
        made = self._given_id or new_correlation_id()
        # The supervisor and the worker may get here together, and must agree.
        kept: str = vars(self).setdefault("correlation_id", made)
        return kept

    def restart(self, answers: Mapping[str, Any]) -> None:
        """Prepare to run the handler again with answers, under a new deadline."""
        committed = self.signal.may_have_committed
        self._start(answers)
        self.checked_approval = None
        self.signal.may_have_committed = committed

        if self.cancelled:
            self.signal.cancel()

    def resume(self) -> None:
        """Prepare for a transfer's next run, with the permits of its first."""
        if self.cancelled:
            raise failure("cancelled")

        operation = self.operation
        self.restart({})
        self.operation, self.has_more = operation, False
        self.counted = self.has_permit = True

    def _start(self, answers: Mapping[str, Any]) -> None:
        timeout_ms = self.tool and self.tool.operation.timeout_ms
        self.signal = (
            Deadline(timeout_ms / 1000, "this tool's timeout_ms")
            if timeout_ms
            else Deadline(self.endpoint.settings.timeout_ms / 1000)
        )
        self.answers = answers
        #: Called with the call and its result, last in its transaction.
        self.before_commit: list[Callable[[Call, Result], object]] = []
        #: The collection and the key of each row that it wrote.
        self.writes: list[tuple[str, Any]] = []
        self.operation = self.method
        self.counted = self.has_permit = self.succeeded = False
        #: Set once :meth:`confirm` has let it through.
        self.approval: Approved | None = None
        self._work_ended = self.done = False
        #: What the worker returned or raised.
        self.outcome: Outcome | None = None
        self.error: BaseException | None = None
        self._questions: Questions | None = None
        self._progress = -inf

    def identify(self, identity: Identity, bucket: str) -> None:
        """Record who the caller is, and the key that their limits are counted under."""
        self.context = Context(self.endpoint, identity, self)
        self.principal, self.bucket = identity.principal, bucket

    def outlast_request(self) -> None:
        """Keep what :meth:`is_revoked` needs of the request, for a stream or a task."""
        self._has_left_tenant = self.endpoint.callers.watch_tenant(self.context)

    def is_revoked(self) -> bool:
        """Whether the caller's connection has ended, or they have left its tenant."""
        return self.endpoint.callers.is_revoked(self.principal) or bool(
            self._has_left_tenant and self._has_left_tenant()
        )

    def cancel(self) -> None:
        """Stop the call and roll it back."""
        self.cancelled = True
        self.signal.cancel()
        self.waiting.cancel()

    def finish(self) -> None:
        """Release all that the work held, and wake the supervisor."""
        while self.cleanups:
            self.cleanups.pop()()

        # The context refers to the call, and a cycle would wait for the collector.
        vars(self).pop("context", None)
        self._work_ended = True

        if not self._responding:
            self.release_permits()

        self.done = True
        self.wakeup.set()

    def begin_response(self) -> None:
        """Keep the permits until :meth:`end_response`, even if the work ends first."""
        self._responding = True

    def end_response(self) -> None:
        """Record that the reply is written, or never will be."""
        self._responding = False

        if self.thread is not None:
            self.thread()

        if self._work_ended:
            self.release_permits()

    def release_permits(self) -> None:
        # The worker and the transport may both get here. Releasing twice is harmless.
        permits, self.permits = self.permits, []

        for release in reversed(permits):
            release()

    def authorize(
        self,
        access: Access,
        ctx: Context,
        member: Tool | None = None,
        phase: Phase = "call",
    ) -> Permission:
        """Ask the rules, the scopes and the client, which must all allow.

        :param member: The single tool that a shared tool or a batch would run, if this
            is not about the call's own operation.
        :param phase: Whether that member is to be called, or only shown.
        """
        denied_by, rows = access.check(ctx)
        hand_off = self.client.authorize(self, denied_by, member, phase)

        if denied_by == "scopes":
            return Permission(missing_scopes=access.scopes.needed)

        return Permission() if denied_by else Permission(hand_off, rows=rows)

    def encode(self, result: Result) -> bytes:
        """Encode a result as the client's revision needs it."""
        info = self.endpoint.settings.server_info
        return encode(adapt_result(result, self.method, self.message.version, info))

    def reply(self, result: bytes | Result) -> Reply:
        encoded = result if isinstance(result, bytes) else self.encode(result)
        return Reply(response(self.request_id, encoded))

    def fail(self, error: BaseException) -> Reply:
        """Return the reply for an exception, and log it if it is unexpected."""
        settings, id = self.endpoint.settings.at(self.url_tenant), self.correlation_id
        public = public_error(error, settings, self.operation, id)
        committed = self.signal.may_have_committed
        return error_reply(public, self.message, settings, id, committed)

    @property
    def client_capabilities(self) -> Mapping[str, Any]:
        if self.message.modern:
            declared: dict[str, Any] = self.message.meta[CAPABILITIES_KEY]
            return declared

        return self.client.session.capabilities if self.client.session else {}

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        token = self.message.meta.get("progressToken")

        # The specification requires progress to increase with each notification.
        if is_id(token) and isfinite(done) and done > self._progress:
            self._progress = done
            text = None if message is None else to_json(str(message))
            self._notify(progress_notification(token, done, total, text))

    def log(self, level: str, data: Any) -> None:
        if level not in LOG_LEVELS:
            raise ValueError(f"The log level must be one of: {', '.join(LOG_LEVELS)}.")

        lowest = self.log_level

        if lowest and LOG_LEVELS.index(level) >= LOG_LEVELS.index(lowest):
            params = {"level": level, "data": to_json(data)}
            self._notify(notification("notifications/message", params))

    def confirm(self, steps: Sequence[Any] = ()) -> Mapping[int, list[Any]]:
        """Raise unless a person has agreed to these steps, or else to the arguments.

        Return the ids of the rows that were shown for each step with a ``where``.
        """
        approvals = self.endpoint.declared.approvals
        assert approvals is not None
        return approvals.require(self, steps)

    def questions(self) -> Questions:
        if self.method not in HANDLER_METHODS or not self.has_permit:
            raise ConfigurationError(
                "Only the handler of a tool, a prompt or a resource can ask questions."
            )

        if self._questions is None:
            from .elicitation import Questions  # It needs pydantic.

            client, unset = self.client, None

            # An older client's capabilities and answers both need a session.
            if not (self.message.modern or client.session):
                if not client.shares_store:
                    unset = "MCP_STORAGE_URI"
                elif not client.signer.ready:
                    unset = "SECRET_KEY"

            self._questions = Questions(
                self.message, self.client_capabilities, self.answers, unset
            )

        return self._questions

    def _notify(self, encoded: bytes) -> None:
        if not self.client.can_stream or self.signal.cancelled:
            return

        if len(encoded) > self.endpoint.settings.max_output_bytes:
            logger.warning(
                "Dropped a notification over MCP_MAX_OUTPUT_BYTES (correlation id %s).",
                self.correlation_id,
            )
            return

        if self.outbox is None:
            self.outbox = Outbox()

        self.outbox.put(encoded)
        self.wakeup.set()


def _call_directly(handler: Callable[[], Any]) -> Any:
    return handler()


_MAX_BYTES = 1 << 20


class Outbox:
    """A handler never waits for a slow client, and never fills memory either.

    Past a mebibyte, the oldest notifications are dropped.
    """

    def __init__(self) -> None:
        self._messages: deque[bytes] = deque()
        self._size = 0
        self._lock = native_lock()

    def put(self, message: bytes) -> None:
        with self._lock:
            self._messages.append(message)
            self._size += len(message)

            while self._size > _MAX_BYTES and len(self._messages) > 1:
                self._size -= len(self._messages.popleft())

    def drain(self) -> deque[bytes]:
        with self._lock:
            messages, self._messages, self._size = self._messages, deque(), 0

        return messages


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

    settings = settings.at(ctx.tenant)
    text = f"This needs a token with these scopes: {' '.join(denied.scopes)}."

    if settings.sign_in and (id := ctx.principal.claims.get(CONNECTION_ID_CLAIM)):
        page = f"{settings.root_url}{settings.url_path.rstrip('/')}/connections"
        text += f" The user can grant them at {page}?connection={id}"

    return RPCError(
        INVALID_PARAMS,
        text,
        "access_denied",
        status=403,
        headers=[challenge(settings, "insufficient_scope", denied.scopes)],
    )
