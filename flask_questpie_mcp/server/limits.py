"""How many calls and streams may be open at once, given the config and the server.

Agents use two things that the site needs too, and each has a limit in every process:

- A *permit* stands for a worker and its database connection. A call holds one until its
  handler has returned and its reply is written, and a task holds one while it runs.
- A *thread* of the server is held for as long as a request is open, even if it only
  waits. A task holds none, nor does a handler whose call has timed out.

By default agents leave some of each for the site, and a caller has a share that leaves
some for other callers. A limit that the config sets is never lowered.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..settings import BUDGETS, Settings


@dataclass(frozen=True)
class Concurrency:
    """The limits on permits, and the database pool that they were sized against."""

    process: int
    #: How many of this process's permits one caller's calls and tasks may hold.
    share: int
    #: One caller's calls, in all the processes that use one store.
    per_principal: int
    pool: int | None

    @classmethod
    def resolve(
        cls, settings: Settings, pool: int | None, *, has_tasks: bool
    ) -> Concurrency:
        default = BUDGETS["max_concurrency"][0]
        # A caller must be able to ask about its own task.
        least_share = 2 if has_tasks else 1

        if pool is not None:
            # The last third of the pool stays free for the app's own visitors.
            default = max(least_share + 1, min(default, pool * 2 // 3))

        process = settings.max_concurrency or default
        given = settings.max_concurrency_per_principal
        share = max(most_of(process), least_share, given or 0)
        per_principal = given or min(share, BUDGETS["max_concurrency_per_principal"][0])
        return cls(process, share, per_principal, pool)

    @property
    def warnings(self) -> list[str]:
        if self.pool is None or self.process < self.pool:
            return []

        return [
            f"MCP_MAX_CONCURRENCY is {self.process}, and the database pool holds"
            f" {self.pool} connections, so agents can leave none for the app's other"
            " requests. Grow the pool, or lower the limit."
        ]


@dataclass(frozen=True)
class StreamLimits:
    """Both count in one process, because its threads are what they protect."""

    process: int
    per_principal: int

    @classmethod
    def resolve(cls, settings: Settings, threads: int | None = None) -> StreamLimits:
        """:param threads: How many requests the server handles at once, if known."""
        default = _half(threads, BUDGETS["max_streams"][0])
        process = settings.max_streams or default
        share = _half(process, BUDGETS["max_streams_per_principal"][0])
        return cls(process, settings.max_streams_per_principal or share)


@dataclass(frozen=True)
class ThreadLimits:
    """How many of the server's threads calls and streams may hold together."""

    process: int
    share: int
    #: How many more requests may wait for a moment. They get half of the other threads.
    waiting: int

    @classmethod
    def resolve(cls, settings: Settings, threads: int | None) -> ThreadLimits | None:
        """Return ``None`` if the threads are unknown, or the config sizes the calls."""
        if threads is None or settings.max_concurrency:
            return None

        streams = StreamLimits.resolve(settings, threads)
        process = max(most_of(threads), streams.process + 1)
        share = max(most_of(process), settings.max_concurrency_per_principal or 0)

        # A caller whose clients have all subscribed can still make a call.
        if settings.storage_uri is not None:
            share = max(share, streams.per_principal + 1)

        return cls(process, share, (threads - process) // 2)


def most_of(total: int) -> int:
    """Return what leaves a quarter over, and at least one unless that is all."""
    return max(1, total - max(1, total // 4))


def _half(total: int | None, ceiling: int) -> int:
    return ceiling if total is None else max(1, min(ceiling, total // 2))
