"""Sessions, which legacy clients need when one of their requests depends on another.

The id is signed, bound to the caller, and holds what ``initialize`` said, so any worker
accepts it and starting one stores nothing. The log level and the subscriptions are
records in the store, which expire.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from ..errors import ToolError
from ..protocol.messages import RequestId, encode
from ..protocol.rpc_errors import INVALID_REQUEST, RPCError
from ..store.base import Listener, Store
from .signing import Signer

#: How long a client has to answer a question.
QUESTION_SECONDS = 300

_PURPOSE = "session.v1"
_SECONDS = 7 * 24 * 3600
_MAX_CAPABILITY_BYTES = 1024
_ENDED = "ended"


@dataclass(frozen=True)
class Session:
    id: str
    version: str
    capabilities: Mapping[str, Any]

    @classmethod
    def start(cls, version: str, capabilities: object) -> Session:
        kept = capabilities if isinstance(capabilities, dict) else {}

        # They travel in a header, so of a long list only what questions need is kept.
        if len(encode(kept)) > _MAX_CAPABILITY_BYTES:
            kept = {
                name: {k: {} for k in ("form", "url", "tools") if k in kept[name]}
                for name in ("elicitation", "sampling", "roots")
                if isinstance(kept.get(name), dict)
            }

        return cls(secrets.token_urlsafe(16), version, kept)

    @property
    def key(self) -> str:
        """Names the session's record, and the topic on which it announces changes."""
        return f"session:{self.id}"

    def topic(self, kind: str, id: RequestId) -> str:
        """Where an ``answer`` to a question, or a ``cancel`` for a request, arrives."""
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

    def set_log_level(self, session: Session, level: str) -> None:
        self._store.write(session.key, {"level": level}, _SECONDS)

    def subscriptions(self, session: Session) -> set[str]:
        self._read(session)
        # A record of their own, since every request reads the session's.
        return set(self._store.read(f"{session.key}:uris"))

    def set_subscribed(self, session: Session, uri: str, subscribed: bool) -> None:
        field = {uri: "1" if subscribed else None}
        self._store.write(f"{session.key}:uris", field, _SECONDS)
        self._store.publish(session.key, uri.encode())

    @contextmanager
    def question(self, session: Session, id: str, listener: Listener) -> Iterator[None]:
        """Keep a question open. After a gap, look for its ``stored_answer``."""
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

        # Only what was asked for is kept, or a client could fill the store.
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

    def end(self, session: Session) -> None:
        uris = dict.fromkeys(self.subscriptions(session))
        self._store.write(session.key, {_ENDED: "1"}, _SECONDS)
        self._store.write(f"{session.key}:uris", uris)
        self._store.publish(session.key, b"")

    def _read(self, session: Session) -> Mapping[str, str]:
        fields = self._store.read(session.key)

        if _ENDED in fields:
            raise _unknown()

        return fields


def _unknown() -> RPCError:
    # 404 is what tells a client to initialize again.
    return RPCError(
        INVALID_REQUEST,
        "The session is unknown or has ended. Initialize again.",
        "not_found",
        status=404,
    )
