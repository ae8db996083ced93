"""Requests that are held open with nothing running: no permit, and no connection."""

from __future__ import annotations

import random
import secrets
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from time import monotonic, time

from mcp_types import INVALID_REQUEST

from ..cancellation import Signal, watch
from ..concurrency import Event, native_lock
from ..errors import ToolError
from ..protocol.messages import RPCError
from ..store.base import Store
from .limiter import Permits
from .sessions import Session
from .state import State
from .subscriptions import RESOURCES, Subscription
from .supervisor import QUIET_SECONDS
from .turn import Client

_RETRY_SECONDS = 0.2


@contextmanager
def hold_open(streams: Permits, client: Client) -> Iterator[None]:
    if not client.streams:
        raise _no_stream("the client must accept 'text/event-stream'")

    if not client.waits:
        raise _no_stream("this server handles one request at a time")

    release = streams.take()

    if release is None:
        raise ToolError("Too many streams are open (MCP_MAX_STREAMS).", "busy")

    try:
        yield
    finally:
        release()


def _no_stream(why: str) -> RPCError:
    return RPCError(INVALID_REQUEST, f"This needs a stream, and {why}.", "tool_error")


def follow(
    subscription: Subscription,
    state: State,
    recheck: Callable[[Collection[str]], list[str]],
    stop: Signal,
) -> Generator[bytes | None, None, None]:
    """Tell a subscriber of changes until it leaves, or may no longer hear."""
    store, session = state.store, subscription.session
    changes = _Changes(subscription)

    with ExitStack() as stack:
        stack.callback(watch(stop, changes.wakeup.set))

        for topic in subscription.lists:
            stack.callback(store.subscribe(topic, partial(changes.hear_list, topic)))

        stack.callback(store.subscribe(RESOURCES, changes.hear_resource))

        if session is not None:
            stack.callback(store.subscribe(session.key, changes.hear_session))
            changes.reload(partial(state.runtime.sessions.subscriptions, session))
            stack.callback(_take_over(session, store, stop))

        yield None if subscription.id is None else subscription.acknowledgment()
        quiet_until, pause = monotonic() + QUIET_SECONDS, _RETRY_SECONDS

        while not stop.cancelled and (left := subscription.expires - time()) > 0:
            if monotonic() >= quiet_until:
                yield None
                quiet_until = monotonic() + QUIET_SECONDS

            try:
                messages = _due(subscription, changes, state, recheck)
            except ToolError as error:
                if error.code not in ("busy", "timeout"):
                    return

                # At random, so that subscribers woken together don't stay in step.
                stop.wait(min(left, random.uniform(pause / 2, pause)))
                pause = min(2 * pause, QUIET_SECONDS)
            else:
                pause = _RETRY_SECONDS
                yield from messages
                changes.wakeup.wait(min(left, quiet_until - monotonic()))


def _take_over(session: Session, store: Store, stop: Signal) -> Callable[[], None]:
    """End a session's older stream, and this one in its turn.

    The specification lets a message go out on only one, and a client that opens
    another has most likely lost the first.
    """
    topic, claim = f"{session.key}:stream", secrets.token_bytes(12)
    claimed = False

    def hear(message: bytes | None) -> None:
        nonlocal claimed

        # All hear the claims in one order, so of two that race, one stream is left.
        if message == claim:
            claimed = True
        elif claimed and message is not None:
            stop.cancel()

    with ExitStack() as stack:
        stack.callback(store.subscribe(topic, hear))
        store.publish(topic, claim)
        return stack.pop_all().close


def _due(
    subscription: Subscription,
    changes: _Changes,
    state: State,
    recheck: Callable[[Collection[str]], list[str]],
) -> list[bytes]:
    if changes.stale and subscription.session is not None:
        sessions = state.runtime.sessions
        changes.reload(partial(sessions.subscriptions, subscription.session))

    with changes.taken() as (lists, uris):
        if not (lists or uris):
            return []

        readable = recheck(uris)

    return [
        *map(subscription.list_changed, lists),
        *map(subscription.updated, readable),
    ]


class _Changes:
    """What a subscriber has yet to be told.

    Each thing is noted once, however often it changes, so a subscriber that doesn't
    read takes no more memory than one that does.
    """

    def __init__(self, subscription: Subscription) -> None:
        self.wakeup = Event()
        #: Whether the session's subscriptions in the store may differ from these.
        self.stale = False
        self._lock = native_lock()
        self._watched = set(subscription.uris)
        self._lists: set[str] = set()
        self._uris: set[str] = set()

    def hear_list(self, topic: str, message: bytes | None) -> None:
        with self._lock:
            self._lists.add(topic)

        self.wakeup.set()

    def hear_resource(self, message: bytes | None) -> None:
        with self._lock:
            # After a gap, anything may have changed.
            changed = self._watched & (
                self._watched if message is None else {message.decode()}
            )
            self._uris |= changed

        if changed:
            self.wakeup.set()

    def hear_session(self, message: bytes | None) -> None:
        # Watched at once, since its first change may come before the reload.
        with self._lock:
            if message:
                self._watched.add(message.decode())

        self.stale = True
        self.wakeup.set()

    def reload(self, read: Callable[[], set[str]]) -> None:
        with self._lock:
            self.stale, before = False, set(self._watched)

        try:
            current = read()
        except ToolError:
            self.stale = True
            raise

        with self._lock:
            self._watched = (self._watched - before) | current
            self._uris &= self._watched

    @contextmanager
    def taken(self) -> Iterator[tuple[list[str], list[str]]]:
        """The lists and the URIs that changed, which are put back on a failure."""
        with self._lock:
            lists, uris = sorted(self._lists), sorted(self._uris)
            self._lists, self._uris = set(), set()

        try:
            yield lists, uris
        except ToolError:
            with self._lock:
                self._lists.update(lists)
                self._uris.update(uris)

            raise
