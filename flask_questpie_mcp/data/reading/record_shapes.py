"""Selects fields, and converts the rows to records, which are plain JSON."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session

from ...errors import ToolError
from ...schema.values import MAX_SAFE_INTEGER
from ..app_faults import fetch_rows, unreadable
from ..columns.value_kinds import show_integer
from ..db.value_sizes import capped, may_be_large, total_size
from ..mapping.entities import Entity
from ..mapping.fields import Field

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
        self._names = [field.name for field in fields]
        self._conversions = [(f.name, f.show) for f in fields if f.show is not None]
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
            return dict(zip(self._names, statement.selected_columns, strict=False))

        return fetch_rows(session, self._entity, statement, columns, parameters)

    def records(self, rows: Iterable[Sequence[Any]]) -> list[Record]:
        names = self._names
        records = [dict(zip(names, row)) for row in rows]  # noqa: B905

        for name, show in self._conversions:
            if show is show_integer and _are_safe(map(itemgetter(name), records)):
                continue

            try:
                for record in records:
                    if (value := record[name]) is not None:
                        record[name] = show(value)
            except ToolError:
                raise
            except Exception as e:
                raise unreadable(self._entity, [name]) from e

        return records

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


def _are_safe(integers: Iterable[Any]) -> bool:
    """Whether all are integers that JSON can hold. Any other value breaks the sum."""
    try:
        total = sum(map(abs, integers))
    except TypeError:
        return False

    return type(total) is int and total <= MAX_SAFE_INTEGER
