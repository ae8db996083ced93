"""Questions to a legacy client, which answers in a request of its own.

That request may reach any worker, so the answer comes back through the store.
"""

from __future__ import annotations

import secrets
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from time import monotonic
from typing import Any

import msgspec

from ..concurrency import Event, watch
from ..errors import ToolError, failure
from ..protocol.messages import encode
from .call import Call
from .legacy_sessions import QUESTION_SECONDS
from .streams import KEEP_ALIVE_SECONDS, hold_open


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

            if call.endpoint.callers.is_revoked(call.principal):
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
