"""Selects fields, and converts the rows to records, which are plain JSON."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session

from ..errors import ToolError
from ..schema.arguments import decode_text
from ..schema.values import MAX_SAFE_INTEGER
from .app_faults import fetch_rows, unreadable
from .db.comparisons import Condition, compare
from .db.value_sizes import capped, may_be_large, total_size
from .entities import Entity
from .fields import Field
from .input_errors import invalid
from .kinds import show_integer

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


def read_names(given: Any, path: str) -> tuple[str, ...]:
    """Read a list of names. Models also send one name, or several with commas."""
    if given is None:
        return ()

    if isinstance(given, str):
        given = decode_text(given) if given.lstrip()[:1] == "[" else given.split(",")

    if not isinstance(given, list | tuple) or not all(
        isinstance(name, str) for name in given
    ):
        raise invalid(path, "Must be a list of names.")

    return tuple(dict.fromkeys(filter(None, map(str.strip, given))))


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


def equal_to(
    fields: Sequence[Field], values: Sequence[Any], dialect: sa.Dialect
) -> list[Condition]:
    pairs = zip(fields, values, strict=True)
    return [compare(field, "eq", value, dialect) for field, value in pairs]


def not_found(entity: Entity) -> ToolError:
    """Return the error for a missing row. A hidden row gets the same one."""
    return ToolError(f"No such record in {entity.name}.", "not_found")
