"""How many calls and streams may be open at once, given the config and the server."""

from __future__ import annotations

from dataclasses import dataclass

from ..settings import BUDGETS, Settings


@dataclass(frozen=True)
class Concurrency:
    """The effective limits, and the database pool that they were sized against."""

    process: int
    per_principal: int
    pool: int | None

    @classmethod
    def resolve(cls, settings: Settings, pool: int | None) -> Concurrency:
        default = BUDGETS["max_concurrency"][0]

        if pool is not None:
            # The last third of the pool stays free for the app's own visitors.
            default = max(1, min(default, pool * 2 // 3))

        process = settings.max_concurrency or default
        per_principal = settings.max_concurrency_per_principal or min(
            process, BUDGETS["max_concurrency_per_principal"][0]
        )
        return cls(process, per_principal, pool)

    @property
    def warnings(self) -> list[str]:
        if self.pool is None or self.process < self.pool:
            return []

        return [
            f"MCP_MAX_CONCURRENCY is {self.process}, and the database pool holds"
            f" {self.pool} connections, so agents can leave none for the app's other"
            " requests. Lower the limit, or grow the pool."
        ]


@dataclass(frozen=True)
class StreamLimits:
    """Both count in one process, because its threads are what they protect."""

    process: int
    per_principal: int

    @classmethod
    def resolve(cls, settings: Settings, capacity: int | None = None) -> StreamLimits:
        """:param capacity: How many requests the server handles at once, if known."""
        default = _half(capacity, BUDGETS["max_streams"][0])
        process = settings.max_streams or default
        share = _half(process, BUDGETS["max_streams_per_principal"][0])
        return cls(process, settings.max_streams_per_principal or share)


def _half(total: int | None, ceiling: int) -> int:
    return ceiling if total is None else max(1, min(ceiling, total // 2))
