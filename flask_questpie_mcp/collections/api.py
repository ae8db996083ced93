"""Run a collection's operations, for the app's own code and for the generated tools.

Start at :func:`dispatch`. :class:`Registry` holds one app's entities, and gives
``ctx.collections`` and ``ctx.globals`` a :class:`Collection` or a :class:`Global`. The
declared rules and fields apply there. The release and scopes don't, since the calling
tool or view has its own. A global is a table with one row, which may not exist yet.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any, Generic, TypeVar

import sqlalchemy as sa

from ..config import Settings
from ..context import Context, files_of
from ..errors import ConfigurationError, ToolError, suggest
from .access import CallerView, Exposure
from .aggregate import aggregate_records
from .declare import Declaration
from .dialects import database_time, default_offsets
from .entities import Entity, StatementCache, link, resolve
from .fields import Field
from .filter_sql import query_filter
from .kinds import AWARE_UTC_DATETIME, LOCAL_DATETIME
from .read import count_records, first_record, get_record, list_records
from .records import Record, not_found
from .relations import Paths, read_with
from .statements import execute
from .write import (
    atomic,
    change,
    create_record,
    delete_record,
    insert,
    read_version,
    update_record,
)
from .write_locks import first_row_lock, lock_row, locked, stale
from .write_many import (
    change_links,
    check_row_count,
    delete_matching,
    read_expected_count,
    read_ids,
    update_matching,
)
from .write_values import read_assigned, read_data

#: The version of a global that has no row yet.
NO_VERSION = 0


def get_global(view: CallerView, columns: Any = None, with_: Any = None) -> Record:
    view.require("read")
    paths = Paths(view)
    fields, followed = paths.columns(columns), read_with(view, with_)
    # In this order, a row that is added in between is not mistaken for a hidden one.
    hidden = view.rows("read") is not True and _exists(view, _any_row(view))

    if (record := first_record(view, (), fields, followed, paths)) is not None:
        return record

    if hidden:
        raise not_found(view.entity)

    record = {field.name: _default(view, field) for field in fields}
    return record | {r.name: [] if r.many else None for r, _ in followed}


def update_global(view: CallerView, data: Any, expected_version: Any = None) -> Record:
    view.require("update")
    expects_none = expected_version in (NO_VERSION, str(NO_VERSION))
    version = NO_VERSION if expects_none else read_version(view, expected_version)
    values = read_data(view, data)

    with atomic(view), ExitStack() as held:
        if not _exists(view, _any_row(view)):
            held.enter_context(first_row_lock(view))

        if (row := lock_row(view, (), "update", version)) is not None:
            return change(view, row, values)

        if _exists(view, locked(view, _any_row(view))):
            raise not_found(view.entity)

        if version not in (None, NO_VERSION):
            raise stale()

        assigned = read_assigned(view) or _first_key(view)
        return insert(view, read_data(view, data, assigned), assigned, "update")


def _any_row(view: CallerView) -> sa.Select[Any]:
    conditions = query_filter(view.entity.mapper, view.session)
    return sa.select(view.entity.key[0].expression).where(*conditions).limit(1)


def _exists(view: CallerView, statement: sa.Select[Any]) -> bool:
    return execute(view.session, view.entity, statement).first() is not None


def _first_key(view: CallerView) -> dict[str, Any]:
    """Return a fixed key, so that two concurrent calls can't both add a row."""
    field, *others = view.entity.key
    column = field.column

    if others or column is None or field.kind.name != "integer":
        return {}

    return {} if column.default or column.identity else {field.attribute: 1}


def _default(view: CallerView, field: Field) -> Any:
    """Return the value that the field would have in a new, empty row."""
    if field is view.entity.version:
        return NO_VERSION

    if field.column is None or field in view.entity.key:
        return None

    value = _default_value(view, field, field.column)
    return value if value is None or field.show is None else field.show(value)


def _default_value(view: CallerView, field: Field, column: sa.Column[Any]) -> Any:
    value = getattr(column.default or column.server_default, "arg", None)

    if isinstance(value, sa.TextClause):
        value = sa.literal_column(value.text)

    if isinstance(value, sa.ColumnElement):
        query = sa.select(sa.type_coerce(value, field.sql_type))
        value = view.session.scalar(
            query, bind_arguments={"mapper": view.entity.mapper}
        )
    elif callable(value):
        try:
            value = value(None)
        except AttributeError:
            return None  # It needs the context of an INSERT.

    if column.default is not None or not isinstance(value, str):
        return value

    # A server default is text, whatever the column's type.
    try:
        return field.kind.read(value, field.name)
    except ToolError:
        return None


T = TypeVar("T")
Data = Mapping[str, Any]
Names = Sequence[str] | None
_Functions = Mapping[str, Callable[..., Record]]


def _export(view: CallerView, /, **arguments: Any) -> Record:
    return files_of(view.ctx).export(view, **arguments)


_ON_COLLECTIONS: _Functions = {
    "list": list_records,
    "count": count_records,
    "aggregate": aggregate_records,
    "get": get_record,
    "export": _export,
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
    """One collection, for one caller. A failed operation raises ``ToolError``.

    Values may be JSON or Python's own. Unlike in a tool's arguments, text for a JSON
    column stays text, and floats and fractions of a second are left to the database to
    round. A write of several rows is limited to ``MCP_MAX_WRITE_ROWS``.
    """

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


class Registry:
    def __init__(self, declarations: Iterable[Declaration], settings: Settings) -> None:
        #: By kind, then by name.
        self.entities: dict[str, dict[str, Entity]] = {"collections": {}, "globals": {}}
        self._whole: dict[Entity, Exposure] = {}
        self._max_write_rows = settings.max_write_rows
        statements = StatementCache()

        for declared in declarations:
            entity = replace(resolve(declared), statements=statements)
            self.entities[declared.kind][declared.name] = entity
            self._whole[entity] = Exposure(
                entity,
                entity.fields,
                entity.relations,
                settings.max_page_size,
                settings.max_value_nodes,
            )

        link(self._whole, self.entities["collections"])

    def all_entities(self) -> list[Entity]:
        """Return the collections, then the globals."""
        return [entity for kind in self.entities.values() for entity in kind.values()]

    def check_clocks(
        self, zone: dt.tzinfo | None, engines: Iterable[sa.Engine]
    ) -> Iterator[str]:
        """Yield a warning for each column whose default is not on its supposed clock.

        :param zone: ``MCP_TIMEZONE``. If that is not set, such a column is an error.
        """
        clocks = {each.dialect: cache(partial(database_time, each)) for each in engines}

        for entity in self.all_entities():
            if (dialect := entity.declared.dialect) in clocks:
                for field in filter(_has_supposed_clock, entity.fields.values()):
                    where = f"The field {field.name!r} of {entity.declared}"
                    found = default_offsets(field.column, dialect.name, clocks[dialect])
                    yield from _clock_problems(where, field.kind.in_utc, zone, {*found})

    def collections(self, ctx: Context) -> Handles[Collection]:
        known = self.entities["collections"]
        limit = self._max_write_rows
        return Handles(
            known, lambda n: Collection(partial(self._view, known[n], ctx), limit)
        )

    def globals(self, ctx: Context) -> Handles[Global]:
        known = self.entities["globals"]
        return Handles(known, lambda n: Global(partial(self._view, known[n], ctx)))

    def _view(self, entity: Entity, ctx: Context) -> CallerView:
        return CallerView(
            self._whole[entity], ctx, lambda other, *_: self._whole[other]
        )


def _has_supposed_clock(field: Field) -> bool:
    """Whether it stores naive times, and neither its type nor its info says whose."""
    return (
        field.kind in (LOCAL_DATETIME, AWARE_UTC_DATETIME)
        and field.column is not None
        and "mcp_utc" not in field.column.info
        and not isinstance(field.column.type, sa.TypeDecorator)
    )


def _clock_problems(
    where: str, in_utc: bool, zone: dt.tzinfo | None, offsets: set[dt.timedelta]
) -> Iterator[str]:
    supposed = dt.timezone.utc if in_utc or zone is None else zone

    for offset in offsets - {dt.datetime.now(supposed).utcoffset()}:
        problem = f"{where} has a default in {dt.timezone(offset)}, not in {supposed}."

        if zone is None:
            raise ConfigurationError(
                f"{problem} Set MCP_TIMEZONE to the zone of the app's naive times, such"
                " as 'Europe/Rome'."
            )

        info = {"mcp_utc": not offset}
        yield f"{problem} Correct MCP_TIMEZONE, or give the column info={info}."
