"""Run an operation by its name, for a tool, ``ctx.collections`` or ``ctx.globals``.

Only the caller's view applies here. For the app's own code that has the declared rules
and fields, but not the release and scopes, since the calling tool or view has its own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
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
_Functions = Mapping[str, Callable[..., Record]]

_ON_COLLECTIONS: _Functions = {
    "list": list_records,
    "count": count_records,
    "aggregate": aggregate_records,
    "get": get_record,
    "create": create_record,
    "update": update_record,
    "delete": delete_record,
    "link": partial(change_links, add=True),
    "unlink": partial(change_links, add=False),
}
_ON_MATCHES: _Functions = {"update": update_matching, "delete": delete_matching}
_ON_GLOBALS: _Functions = {"get": get_global, "update": update_global}


def dispatch(view: CallerView, operation: str, /, **arguments: Any) -> Record:
    """Run an operation. Its function's parameters are named as its arguments are."""
    if view.entity.declared.kind == "globals":
        return _ON_GLOBALS[operation](view, **arguments)

    if "expected_count" in arguments:
        # The function refuses a collection that has versions, and says why.
        arguments.pop("expected_version", None)
        return _ON_MATCHES[operation](view, **arguments)

    return _ON_COLLECTIONS[operation](view, **arguments)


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
        return dispatch(
            self._view(),
            "list",
            where=where,
            sort=sort,
            columns=columns,
            with_=with_,
            limit=limit,
            offset=offset,
            cursor=cursor,
            search=search,
        )

    def count(self, where: Data | None = None, *, search: str | None = None) -> Record:
        """Return the number of matching records, as ``{"count": n}``."""
        return dispatch(self._view(), "count", where=where, search=search)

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
        return dispatch(
            self._view(),
            "aggregate",
            where=where,
            search=search,
            group_by=group_by,
            measures=measures,
            having=having,
            sort=sort,
            limit=limit,
            offset=offset,
        )

    def get(self, id: Any, *, columns: Names = None, with_: Names = None) -> Record:
        """Return one record. A missing or hidden one raises ``not_found``."""
        return dispatch(self._view(), "get", id=id, columns=columns, with_=with_)

    def create(self, data: Data) -> Record:
        """Create a record, and return it."""
        return dispatch(self._view(), "create", data=data)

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
        target = self._target(id, expected_version, where, expected_count)
        return dispatch(self._view(), "update", data=data, **target)

    def delete(
        self,
        id: Any = None,
        *,
        expected_version: Any = None,
        where: Data | None = None,
        expected_count: int | None = None,
    ) -> Record:
        """Delete one record, or as in :meth:`update`, all that match ``where``."""
        target = self._target(id, expected_version, where, expected_count)
        return dispatch(self._view(), "delete", **target)

    def link(self, id: Any, relation: str, ids: Sequence[Any]) -> Record:
        """Add records to a ``linkable`` relation. Return the updated record."""
        check_row_count(len(read_ids(ids)), self._max_write_rows)
        return dispatch(self._view(), "link", id=id, relation=relation, ids=ids)

    def unlink(self, id: Any, relation: str, ids: Sequence[Any]) -> Record:
        """Remove records from a ``linkable`` relation. Return the updated record."""
        check_row_count(len(read_ids(ids)), self._max_write_rows)
        return dispatch(self._view(), "unlink", id=id, relation=relation, ids=ids)

    def _target(self, id: Any, version: Any, where: Any, count: Any) -> Data:
        if where is None and count is None:
            return {"id": id, "expected_version": version}

        if id is not None:
            raise TypeError("Give either 'id', or 'where' and 'expected_count'.")

        check_row_count(read_expected_count(count), self._max_write_rows)
        return {"where": where, "expected_count": count}


class Global:
    """One global, for one caller. A failed operation raises ``ToolError``."""

    def __init__(self, view: Callable[[], CallerView]) -> None:
        self._view = view

    def get(self, *, columns: Names = None, with_: Names = None) -> Record:
        """Return the record, or its defaults if there is none yet."""
        return dispatch(self._view(), "get", columns=columns, with_=with_)

    def update(self, data: Data, *, expected_version: Any = None) -> Record:
        """Change the given fields, adding the row if needed. ``None`` sets NULL."""
        return dispatch(
            self._view(), "update", data=data, expected_version=expected_version
        )
