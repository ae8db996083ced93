"""Streams: open requests that run nothing, so hold no call permit or connection."""

from __future__ import annotations

import random
import secrets
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from time import monotonic, time

from ..concurrency import ReleasePermit, Signal, watch
from ..errors import ToolError, failure
from ..protocol.notifications import Subscription
from ..protocol.replies import Reply
from ..protocol.rpc_errors import INVALID_REQUEST, RPCError
from ..store.base import Store
from .call import Call
from .legacy_sessions import Session
from .limits import most_of
from .pending_changes import RESOURCES, PendingChanges
from .pipeline import claim_thread

#: How long a stream may be silent before the client gets a keep-alive.
KEEP_ALIVE_SECONDS = 5.0

_RETRY_SECONDS = 0.2
#: One change can wake a thousand subscribers, which then take turns.
_MAX_RECHECKS = 2

#: Returns the changes that a subscriber may see now. Raises if it has lost access.
Recheck = Callable[[Call, Subscription], Subscription]


@contextmanager
def hold_open(call: Call, kind: str) -> Iterator[None]:
    """Make a call a stream during the block. Raise if it can't be one."""
    if not call.client.can_stream:
        raise _no_stream("the client must accept 'text/event-stream'")

    if not call.client.can_wait:
        raise _no_stream("this server handles one request at a time")

    claim_thread(call)
    call.release_permits()

    with become_stream(call, kind):
        yield


def become_stream(call: Call, kind: str) -> ExitStack:
    """Exchange a call's permits for a stream's, and return those. Or raise ``busy``.

    A principal has a share for each ``kind``, so that a user whose clients have all
    subscribed can still be asked a question. Together they leave some for others.
    """
    permits, limits = call.endpoint.permits, call.client.stream_limits()
    total = max(most_of(limits.process), limits.per_principal + (kind == "questions"))

    with ExitStack() as stack:
        for counted, limit in ((kind, limits.per_principal), ("all purposes", total)):
            if not (own := permits.acquire(f"{counted}:{call.bucket}", limit)):
                raise ToolError(
                    f"You have {limit} streams open for {counted}, which is the limit"
                    " (MCP_MAX_STREAMS_PER_PRINCIPAL). Try again when one has ended.",
                    "busy",
                )

            stack.callback(own)

        if not (shared := permits.acquire("streams", limits.process)):
            raise ToolError(
                f"The server has {limits.process} streams open, which is the limit"
                " (MCP_MAX_STREAMS). Try again later.",
                "busy",
            )

        stack.callback(shared)
        call.release_permits()
        return stack.pop_all()


def wait_for_turn(call: Call, stop: Signal) -> ReleasePermit:
    """Return the permit that a stream needs whenever it uses the database."""
    seconds = call.endpoint.settings.timeout_ms / 1000

    if release := call.endpoint.rechecks.get().acquire(_MAX_RECHECKS, seconds, stop):
        return release

    raise failure("busy")


def _no_stream(why: str) -> RPCError:
    return RPCError(INVALID_REQUEST, f"This needs a stream, and {why}.", "tool_error")


def stream_changes(
    call: Call, subscription: Subscription, recheck: Recheck
) -> Generator[bytes | None, None, Reply]:
    """Yield notifications until the subscriber leaves, expires or loses access."""
    store, stop = call.endpoint.store, call.waiting
    session = call.client.session if subscription.id is None else None
    changes = PendingChanges(subscription)

    with hold_open(call, "subscriptions"), ExitStack() as stack:
        stack.callback(watch(stop, changes.wakeup.set))

        for topic in subscription.lists:
            stack.callback(store.subscribe(topic, partial(changes.on_list, topic)))

        stack.callback(store.subscribe(RESOURCES, changes.on_resource))

        if session is not None:
            stack.callback(store.subscribe(session.key, changes.on_session))
            changes.reload(partial(call.endpoint.sessions.subscriptions, session))
            stack.callback(_replace_older_stream(session, store, stop))

        yield None if subscription.id is None else subscription.acknowledgment()
        keep_alive_at, pause = monotonic() + KEEP_ALIVE_SECONDS, _RETRY_SECONDS

        while not stop.cancelled and (left := subscription.expires - time()) > 0:
            if monotonic() >= keep_alive_at:
                if call.endpoint.callers.is_revoked(call.principal):
                    break

                yield None
                keep_alive_at = monotonic() + KEEP_ALIVE_SECONDS

            try:
                if changes.stale and session is not None:
                    changes.reload(
                        partial(call.endpoint.sessions.subscriptions, session)
                    )

                messages = _notifications(call, subscription, changes, recheck)
            except ToolError as error:
                if error.code not in ("busy", "timeout"):
                    break

                # At random, so that subscribers woken together don't stay in step.
                stop.wait(min(left, random.uniform(pause / 2, pause)))
                pause = min(2 * pause, KEEP_ALIVE_SECONDS)
            else:
                pause = _RETRY_SECONDS
                yield from messages
                changes.wakeup.wait(min(left, keep_alive_at - monotonic()))

    return Reply() if subscription.id is None else call.reply(subscription.meta)


def _notifications(
    call: Call, subscription: Subscription, changes: PendingChanges, recheck: Recheck
) -> list[bytes]:
    with changes.take() as (lists, uris):
        if not (lists or uris):
            return []

        allowed = recheck(call, replace(subscription, lists=lists, uris=uris))

    return [
        *map(subscription.list_changed, allowed.lists),
        *map(subscription.updated, allowed.uris),
    ]


def _replace_older_stream(
    session: Session, store: Store, stop: Signal
) -> Callable[[], None]:
    """End a session's older stream, and this one when a newer one opens.

    The specification lets a message go out on only one stream, and a client that opens
    another has most likely lost the first.
    """
    topic, claim = f"{session.key}:stream", secrets.token_bytes(12)
    claimed = False

    def listener(message: bytes | None) -> None:
        nonlocal claimed

        # Every process gets the claims in one order, so one of two racing streams wins.
        if message == claim:
            claimed = True
        elif claimed and message is not None:
            stop.cancel()

    with ExitStack() as stack:
        stack.callback(store.subscribe(topic, listener))
        store.publish(topic, claim)
        return stack.pop_all().close
