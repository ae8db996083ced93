"""How many things may run at once. There is no queue: the answer is yes or no."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..concurrency import PerProcess
from ..settings import BUDGETS, Settings


class Permits:
    """A fixed number of permits for each process.

    Taking one never waits and is a single atomic step, so the same permits serve
    threads and greenlets.
    """

    def __init__(self, count: int) -> None:
        self._free = PerProcess(lambda: [None] * count)

    def take(self) -> Callable[[], None] | None:
        """The function that returns the permit, or ``None`` if none is free."""
        free = self._free.get()

        try:
            return partial(free.append, free.pop())
        except IndexError:
            return None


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
