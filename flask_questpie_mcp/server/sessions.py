"""The session of a legacy client, which any worker can serve.

A legacy client needs a session when one of its requests depends on another. The id is
signed, bound to the caller, and holds the parameters of ``initialize``, so any worker
accepts it and starting one stores nothing. The log level and the subscriptions are
records in the store, which expire, and each caller has a limited number of them.

Past that limit the oldest are deleted, and a session that had subscriptions is ended,
so that its client initializes again. Past the limit on ended sessions, ``DELETE`` gets
405, and the id stays valid. Another principal's id, or an ended one, gets 404.

An answer or a cancellation may reach any worker. It is passed to the one that has the
call, over a topic that belongs to the session.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from time import time
from typing import TYPE_CHECKING, Any

from ..errors import ToolError
from ..protocol.errors import INVALID_REQUEST, RPCError
from ..protocol.messages import RequestId, encode
from ..store.memory import Listener, Rate, Store

if TYPE_CHECKING:
    from .endpoint import Signer


#: How long a client has to answer a question.
QUESTION_SECONDS = 300

_PURPOSE = "session.v1"
_SECONDS = 7 * 24 * 3600
_MAX_CAPABILITY_BYTES = 1024
_ENDED = "ended"

#: How many of a caller's sessions have a log level or subscriptions stored.
_MAX_STORED = 32
#: An ended session is remembered until its id expires, which must be bounded too.
_END_RATE = Rate(100, _SECONDS)


@dataclass(frozen=True)
class Session:
    id: str
    version: str
    capabilities: Mapping[str, Any]

    @classmethod
    def start(cls, version: str, capabilities: object) -> Session:
        kept = capabilities if isinstance(capabilities, dict) else {}

        # They travel in a header, so a long list is cut to those that elicitation
        # needs.
        if len(encode(kept)) > _MAX_CAPABILITY_BYTES:
            kept = {
                name: {k: {} for k in ("form", "url", "tools") if k in kept[name]}
                for name in ("elicitation", "sampling", "roots")
                if isinstance(kept.get(name), dict)
            }

        return cls(secrets.token_urlsafe(16), version, kept)

    @property
    def key(self) -> str:
        """The name of the session's record, and of the topic for its changes."""
        return f"session:{self.id}"

    def topic(self, kind: str, id: RequestId) -> str:
        """Return the topic for a question's ``answer`` or a request's ``cancel``."""
        return f"{self.key}:{kind}:{id!r}"


class Sessions:
    def __init__(self, store: Store, signer: Signer) -> None:
        self._store = store
        self._signer = signer

    def token(self, session: Session, owner: str) -> str:
        value = [session.id, session.version, session.capabilities]
        return self._signer.sign(value, _PURPOSE, owner)

    def from_token(self, token: str, owner: str) -> Session:
        value = self._signer.read(token, _PURPOSE, owner, _SECONDS)

        if value is None:
            raise _unknown()

        return Session(*value)

    def log_level(self, session: Session) -> str | None:
        return self._read(session).get("level")

    def set_log_level(self, session: Session, level: str, bucket: str) -> None:
        self._store.write(session.key, {"level": level}, _SECONDS)
        self._track(session, bucket)

    def subscriptions(self, session: Session) -> set[str]:
        self._read(session)
        # These have their own record, since every request reads the session's.
        return set(self._store.read(f"{session.key}:uris"))

    def set_subscribed(
        self, session: Session, uri: str, subscribed: bool, bucket: str
    ) -> None:
        field = {uri: "1" if subscribed else None}
        self._store.write(f"{session.key}:uris", field, _SECONDS)
        self._store.publish(session.key, uri.encode())
        self._track(session, bucket)

    @contextmanager
    def question(self, session: Session, id: str, listener: Listener) -> Iterator[None]:
        """Mark a question as open. After lost messages, check its ``stored_answer``."""
        key = session.topic("answer", id)
        stop = self._store.subscribe(key, listener)

        try:
            self._store.write(key, {"open": "1"}, QUESTION_SECONDS)
            yield
        finally:
            stop()

            with suppress(ToolError):
                self._store.write(key, {"open": None, "answer": None})

    def answer(self, session: Session, id: RequestId, answer: bytes) -> None:
        key = session.topic("answer", id)

        # Store only an answer to an open question, or a client could fill the store.
        if self._store.read(key).keys() == {"open"}:
            self._store.write(key, {"answer": answer.decode()}, QUESTION_SECONDS)

        self._store.publish(key, answer)

    def stored_answer(self, session: Session, id: str) -> bytes:
        return self._store.read(session.topic("answer", id)).get("answer", "").encode()

    def on_cancel(
        self, session: Session, id: RequestId, cancel: Callable[[], None]
    ) -> Callable[[], None]:
        """Call ``cancel`` if the client cancels a request, or ends the session.

        Return the function that stops listening for that.
        """

        def listener(message: bytes | None) -> None:
            if message == b"":
                cancel()

        with ExitStack() as stack:
            for topic in (session.topic("cancel", id), session.key):
                stack.callback(self._store.subscribe(topic, listener))

            return stack.pop_all().close

    def end(self, session: Session, bucket: str) -> bool:
        """Delete a session's records, and cancel the calls that await its answers.

        Return whether its id is rejected from now on, which also needs a record.
        """
        ended = self._store.throttle(f"ended-sessions:{bucket}", [_END_RATE]) is None
        self._store.write(_index(bucket), {session.id: None})
        fields = {"level": None, _ENDED: "1"} if ended else {"level": None}
        self._store.write(session.key, fields, _SECONDS)
        uris = f"{session.key}:uris"
        self._store.write(uris, dict.fromkeys(self._store.read(uris)))
        self._store.publish(session.key, b"")
        return ended

    def _track(self, session: Session, bucket: str) -> None:
        """List a session as having records, and evict those written longest ago.

        A session is listed after its records are written, and unlisted before they are
        deleted, so no race leaves a record unlisted.
        """
        self._store.write(_index(bucket), {session.id: repr(time())}, _SECONDS)
        written = self._store.read(_index(bucket))

        for id in sorted(written, key=lambda id: float(written[id]))[:-_MAX_STORED]:
            evicted = replace(session, id=id)

            # A subscriber must find out, so that it can subscribe again.
            if self._store.read(f"{evicted.key}:uris"):
                self.end(evicted, bucket)
            else:
                self._store.write(_index(bucket), {id: None})
                self._store.write(evicted.key, {"level": None})

    def _read(self, session: Session) -> Mapping[str, str]:
        fields = self._store.read(session.key)

        if _ENDED in fields:
            raise _unknown()

        return fields


def _index(bucket: str) -> str:
    """Return the name of the record with each session's last write time."""
    return f"sessions:{bucket}"


def _unknown() -> RPCError:
    # 404 is what tells a client to initialize again.
    return RPCError(
        INVALID_REQUEST,
        "The session is unknown or has ended. Initialize again.",
        "not_found",
        status=404,
    )
