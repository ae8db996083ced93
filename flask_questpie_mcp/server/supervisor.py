"""Run a call in a worker, so that the server's thread can reply at the deadline.

Start at :func:`supervise`. It takes a process permit or answers ``busy``, and starts a
worker: a thread or a greenlet. Then it waits for the worker's outcome, for a
notification to pass on, or for the call's signal. The whole Flask request moves to the
worker, since a handler alone would lose a thread-local session, ``g``, or the single
teardown after its work. What must stay true:

- A worker is never killed. It keeps its permits until it ends, which bounds the number
  of workers. If it ends in time, they are free before its client has the whole reply.
- If the supervisor stops waiting, for any reason, the signal has fired. So the worker
  can't begin a commit that no reply would report.
- The signal fires on time even while the supervisor is stuck writing to its client.
- No call permit is held while the client is awaited. A question ends the run, and a
  subscription is held open here with nothing running.
- Answers and cancellations have reserved permits, so they get through when calls don't.
"""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterator
from contextvars import copy_context
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

from ..concurrency import Event, Job, ReleasePermit, Signal, spawn, switch_to, watch
from ..db.transaction import detach
from ..errors import ToolError, failure, logger
from ..protocol.messages import InputRequired, Reply, Subscription
from . import observability
from .call import Call, Outcome
from .observability import report
from .streams import (
    KEEP_ALIVE_SECONDS,
    ask_legacy_client,
    cancellable_by_client,
    stream_changes,
    wait_for_turn,
)
from .subscriptions import keep_readable

if TYPE_CHECKING:
    from opentelemetry.trace import Span


T = TypeVar("T")

#: Yields messages for the client, and ``None`` when a keep-alive is due.
Events = Generator[bytes | None, None, T]

_MAX_ROUNDS = 32
_POLL_SECONDS = 0.25

#: Permits for answers and cancellations, which must get through when calls don't.
_RESERVED_PERMITS = 4


def supervise(call: Call, permit: ReleasePermit | None = None) -> Events[Reply]:
    """Serve a call: yield what the client gets ahead of the reply, and return that.

    A transport must read this to its end, even if the client has gone.

    :param permit: The call's process permit, if it already has one.
    """
    started, span = monotonic(), None

    # An app that has not imported OpenTelemetry has no tracer.
    if call.message.is_request and "opentelemetry.trace" in sys.modules:
        span = observability.start_span(call)

    try:
        outcome = yield from _run_in_worker(call, permit or _acquire_permit(call), span)

        if isinstance(outcome, InputRequired):
            outcome = yield from _ask_and_rerun(call, outcome, span)

        while call.has_more and isinstance(outcome, Reply) and outcome.code is None:
            yield None
            call.resume()
            outcome = yield from _run_in_worker(call, lambda: None, span)
            assert isinstance(outcome, Reply)

        if isinstance(outcome, Subscription):
            outcome = yield from stream_changes(call, outcome, _recheck)
    except Exception as error:
        outcome = call.fail(error)
        outcome.crash = None if isinstance(error, ToolError) else error

    if call.message.is_request and call.endpoint.declared.sinks:
        report(call, outcome, monotonic() - started)

    if span is not None:
        observability.end_span(span, call, outcome)

    return outcome


def drain(events: Events[T]) -> T:
    """Return the last value of ``events``, for a client that can't be sent the rest."""
    while True:
        try:
            next(events)
        except StopIteration as end:
            value: T = end.value
            return value


def _acquire_permit(call: Call) -> ReleasePermit:
    endpoint, threads = call.endpoint, call.client.thread_limits

    if call.message.method in (None, "notifications/cancelled"):
        if release := endpoint.permits.acquire("reserved", _RESERVED_PERMITS):
            return release

    if threads is not None and call.thread is None:
        call.thread = endpoint.threads.get().acquire(
            threads.process, max_waiting=threads.waiting
        )

        if call.thread is None:
            raise ToolError(
                f"The server is busy: it has threads for {threads.process} calls and"
                " streams at once. Try again in a few seconds.",
                "busy",
            )

    limit = endpoint.concurrency.process
    # A request that waits holds a thread, which only its thread's permit accounts for.
    waiting = threads.process if threads else limit // 2
    call.permit = endpoint.calls.get().acquire(limit, max_waiting=waiting)

    if call.permit is None:
        raise ToolError(
            f"The server is busy: it runs at most {limit} calls at once"
            " (MCP_MAX_CONCURRENCY). Try again in a few seconds.",
            "busy",
        )

    return call.permit


def _run_in_worker(
    call: Call, release: ReleasePermit, span: Span | None = None
) -> Events[Outcome]:
    """Return or raise what the worker does, unless the call's signal fires first."""
    call.permits.append(release)
    job: Job = partial(copy_context().run, _work, call, span)

    try:
        if call.endpoint.settings.inline:
            job()
        elif not switch_to(job):
            call.finish()
            raise failure("busy")

        if not call.done or call.outbox:
            yield from _wait(call)
    finally:
        # If the supervisor was killed, a commit could never be reported.
        if not call.done:
            call.signal.cancel()

    if isinstance(call.error, Exception | KeyboardInterrupt):
        raise call.error

    # 'sys.exit()' in a hook, for example, ends the worker but not the supervisor.
    if call.error is not None or call.outcome is None:
        raise RuntimeError("The request was interrupted.") from call.error

    return call.outcome


def _work(call: Call, span: Span | None) -> None:
    try:
        detach()

        if span is None:
            call.outcome = call.client.run(call)
        else:
            with observability.use_span(span):
                call.outcome = call.client.run(call)
    except BaseException as error:
        call.error = error

        if call.signal.cancelled:  # The supervisor may have replied already.
            logger.exception(
                "A request failed after its call was stopped (correlation id %s).",
                call.correlation_id,
            )
    finally:
        call.finish()


def _wait(call: Call) -> Iterator[bytes | None]:
    """Yield notifications and keep-alives until the worker ends or the signal fires."""
    signal, keep_alive_at = call.signal, monotonic() + KEEP_ALIVE_SECONDS
    watch(signal, call.wakeup.set)
    timer = None

    try:
        while True:
            if not call.done:
                call.wakeup.wait(min(signal.remaining or 0, _POLL_SECONDS))

            # Read before the outbox, so that no notification is left behind.
            done = call.done
            messages = call.outbox.drain() if call.outbox else ()

            if not done:
                # Only a modern client cancels by closing its connection.
                if call.message.modern and call.client.is_disconnected():
                    signal.cancel()

                signal.check()

            if messages or (not done and monotonic() >= keep_alive_at):
                if timer is None and not done:
                    spawn(partial(_enforce_deadline, call, signal, timer := Event()))

                yield from messages or (None,)
                keep_alive_at = monotonic() + KEEP_ALIVE_SECONDS

            if done:
                return
    finally:
        if timer is not None:
            timer.set()


def _enforce_deadline(call: Call, signal: Signal, stop: Event) -> None:
    """Fire the signal on time even if the supervisor is stuck writing to its client."""
    watch(signal, stop.set)

    while signal is call.signal and not call.done:
        if not (remaining := signal.remaining):
            return signal.cancel()

        stop.wait(remaining)


def _ask_and_rerun(
    call: Call, needed: InputRequired, span: Span | None
) -> Events[Reply | Subscription]:
    """Put a handler's questions to a legacy client, and run it again with the answers.

    Nothing runs while the client is awaited, so no permit or connection is held.
    """
    with cancellable_by_client(call):
        for _ in range(_MAX_ROUNDS):
            answers = yield from ask_legacy_client(call, needed.requests)
            call.restart(needed.answers | answers)
            outcome = yield from _run_in_worker(call, _acquire_permit(call), span)

            if not isinstance(outcome, InputRequired):
                return outcome

            needed = outcome

    raise ToolError(f"The call still lacks answers after {_MAX_ROUNDS} rounds.")


def _recheck(call: Call, changes: Subscription) -> Subscription:
    """Run a subscriber's request again, and return the changes that it may see."""
    release = wait_for_turn(call, call.waiting)
    handler = partial(keep_readable, changes)
    check = Call(call.client, call.message, handler, call.correlation_id)
    unwatch = watch(call.waiting, check.signal.cancel)

    try:
        outcome = drain(_run_in_worker(check, release))
    finally:
        unwatch()

    first, now = (each.principal and each.principal.tenant for each in (call, check))

    # A user's only tenant may be another by now.
    if isinstance(outcome, Subscription) and first == now:
        return outcome

    code = outcome.code if isinstance(outcome, Reply) else None
    raise ToolError("The subscription was refused.", code or "access_denied")
