"""Limits the bytes that one operation reads from the database.

A query selects each row's size, and NULL in place of any value over a cap. The cap is
low enough for the whole result to be small, so an ordinary page takes one query. If a
value was withheld and the sizes fit the budget, the query runs again with a higher cap.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from ...schema.json_values import too_large
from ..access.visibility import CallerView
from .record_shapes import Shape

_SIZE = itemgetter(-1)


def max_read_bytes(max_output_bytes: int) -> int:
    """Return a tool's budget.

    Stored data can be larger than its output: JSON escapes take up to three times the
    space, and a type or a schema may shorten a value.
    """
    return 4 * max(max_output_bytes, 1 << 20)


class ReadBudget:
    def __init__(self, view: CallerView) -> None:
        self._limit = self.remaining = view.exposure.max_read_bytes

    def require(self, size: int) -> None:
        """Raise ``output_too_large`` unless ``size`` more bytes may be read."""
        if size > self.remaining:
            raise too_large(
                f"would read over {self._limit} bytes from the database, which is too"
                " much for one call (MCP_MAX_OUTPUT_BYTES)"
            )

    def spend(self, size: int) -> None:
        self.remaining -= size

    def fetch(
        self, shape: Shape, run: Callable[[int], list[Any]], count: int, limit: int
    ) -> list[Any]:
        """Return the rows of a query, of which the first ``count`` are complete.

        :param run: Takes the cap, and returns up to ``limit`` rows of the shape.
        """
        if not shape.capped:
            return run(0)

        cap = self.remaining // (limit * len(shape.capped))

        while True:
            rows = run(cap)
            sizes = [*map(_SIZE, rows[:count])]
            self.require(total := sum(sizes))

            if total <= cap or max(sizes) <= cap:
                self.spend(total)
                return rows

            cap = max(sizes)
