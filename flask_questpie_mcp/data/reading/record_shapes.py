"""Selects fields, and converts the rows to records, which are plain JSON."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session

from ...errors import ToolError
from ..app_faults import fetch_rows, unreadable
from ..db.column_selects import select_columns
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
        values: Sequence[Any]

        for field, values in zip(self._fields, zip(*rows)):  # noqa: B905
            name, show = field.name, field.show

            if show is not None:
                values = self._shown(name, show, values)

            for record, value in zip(records, values):  # noqa: B905
                record[name] = value

        return records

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
