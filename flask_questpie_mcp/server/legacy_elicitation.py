"""Questions to a legacy client, which answers in a request of its own.

That request may reach any worker, so the answer comes back through the store.
"""

from __future__ import annotations

import secrets
from collections.abc import Generator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from time import monotonic
from typing import Any

import msgspec

from ..cancellation import Signal, watch
from ..concurrency import Event
from ..errors import ToolError, failure
from ..protocol.messages import encode
from .sessions import QUESTION_SECONDS, Session, Sessions
from .supervisor import QUIET_SECONDS


def put_to_client(
    requests: Mapping[str, Any], session: Session, sessions: Sessions, stop: Signal
) -> Generator[bytes | None, None, dict[str, Any]]:
    """Send the requests, and give their answers by the same keys."""
    ids = {key: secrets.token_urlsafe(12) for key in requests}
    heard: dict[str, bytes] = {}
    #: Questions whose answer may have been announced while this process couldn't hear.
    unsure: set[str] = set()
    wakeup = Event()

    def hear(id: str, answer: bytes | None) -> None:
        if answer is None:
            unsure.add(id)
        else:
            heard.setdefault(id, answer)

        wakeup.set()

    with ExitStack() as stack:
        stack.callback(watch(stop, wakeup.set))

        for id in ids.values():
            stack.enter_context(sessions.question(session, id, partial(hear, id)))

        for key, id in ids.items():
            yield encode({"jsonrpc": "2.0", "id": id, **requests[key]})

        gives_up = monotonic() + QUESTION_SECONDS

        while len(heard) < len(ids) and not stop.cancelled:
            if (left := gives_up - monotonic()) <= 0:
                raise ToolError("The question was not answered in time.", "timeout")

            yield None
            wakeup.wait(min(left, QUIET_SECONDS))

            for id in unsure.copy():
                with suppress(ToolError):
                    if answer := sessions.stored_answer(session, id):
                        heard.setdefault(id, answer)

    if stop.cancelled and len(heard) < len(ids):
        raise failure("cancelled")

    answers = {key: msgspec.json.decode(heard[id]) for key, id in ids.items()}

    if None in answers.values():
        raise ToolError("The client could not answer the question.")

    return answers
