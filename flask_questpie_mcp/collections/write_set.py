"""Decides when writes of one kind to one collection may share a flush and its checks.

A set must store and answer what its writes would one at a time. So each write is still
made in its turn, with all of the app's rules, validators and hooks. Only its flush and
the checks after it may wait for the next writes, and only while nothing could tell.
Hooks can't be run again, since a rollback undoes only their SQL. So whether a write may
wait is settled before it does:

- The first write never waits, which shows what a flush does. Nor does the first to
  change anything or to use a column's default, nor one with a subquery for a value.
- None waits if the app listens to the flush, as an event may run SQL for any one row.
- Before any other SQL runs, or the app flushes, the waiting writes are stored. So a
  rule, validator or hook that counts rows counts them too.
- The rest go one at a time once a write may depend on another: the app has read the
  set's table or has written, one of our statements or of the flush's looks at other
  rows of that table, or a rule gives another result. So they do if a write changes
  another object or a unique column, since a flush doesn't keep the order of updates.
- They do from the start if the table has a trigger, or a delete can cascade.

If waiting writes fail, or their flush reads their table after all, :class:`Undo` is
raised. The set is then rolled back and tried one at a time, only to find the first
write that fails. It fails even if none does.

SQL is judged by the tables that it names, so a view or a function is opaque. Even then,
the app's query sees all earlier writes, and no row is left outside its rule.

MySQL shows a table's triggers only to a user with the ``TRIGGER`` privilege.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from sqlalchemy.orm import Mapper
from sqlalchemy.sql import visitors

from .. import compat
from ..db.drivers import MYSQL

if TYPE_CHECKING:
    from .access import CallerView, Decision
    from .entities import Entity
    from .rule_results import Parsed
    from .write import Write

_LOCKING = re.compile(r" FOR (NO KEY )?UPDATE OF .*")
_ROW_EVENTS = {
    "create": ("before_insert", "after_insert"),
    "update": ("before_update", "after_update"),
    "delete": ("before_delete", "after_delete"),
}
_FLUSH_EVENTS = (
    *("before_flush", "after_flush", "after_flush_postexec"),
    *("pending_to_persistent", "persistent_to_deleted"),
)


class Undo(BaseException):
    """Some write of the set has failed. It passes the app's ``except Exception``."""


class WriteSet:
    """The writes under one savepoint. Until :meth:`watch`, none of them waits."""

    #: Whether the first write has been stored, and later ones may wait.
    may_wait = False
    #: Whether :meth:`watch` has seen nothing yet by which writes could depend.
    _independent = _has_stored = _has_updated = False
    #: The entity that one of our statements is selecting, and whether we are flushing.
    _selecting: Entity | None = None
    _flushing = _storing_many = False
    _undo: Undo | None = None
    #: What the waiting writes do.
    action: str | None = None
    #: On MySQL, whether the table has the model's key, once that has been looked up.
    has_primary_index: bool | None = None

    def __init__(self, read_back: bool = True, is_open: bool = False) -> None:
        #: Whether results have the rows' fields, or only their keys.
        self.read_back = read_back
        #: Whether its savepoint has begun, and not ended.
        self.is_open = is_open
        #: Rows that are locked and loaded ahead of their writes, by key.
        self.locked: dict[tuple[Any, ...], Any] = {}
        #: The foreign keys that are known to be readable, and under which decision.
        self.readable: dict[Hashable, tuple[Decision, set[tuple[Any, ...]]]] = {}
        #: The filters that rules have returned, since most do so for every write.
        self.parsed: Parsed = {}
        self._waiting: list[Write] = []
        self._changes = 0

    @contextmanager
    def watch(
        self,
        view: CallerView,
        store: Callable[[Sequence[Write], Callable[[], None]], None],
        look_ahead: Callable[[CallerView], None],
    ) -> Iterator[None]:
        """Let the block's writes wait, and store the last of them at its end.

        :param store: Takes writes and the function that flushes them.
        :param look_ahead: Fills :attr:`locked` and :attr:`readable`.
        """
        self._view, self._store, self._look_ahead = view, store, look_ahead
        self._session, connection = view.session, view.connection()
        self._flush, self._independent = self._session.flush, True
        self._names = [
            re.compile(rf"\b{re.escape(table.name)}\b(?![\"`]?\.)", re.I)
            for table in _tables(view.entity.mapper)
        ]
        self._untried_defaults = _computed_defaults(view.entity.mapper)
        # An autoflush, a savepoint and a deferred commit all call this.
        attributes = vars(self._session)
        outer = {"flush": attributes["flush"]} if "flush" in attributes else {}
        attributes["flush"] = self._flush_for_app
        watch = self._before_statement

        try:
            with compat.listening(connection, "before_cursor_execute", watch):
                try:
                    yield
                except Exception:
                    self.store_waiting()  # An earlier write's error comes first.
                    raise

                self.store_waiting()
        finally:
            del attributes["flush"]
            attributes.update(outer)
            self._forget()

    def join(self, view: CallerView, action: str) -> None:
        """Begin a write, whose view has the results of its own run of the rules."""
        if self.may_wait:
            if view is not self._view and not _has_same_access(view, self._view):
                self.stop()
        elif self._independent and self._has_stored:
            self._view, self.action = view, action
            view.decision(action)
            self._unique = _unique_attributes(view.entity.mapper)
            self._has_listeners = _app_listens(view, action)

            with self._undoing(), self.selecting(view.entity):
                self._independent &= not _database_acts(view, action)

            if self._independent:
                self.may_wait = True

                with self._undoing():
                    self._look_ahead(view)

    def defer(self, write: Write) -> bool:
        """Let a write wait if it can. Otherwise, the caller must flush it now."""
        may_run_sql = self._independent and self._may_run_sql(write)

        if self.may_wait and not write.is_alone:
            total, own = compat.count_changes(self._session, write.row)

            if total == self._changes + own and not self._changes_unique(write):
                if may_run_sql or self._has_listeners:
                    self.store_waiting()
                    return False

                self._waiting.append(write)
                self._changes = total
                return True

        if self.may_wait or write.is_alone:
            self.stop()

        self._has_stored = True
        return False

    def store_waiting(self) -> None:
        """Flush and check the waiting writes, but not the one that is being made."""
        if self._undo is not None:  # The app has caught it.
            raise self._undo

        if not self._waiting or self._flushing:
            return

        writes, self._waiting, self._changes = self._waiting, [], 0
        rows = [write.row for write in writes]

        with self._undoing(), compat.only_changes_of(self._session, rows):
            self._storing_many = len(writes) > 1
            self._store(writes, self._flush)
            self._storing_many = False

            if self._undo is not None:
                raise self._undo

    def stop(self) -> None:
        """Go on one at a time."""
        self.store_waiting()
        self._forget()

    @contextmanager
    def selecting(self, entity: Entity) -> Iterator[None]:
        """Mark the block's statements as our own, on this entity's rows."""
        self.store_waiting()
        outer, self._selecting = self._selecting, entity

        try:
            yield
        finally:
            self._selecting = outer

    def flush(self, flush: Callable[[], None]) -> None:
        """Run a flush of our own."""
        self._flushing = True

        try:
            flush()
        finally:
            self._flushing = False

        # A listener has made changes for the next flush.
        if self._independent and compat.count_changes(self._session)[0]:
            self._forget()

    @contextmanager
    def _undoing(self) -> Iterator[None]:
        """Around work for several writes, whose error may belong to any of them."""
        try:
            yield
        except Undo as undo:
            self._undo = undo
            raise
        except Exception as error:
            self._undo = Undo()
            raise self._undo from error

    def _forget(self) -> None:
        self.may_wait = self._independent = False
        self.locked.clear()
        self.readable.clear()

    def _flush_for_app(self, *args: Any) -> None:
        self.store_waiting()
        self._flush(*args)

    def _before_statement(
        self,
        connection: sa.Connection,
        cursor: Any,
        sql: str,
        values: Any,
        context: Any,
        many: bool,
    ) -> None:
        if not (self._independent or self._storing_many) or sql.startswith("ROLLBACK"):
            return

        is_select = sql.startswith(("SELECT", "SHOW"))
        text = _LOCKING.sub("", sql) if is_select else sql
        # A statement names each table once for the rows that it is about.
        named = max(len(name.findall(text)) for name in self._names)

        if self._flushing:
            is_own = compat.is_flush_statement(connection, context.execution_options)
            is_independent = is_own and not is_select and named == 1
        elif self._selecting is not None:
            is_own = self._selecting is self._view.entity
            is_independent = is_select and named <= is_own
        else:
            self.store_waiting()
            is_own, is_independent = False, is_select and not named

        if not is_independent:
            self._forget()

        # Not 'Undo' itself, for which SQLAlchemy could drop the connection.
        if self._storing_many and named > is_own:
            self._undo = Undo()
            raise RuntimeError("These rows must be written one at a time.")

    def _may_run_sql(self, write: Write) -> bool:
        """Whether its flush may run SQL that no earlier write's has shown."""
        values, untried = vars(write.row), self._untried_defaults

        if write.action == "update" and not self._has_updated:
            self._has_updated = self._session.is_modified(write.row)

            if self._has_updated:
                return True
        elif untried and write.action == "create":
            if used := {name for name in untried if values.get(name) is None}:
                untried -= used
                return True

        return any(
            isinstance(part, sa.Select | sa.TextClause)
            for value in values.values()
            if isinstance(value, sa.ClauseElement)
            for part in visitors.iterate(value)
        )

    def _changes_unique(self, write: Write) -> bool:
        return write.action == "update" and any(
            sa.inspect(write.row).attrs[name].history.has_changes()
            for name in compat.touched_attributes(write.row) & self._unique
        )


def same_decision(one: Decision, other: Decision) -> bool:
    """Whether two results of a rule are known to admit the same rows."""
    if one is other:
        return True

    if isinstance(one, sa.ColumnElement) or isinstance(other, sa.ColumnElement):
        return type(one) is type(other) and one.compare(other)  # type: ignore[union-attr, arg-type]

    return one == other


def _has_same_access(view: CallerView, first: CallerView) -> bool:
    return view.readable == first.readable and all(
        same_decision(view.decision(action), decision)
        for action, decision in first.decisions.items()
    )


def _tables(mapper: Mapper[Any]) -> list[Any]:
    mappers = mapper.base_mapper.self_and_descendants
    return list({table: None for each in mappers for table in each.tables})


def _unique_attributes(mapper: Mapper[Any]) -> set[str]:
    """Return the attributes by which two rows of the model can conflict."""
    columns: set[Any] = set()

    for table in _tables(mapper):
        for each in (
            *getattr(table, "constraints", ()),
            *getattr(table, "indexes", ()),
        ):
            if isinstance(each, sa.UniqueConstraint | sa.PrimaryKeyConstraint):
                columns.update(each.columns)
            elif each.__visit_name__ == "exclude_constraint":
                columns.update(table.columns)
            elif isinstance(each, sa.Index) and each.unique:
                # An expression or a condition may be of any of the table's columns.
                is_plain = not each.kwargs and {*each.expressions} == {*each.columns}
                columns.update(each.columns if is_plain else table.columns)

    return {
        attribute.key
        for each in mapper.self_and_descendants
        for attribute in each.column_attrs
        if columns.intersection(attribute.columns)
    }


def _computed_defaults(mapper: Mapper[Any]) -> set[str]:
    """Return the attributes whose default is a function, SQL or the database's."""
    return {
        name
        for name, column in mapper.columns.items()
        if isinstance(column, sa.Column)
        and (column.server_default or (column.default and not column.default.is_scalar))
    }


def _app_listens(view: CallerView, action: str) -> bool:
    mappers = view.entity.mapper.self_and_descendants
    return compat.has_foreign_listeners(view.session, _FLUSH_EVENTS) or any(
        compat.has_foreign_listeners(each, _ROW_EVENTS[action]) for each in mappers
    )


def _database_acts(view: CallerView, action: str) -> bool:
    """Whether the database may do more for a write than its statement says."""
    tables, connection = _tables(view.entity.mapper), view.connection()

    if not all(isinstance(table, sa.Table) for table in tables):
        return True

    # Rows of one table that refer to each other must be deleted in order, too.
    if action == "delete" and any(
        (key.ondelete or other in tables)
        and any(key.target_fullname.split(".")[-2:-1] == [t.name] for t in tables)
        for other in tables[0].metadata.tables.values()
        for key in other.foreign_keys
    ):
        return True

    return any(_has_trigger(connection, table) for table in tables)


def _has_trigger(connection: sa.Connection, table: sa.Table) -> bool:
    dialect, schema = connection.dialect, connection.schema_for_object(table)

    if dialect.name == "postgresql":
        source = (
            "pg_trigger JOIN pg_class ON pg_class.oid = tgrelid"
            " WHERE relname = :name AND NOT tgisinternal"
        )
    elif dialect.name in MYSQL:
        source = (
            "information_schema.triggers WHERE event_object_table = :name"
            " AND event_object_schema = COALESCE(:schema, DATABASE())"
        )
    elif dialect.name == "sqlite":
        database = dialect.identifier_preparer.quote_schema(schema or "main")
        source = (
            f"{database}.sqlite_master"
            " WHERE type = 'trigger' AND tbl_name = :name COLLATE NOCASE"
        )
    else:
        return True

    query = sa.text(f"SELECT 1 FROM {source} LIMIT 1")
    return bool(connection.scalar(query, {"name": table.name, "schema": schema}))
