"""Turn selected rows into records, which are plain JSON, and name a row by its key.

:class:`ReadBudget` limits the bytes that one operation reads from the database. A query
selects each row's size, and NULL in place of any value over a cap. The cap is low
enough for the whole result to be small, so an ordinary page takes one query. If a value
was withheld and the sizes fit the budget, the query runs again with a higher cap. If
they don't, the call fails. A withheld value never reaches a record as a null.

Values count at their stored size, even if a type or a schema shortens them. A write
still loads its own row whole, and SQLite before 3.43 loads a text to measure it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session

from ..errors import ToolError
from ..schema.values import decode_text, too_large
from .access import CallerView
from .dialects import Condition, capped, compare, may_be_large, total_size
from .entities import Entity
from .errors import fetch_rows, invalid, unreadable
from .fields import Field
from .statements import select_columns

Record = dict[str, Any]


class Shape:
    """A choice of fields, with all that is needed to select and convert them.

    :param extra: Expressions to select as well, which stay out of the records.
    :param capped_on: If given, select NULL for any value over ``MAX_VALUE_BYTES``, and
        the size of each row as the last column, in this dialect's SQL.
    """

    def __init__(
        self,
        entity: Entity,
        fields: Sequence[Field],
        extra: Iterable[Any] = (),
        capped_on: sa.Dialect | None = None,
    ) -> None:
        self._entity = entity
        self._fields = fields
        self._blank: Record = dict.fromkeys(field.name for field in fields)
        self.columns = [field.expression for field in fields]
        #: Where in a row each of the extra expressions is.
        self.extra = [self._place(expression) for expression in extra]
        #: Where in a row the capped values are. If there are none, there is no size.
        self.capped = [] if capped_on is None else self._cap(len(fields), capped_on)
        # Labels keep apart one column that is selected under two types.
        self.columns = [
            column.label(f"c{index}")
            for index, column in enumerate(self.columns or [sa.literal(1)])
        ]
        self.statement: sa.Select[Any] = sa.select(*self.columns).select_from(
            entity.model
        )

    def fetch(
        self,
        session: Session,
        statement: sa.Select[Any],
        parameters: Mapping[str, Any] | None = None,
    ) -> Sequence[sa.Row[Any]]:
        """Run a statement whose first columns are this shape's fields."""

        def columns() -> dict[str, Any]:
            names = (field.name for field in self._fields)
            return dict(zip(names, statement.selected_columns, strict=False))

        run = partial(select_columns, session, self._entity, parameters=parameters)
        return fetch_rows(run, self._entity, statement, columns)

    def records(self, rows: Sequence[Sequence[Any]]) -> list[Record]:
        # Filling in copies is quicker than building each dict, which has to grow.
        blank = self._blank
        records = [blank.copy() for _ in rows]

        for field, values in zip(self._fields, self.values(rows)):  # noqa: B905
            name = field.name

            for record, value in zip(records, values):  # noqa: B905
                record[name] = value

        return records

    def values(self, rows: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
        """Return the records' values, field by field."""
        return [
            values
            if field.show is None
            else self._shown(field.name, field.show, values)
            for field, values in zip(self._fields, zip(*rows))  # noqa: B905
        ]

    def _shown(
        self, name: str, show: Callable[[Any], Any], values: Iterable[Any]
    ) -> list[Any]:
        try:
            return [None if value is None else show(value) for value in values]
        except ToolError:
            raise
        except Exception as e:
            raise unreadable(self._entity, [name]) from e

    def _cap(self, count: int, dialect: sa.Dialect) -> list[int]:
        columns = self.columns
        large = [i for i in range(count) if may_be_large(columns[i], dialect)]

        if large:
            columns.append(total_size(columns[i] for i in large))

        for index in large:
            columns[index] = capped(columns[index])

        return large

    def _place(self, expression: Any) -> int:
        for index, column in enumerate(self.columns):
            if column is expression:
                return index

        self.columns.append(expression)
        return len(self.columns) - 1


def read_id(entity: Entity, given: Any, path: str = "id") -> list[Any]:
    """Parse ``id`` into the key's values."""
    if given is None:
        raise invalid(path, "Missing data for required field.")

    if len(entity.key) == 1:
        return [entity.key[0].operand(given, path)]

    given, names = decode_text(given), [field.name for field in entity.key]

    if not isinstance(given, Mapping) or given.keys() != set(names):
        raise invalid(path, f"Must be an object with exactly: {', '.join(names)}.")

    return [
        field.operand(given[field.name], f"{path}.{field.name}") for field in entity.key
    ]


def key_record(entity: Entity, values: Sequence[Any]) -> Record:
    return {
        field.name: field.show(value) if field.show else value
        for field, value in zip(entity.key, values, strict=True)
    }


def id_of(entity: Entity, record: Record) -> Any:
    """Return a record's key in the form that callers give as ``id``."""
    key = {field.name: record[field.name] for field in entity.key}
    return key if len(key) > 1 else key.popitem()[1]


def equal_to(
    fields: Sequence[Field], values: Sequence[Any], dialect: sa.Dialect
) -> list[Condition]:
    pairs = zip(fields, values, strict=True)
    return [compare(field, "eq", value, dialect) for field, value in pairs]


def not_found(entity: Entity) -> ToolError:
    """Return the error for a missing row. A hidden row gets the same one."""
    return ToolError(f"No such record in {entity.name}.", "not_found")


_SIZE = itemgetter(-1)


def max_read_bytes(max_output_bytes: int) -> int:
    """Return a tool's budget.

    Stored data can be larger than its output: JSON escapes take up to three times the
    space, and a type or a schema may shorten a value.
    """
    return 4 * max(max_output_bytes, 1 << 20)


class ReadBudget:
    def __init__(self, view: CallerView, limit: int | None = None) -> None:
        self._limit = self.remaining = limit or view.exposure.max_read_bytes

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
