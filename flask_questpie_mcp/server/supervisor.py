"""Runs work beside the caller, so that the caller can answer at the deadline.

Work is never killed. It keeps its permits until it ends, which is what bounds the
number of workers, and returns them before the caller hears that it has.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextvars import copy_context
from time import monotonic
from typing import Generic, TypeVar

from ..cancellation import watch
from ..concurrency import Event
from ..data.db.transaction import detach
from ..errors import failure, logger
from ..workers import give_way, spawn
from .call import Call

T = TypeVar("T")

#: How long a reply may be silent before the client gets a sign of life.
QUIET_SECONDS = 5.0
#: How often the waiter looks whether its client is still there.
_GLANCE_SECONDS = 0.25


def supervise(
    job: Callable[[], T], call: Call, *, inline: bool = False
) -> Generator[bytes | None, None, T]:
    """Run ``job``, yielding its notifications, and ``None`` for each quiet spell.

    Gives what the job gives and raises what it raises, unless the call's signal fires
    first: that raises ``ToolError``.
    """
    work = _Work(job, call)

    try:
        if inline:
            work.run()
        else:
            work.start()

        if not work.done or call.outbox:
            yield from _wait(work, call)
    finally:
        # The waiter may have been killed, and nobody would learn of a commit.
        if not work.done:
            call.signal.cancel()

    return work.result()


def _wait(work: _Work[T], call: Call) -> Iterator[bytes | None]:
    signal, wakeup = call.signal, call.wakeup
    quiet_until = monotonic() + QUIET_SECONDS
    watch(signal, wakeup.set)

    while True:
        if not work.done:
            wakeup.wait(min(signal.remaining or 0, _GLANCE_SECONDS))

        # Read before the outbox, so that no notification is left behind.
        done = work.done
        messages = call.outbox.drain() if call.outbox else ()

        if not done:
            if call.is_abandoned():
                signal.cancel()

            signal.check()

        if messages or (not done and monotonic() >= quiet_until):
            work.mind_deadline()
            yield from messages or (None,)
            quiet_until = monotonic() + QUIET_SECONDS

        if done:
            return


class _Work(Generic[T]):
    done = False
    _value: T
    _error: BaseException | None = None
    _minder: Event | None = None

    def __init__(self, job: Callable[[], T], call: Call) -> None:
        self._job = job
        self._call = call
        self._variables = copy_context()

    def start(self) -> None:
        try:
            give_way(self.run)
        except RuntimeError:
            logger.exception("The system has no thread to give.")
            self._error = failure("busy")
            self._finish()

    def run(self) -> None:
        try:
            self._variables.run(detach)
            self._value = self._variables.run(self._job)
        except BaseException as e:
            self._error = e

            if self._call.signal.cancelled:  # There may be nobody left to raise it to.
                logger.exception(
                    "A request failed after its call was stopped (correlation id %s).",
                    self._call.correlation_id,
                )
        finally:
            self._finish()

    def result(self) -> T:
        if isinstance(self._error, Exception | KeyboardInterrupt):
            raise self._error

        # 'sys.exit()' in a hook, say, is the worker's end and not the waiter's.
        if self._error is not None:
            raise RuntimeError("The request was broken off.") from self._error

        return self._value

    def mind_deadline(self) -> None:
        """Fire the signal on time even if the caller is stuck writing to its client."""
        if self._minder is None and not self.done:
            self._minder = Event()
            spawn(self._mind)

    def _mind(self) -> None:
        assert self._minder is not None
        signal = self._call.signal

        while not self.done and (remaining := signal.remaining):
            self._minder.wait(remaining)

        if not self.done:
            signal.cancel()

    def _finish(self) -> None:
        self._call.end()
        self.done = True
        self._call.wakeup.set()

        if self._minder is not None:
            self._minder.set()
