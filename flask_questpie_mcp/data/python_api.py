"""``ctx.collections`` and ``ctx.globals``.

The declared rules and fields apply here. The release and scopes don't, since the
calling tool or view has its own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from ..errors import suggest
from .access.visibility import CallerView
from .global_rows import get_global, update_global
from .reading.aggregates import aggregate_records
from .reading.reads import count_records, get_record, list_records
from .reading.record_shapes import Record
from .writing.bulk_writes import (
    check_row_count,
    delete_matching,
    read_expected_count,
    update_matching,
)
from .writing.many_to_many import change_links, read_ids
from .writing.writes import create_record, delete_record, update_record

T = TypeVar("T")
Data = Mapping[str, Any]
Names = Sequence[str] | None


class Handles(Generic[T]):
    """Look up a collection or a global by attribute or by name."""

    __slots__ = ("_names", "_open")

    def __init__(self, names: Mapping[str, object], open: Callable[[str], T]) -> None:
        self._names = names
        self._open = open

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> T:
        if name not in self._names:
            raise KeyError(f"{name!r} is not declared.{suggest(name, self._names)}")

        return self._open(name)

    def __getattr__(self, name: str) -> T:
        if name.startswith("_"):
            raise AttributeError(name)

        try:
            return self[name]
        except KeyError as e:
            raise AttributeError(*e.args) from None


class Collection:
    """One collection, for one caller. A failed operation raises ``ToolError``."""

    def __init__(self, view: Callable[[], CallerView], max_write_rows: int) -> None:
        self._view = view
        self._max_write_rows = max_write_rows

    def list(
        self,
        where: Data | None = None,
        *,
        sort: Names = None,
        columns: Names = None,
        with_: Names = None,
        limit: int | None = None,
        offset: int | None = None,
        cursor: str | None = None,
        search: str | None = None,
    ) -> Record:
        """Return a page, as ``{"docs": [...], "nextCursor": ...}``."""
        view = self._view()
        return list_records(
            view, where, sort, columns, with_, limit, offset, cursor, search
        )

    def count(self, where: Data | None = None, *, search: str | None = None) -> Record:
        """Return the number of matching records, as ``{"count": n}``."""
        return count_records(self._view(), where, search)

    def aggregate(
        self,
        where: Data | None = None,
        *,
        search: str | None = None,
        group_by: Names = None,
        measures: Names = None,
        having: Data | None = None,
        sort: Names = None,
        limit: int | None = None,
        offset: int | None = None,
    ) -> Record:
        """Return measures of groups, as ``{"groups": [...], "more": bool}``.

        :param limit: How many groups. The default and the most is a whole page.
        :param offset: How many groups to skip, to get those that ``more`` tells of.
        """
        view = self._view()
        return aggregate_records(
            view, where, search, group_by, measures, having, sort, limit, offset
        )

    def get(self, id: Any, *, columns: Names = None, with_: Names = None) -> Record:
        """Return one record. A missing or hidden one raises ``not_found``."""
        return get_record(self._view(), id, columns, with_)

    def create(self, data: Data) -> Record:
        """Create a record, and return it."""
        return create_record(self._view(), data)

    def update(
        self,
        id: Any = None,
        data: Data | None = None,
        *,
        expected_version: Any = None,
        where: Data | None = None,
        expected_count: int | None = None,
    ) -> Record:
        """Change the given fields. ``None`` sets NULL.

        With ``where`` in place of ``id``, change all the records that match, if there
        are ``expected_count`` of them, and return ``{"count": n}``.
        """
        if self._is_bulk(id, where, expected_count):
            return update_matching(self._view(), where, expected_count, data)

        return update_record(self._view(), id, data, expected_version)

    def delete(
        self,
        id: Any = None,
        *,
        expected_version: Any = None,
        where: Data | None = None,
        expected_count: int | None = None,
    ) -> Record:
        """Delete one record, or as in :meth:`update`, all that match ``where``."""
        if self._is_bulk(id, where, expected_count):
            return delete_matching(self._view(), where, expected_count)

        return delete_record(self._view(), id, expected_version)

    def link(self, id: Any, relation: str, ids: Sequence[Any]) -> Record:
        """Add records to a ``linkable`` relation. Return the updated record."""
        check_row_count(len(read_ids(ids)), self._max_write_rows)
        return change_links(self._view(), id, relation, ids, add=True)

    def unlink(self, id: Any, relation: str, ids: Sequence[Any]) -> Record:
        """Remove records from a ``linkable`` relation. Return the updated record."""
        check_row_count(len(read_ids(ids)), self._max_write_rows)
        return change_links(self._view(), id, relation, ids, add=False)

    def _is_bulk(self, id: Any, where: Data | None, count: int | None) -> bool:
        if where is None and count is None:
            return False

        if id is not None:
            raise TypeError("Give either 'id', or 'where' and 'expected_count'.")

        check_row_count(read_expected_count(count), self._max_write_rows)
        return True


class Global:
    """One global, for one caller. A failed operation raises ``ToolError``."""

    def __init__(self, view: Callable[[], CallerView]) -> None:
        self._view = view

    def get(self, *, columns: Names = None, with_: Names = None) -> Record:
        """Return the record, or its defaults if there is none yet."""
        return get_global(self._view(), columns, with_)

    def update(self, data: Data, *, expected_version: Any = None) -> Record:
        """Change the given fields, adding the row if needed. ``None`` sets NULL."""
        return update_global(self._view(), data, expected_version)
