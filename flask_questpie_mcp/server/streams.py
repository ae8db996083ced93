"""Hold a request open while it only waits: for changes, an answer or a task.

Such a *stream* runs nothing, so it holds no call permit or database connection, and has
limits of its own. :func:`stream_changes` serves a subscriber. What must stay true:

- Access is checked when a change is sent, and not only on subscribing. The subscriber's
  request runs again for that. One change can wake a thousand, so they take turns.
- A stream ends when its token expires or its connection is revoked.
- A subscriber that doesn't read takes no more memory than one that does, since each
  list or URI is recorded once, however often it changes.
- If the store may have lost messages, all that a subscriber watches counts as changed.

:func:`ask_legacy_client` waits for an answer, which comes in a request of its own. That
may reach any worker, so the answer comes back through the store.
"""

from __future__ import annotations

import random
import secrets
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from time import monotonic, time
from typing import Any

import msgspec

from ..concurrency import Event, ReleasePermit, Signal, native_lock, watch
from ..db.tables import digest
from ..errors import ToolError, failure
from ..protocol.errors import INVALID_REQUEST, RPCError
from ..protocol.messages import Reply, Subscription, encode
from ..store.memory import Store
from .call import Call
from .endpoint import most_of
from .pipeline import claim_thread
from .sessions import QUESTION_SECONDS, Session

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
        raise _no_stream(call, "the client must accept 'text/event-stream'")

    if not call.client.can_wait:
        raise _no_stream(call, "this server handles one request at a time")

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


def _is_revoked(call: Call) -> bool:
    """Check in turn, or else at the next keep-alive. Nothing is sent unchecked."""
    turns = call.endpoint.rechecks.get()

    # Not for long, since the stream can't see an answer meanwhile.
    if not (release := turns.acquire(_MAX_RECHECKS, KEEP_ALIVE_SECONDS / 5)):
        return False

    try:
        return call.is_revoked()
    finally:
        release()


def _no_stream(call: Call, why: str) -> ToolError:
    text = f"This needs a stream, and {why}."

    if call.method == "tools/call":  # A result, so that it reaches the model.
        return ToolError(text)

    return RPCError(INVALID_REQUEST, text, "tool_error")


def stream_changes(
    call: Call, subscription: Subscription, recheck: Recheck
) -> Generator[bytes | None, None, Reply]:
    """Yield notifications until the subscriber leaves, expires or loses access."""
    store, stop = call.endpoint.store, call.waiting
    session = call.client.session if subscription.id is None else None
    changes = PendingChanges(subscription)

    with hold_open(call, "subscriptions"), ExitStack() as stack:
        stack.callback(watch(stop, changes.wakeup.set))

        for tenant in {None, call.principal.tenant if call.principal else None}:
            for name in subscription.lists:
                on_list = partial(changes.on_list, name)
                stack.callback(store.subscribe(topic_of(name, tenant), on_list))

            topic = topic_of(RESOURCES, tenant)
            stack.callback(store.subscribe(topic, changes.on_resource))

        if session is not None:
            stack.callback(store.subscribe(session.key, changes.on_session))
            changes.reload(partial(call.endpoint.sessions.subscriptions, session))
            stack.callback(_replace_older_stream(session, store, stop))

        yield None if subscription.id is None else subscription.acknowledgment()
        keep_alive_at, pause = monotonic() + KEEP_ALIVE_SECONDS, _RETRY_SECONDS

        while not stop.cancelled and (left := subscription.expires - time()) > 0:
            if monotonic() >= keep_alive_at:
                if _is_revoked(call):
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


#: Topics. A message on the second is the URI of the resource that changed.
PROMPTS = "prompts"
RESOURCES = "resources"


def topic_of(name: str, tenant: str | None) -> str:
    """Return the topic that one tenant's subscribers hear, or that all do."""
    return name if tenant is None else f"{name}:{digest(tenant)}"


class PendingChanges:
    """The changes that a subscriber has not been sent yet, each recorded once."""

    def __init__(self, subscription: Subscription) -> None:
        self.wakeup = Event()
        #: Whether the session's subscriptions in the store may differ from these.
        self.stale = False
        self._lock = native_lock()
        self._watched = set(subscription.uris)
        self._lists: set[str] = set()
        self._uris: set[str] = set()

    def on_list(self, topic: str, message: bytes | None) -> None:
        with self._lock:
            self._lists.add(topic)

        self.wakeup.set()

    def on_resource(self, message: bytes | None) -> None:
        with self._lock:
            # After a gap, anything may have changed.
            changed = self._watched & (
                self._watched if message is None else {message.decode()}
            )
            self._uris |= changed

        if changed:
            self.wakeup.set()

    def on_session(self, message: bytes | None) -> None:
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
    def take(self) -> Iterator[tuple[list[str], list[str]]]:
        """Take the lists and URIs that changed. They are put back on a failure."""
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


@contextmanager
def cancellable_by_client(call: Call) -> Iterator[None]:
    """Cancel the call if its client does, or ends the session, between two runs too."""
    session, id = call.client.session, call.request_id
    assert session is not None and id is not None
    stop_listening = call.endpoint.sessions.on_cancel(session, id, call.cancel)

    try:
        yield
    finally:
        stop_listening()


def ask_legacy_client(
    call: Call, requests: Mapping[str, Any]
) -> Generator[bytes | None, None, dict[str, Any]]:
    """Yield the requests, and return their answers under the same keys."""
    session, sessions, stop = call.client.session, call.endpoint.sessions, call.waiting
    assert session is not None
    ids = {key: secrets.token_urlsafe(12) for key in requests}
    received: dict[str, bytes] = {}
    #: Questions whose answer may have been published while the store was unreachable.
    maybe_missed: set[str] = set()
    wakeup = Event()

    def listener(id: str, answer: bytes | None) -> None:
        if answer is None:
            maybe_missed.add(id)
        else:
            received.setdefault(id, answer)

        wakeup.set()

    _check_not_retiring(call)

    with hold_open(call, "questions"), ExitStack() as stack:
        stack.callback(watch(stop, wakeup.set))

        for id in ids.values():
            stack.enter_context(sessions.question(session, id, partial(listener, id)))

        for key, id in ids.items():
            yield encode({"jsonrpc": "2.0", "id": id, **requests[key]})

        expires = monotonic() + QUESTION_SECONDS

        while len(received) < len(ids) and not stop.cancelled:
            if (left := expires - monotonic()) <= 0:
                raise ToolError(
                    f"The question was not answered within {QUESTION_SECONDS} seconds."
                    " Call again when the user is ready to answer.",
                    "timeout",
                )

            if _is_revoked(call):
                raise failure("access_denied")

            yield None
            wakeup.wait(min(left, KEEP_ALIVE_SECONDS))

            for id in maybe_missed.copy():
                with suppress(ToolError):
                    if answer := sessions.stored_answer(session, id):
                        received.setdefault(id, answer)

    if stop.cancelled and len(received) < len(ids):
        _check_not_retiring(call)
        raise failure("cancelled")

    answers = {key: msgspec.json.decode(received[id]) for key, id in ids.items()}

    if None in answers.values():
        raise ToolError("The client could not answer the question.")

    return answers


def _check_not_retiring(call: Call) -> None:
    if call.client.is_retiring():
        raise ToolError(
            "The server is restarting, and can't wait for an answer. Call again.",
            "busy",
        )
