"""One message, from its arrival to the last word on it, on any transport."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Mapping
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from ..cancellation import Deadline, Signal, watch
from ..errors import ToolError, new_correlation_id
from ..protocol.messages import Message
from .diagnostics import Diagnostic, report
from .elicitation import InputRequired
from .flask_request import Action
from .legacy_elicitation import put_to_client
from .methods import Next, method_name
from .pipeline import public_error
from .replies import Reply
from .state import State
from .streams import follow, hold_open
from .subscriptions import Subscription
from .supervisor import supervise
from .tracing import end_span, start_span, within
from .turn import Client, Turn

T = TypeVar("T")

#: Yields messages for the client, and ``None`` where a sign of life is due.
Events = Generator[bytes | None, None, T]

_MAX_ROUNDS = 32


class Exchange:
    """Its transport reads :meth:`events` to the end, even if the client has gone.

    :param enter: Takes a turn through the app, in the worker.
    :param action: What to do there; by default, answer the message.
    """

    #: An exception that the app let through. The reply says only ``internal``.
    crash: Exception | None = None
    cancelled = False
    subscribed = False
    _stop_hearing: Callable[[], None] | None = None

    def __init__(
        self,
        state: State,
        message: Message,
        client: Client,
        enter: Callable[[Turn, Action], Next],
        action: Action | None = None,
    ) -> None:
        self.message = message
        self._state = state
        self._runtime = state.runtime
        self._client = client
        self._enter = enter
        self._action = action or self._runtime.server.answer
        self._method = method_name(message)
        self._correlation_id = new_correlation_id()
        self._turn = self._new_turn({})
        #: Fires when there is no point in waiting for the client any longer.
        self._stop = Signal()

    def cancel(self) -> None:
        """Stop the call, and roll it back."""
        self.cancelled = True
        self._turn.signal.cancel()
        self.stop_waiting()

    def stop_waiting(self) -> None:
        """End a subscription or a question, but let running work finish."""
        self._stop.cancel()

    def finish(self) -> Reply:
        """The reply, for a client that takes nothing ahead of it."""
        return drain(self.events())

    def events(self) -> Events[Reply]:
        message, method, started = self.message, self._method, monotonic()
        self._span = None

        if message.is_request:
            self._span = start_span(method, message.version, message.meta)

        try:
            reply = yield from self._converse()
        except Exception as error:
            self.crash = None if isinstance(error, ToolError) else error
            reply = self._turn.fail(public_error(error, self._turn))
        finally:
            if self._stop_hearing is not None:
                self._stop_hearing()

        sinks = self._state.declared.sinks

        if message.is_request and (sinks or self._span):
            diagnostic = Diagnostic(
                self._correlation_id,
                message.request_id,
                self._client.transport,
                self._turn.operation,
                (monotonic() - started) * 1000,
                reply.outcome,
                reply.code,
            )
            report(diagnostic, sinks)

            if self._span:
                end_span(self._span, method, diagnostic, reply.rpc_code)

        return reply

    def _converse(self) -> Events[Reply]:
        for _ in range(_MAX_ROUNDS):
            next = yield from self._run(self._turn, self._action, self._take_permit())

            if isinstance(next, Reply):
                return next

            with hold_open(self._runtime.streams, self._client):
                if isinstance(next, Subscription):
                    return (yield from self._follow(next))

                yield from self._ask(next)

        raise ToolError(f"The call still lacks answers after {_MAX_ROUNDS} rounds.")

    def _take_permit(self) -> Callable[[], None]:
        release = None

        if self.message.method in (None, "notifications/cancelled"):
            release = self._runtime.reserve.take()

        release = release or self._runtime.permits.take()

        if release is None:
            raise ToolError("The server is busy. Try again shortly.", "busy")

        return release

    def _run(
        self, turn: Turn, action: Action, release: Callable[[], None]
    ) -> Events[Next]:
        turn.cleanups.append(release)
        job = partial(self._enter, turn, action)

        if self._span:
            job = partial(within, self._span, job)

        return supervise(job, turn, inline=self._state.settings.inline)

    def _ask(self, needed: InputRequired) -> Events[None]:
        """Get a legacy client's answers, and make ready the turn that uses them."""
        session, earlier = self._client.session, self._turn
        assert session is not None
        sessions, id = self._runtime.sessions, self.message.id
        assert id is not None

        # Kept to the end, so that no cancellation falls between one turn and the next.
        if self._stop_hearing is None:
            self._stop_hearing = sessions.on_withdrawal(session, id, self.cancel)

        answers = yield from put_to_client(
            needed.requests, session, sessions, self._stop
        )
        self._turn = self._new_turn(needed.answers | answers)
        self._turn.signal.may_have_committed = earlier.signal.may_have_committed

        if self.cancelled:
            self._turn.signal.cancel()

    def _follow(self, subscription: Subscription) -> Events[Reply]:
        self.subscribed = True
        yield from follow(subscription, self._state, self._recheck, self._stop)
        return (
            Reply() if subscription.id is None else self._turn.reply(subscription.tag)
        )

    def _recheck(self, uris: Collection[str]) -> list[str]:
        """The URIs that the caller may read now. Raises if it may hear nothing."""
        seconds = self._state.settings.timeout_ms / 1000
        release = self._runtime.rechecks.get().enter(self._stop, seconds)
        readable: list[str] = []

        def check(turn: Turn) -> Reply:
            readable.extend(self._runtime.server.subscriptions.readable(uris, turn))
            return Reply()

        turn = self._new_turn({})
        forget = watch(self._stop, turn.signal.cancel)

        try:
            reply = drain(self._run(turn, check, release))
        finally:
            forget()

        if isinstance(reply, Reply) and reply.code:
            raise ToolError("The subscription was refused.", reply.code)

        return readable

    def _new_turn(self, answers: Mapping[str, Any]) -> Turn:
        settings, message = self._state.settings, self.message
        name = message.params.get("name") if message.method == "tools/call" else None
        tool = self._runtime.catalog.tools.get(name) if isinstance(name, str) else None
        timeout_ms = (tool and tool.operation.timeout_ms) or settings.timeout_ms
        turn = Turn(
            message,
            self._client,
            settings,
            self._correlation_id,
            Deadline(timeout_ms / 1000),
            answers,
        )
        turn.operation = self._method
        return turn


def drain(events: Events[T]) -> T:
    """Run events to their end, unheard."""
    while True:
        try:
            next(events)
        except StopIteration as end:
            value: T = end.value
            return value
