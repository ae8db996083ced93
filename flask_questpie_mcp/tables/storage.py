"""Where one app's ``mcp_*`` tables are, how to connect to them, and their upgrade.

No version of the schema is stored. An upgrade compares the definitions with the
database and adds each missing part in a step of its own, so it can be repeated, or
resumed after any step, whether or not the database can roll DDL back.

Several apps may share the tables, with different users under the same ids. Each row
therefore has its app's key, except those that format 1 wrote.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Any

import sqlalchemy as sa
from flask import Flask, appcontext_pushed

from ..concurrency import PerProcess
from ..data.db.database import Database
from ..data.db.drivers import MYSQL
from ..data.db.error_codes import public_failure
from ..errors import ConfigurationError, logger
from .definitions import VERSION, digest, metadata, now

_Part = sa.Table | sa.Column[Any] | sa.Index

_PRUNE_SECONDS = 60
_PRUNE_ROWS = 500


class Tables:
    """Apart from :meth:`enable`, every method needs an app context."""

    enabled = False

    def __init__(self, app: Flask, database: Database, app_id: str) -> None:
        self.app_key = digest(app_id)
        self._app = app
        self._database = database
        self._file = Path(app.instance_path, "mcp.sqlite")
        self._file_engine = PerProcess(self._create_file_engine)
        self._found: set[tuple[sa.Engine, sa.Table]] = set()
        self._prune_at: dict[sa.Table, float] = {}

    def enable(self) -> None:
        """Add the tables to Flask-SQLAlchemy's metadata, now or once it is set up."""
        self.enabled = True

        if "sqlalchemy" in self._app.extensions:
            self._join_metadata(self._app)
        else:  # 'create_all' and 'flask db' both push an app context first.
            appcontext_pushed.connect(self._join_metadata, self._app)

    @property
    def engine(self) -> sa.Engine:
        """The app's default engine, or else one for a file in its instance folder."""
        return self._database.default_engine() or self._file_engine.get()

    @contextmanager
    def begin(self, *tables: sa.Table) -> Iterator[sa.Connection]:
        """Use these tables in a transaction of their own.

        Don't hold the session's connection meanwhile. Requests that each wait for a
        second connection can drain the pool, and SQLite has only one writer.
        """
        with self.engine.begin() as connection:
            self._require(connection, tables)
            yield connection

    def join_session(self, *tables: sa.Table) -> sa.Connection | None:
        """Return the session's connection, so that rows commit with the current call.

        Return ``None`` if the app has no database.
        """
        if (engine := self._database.default_engine()) is None:
            return None

        connection = self._database.session().connection({"bind": engine})
        self._require(connection, tables)
        return connection

    def insert(self, connection: sa.Connection, table: sa.Table, **values: Any) -> None:
        """Add a row. Now and then this also deletes the table's expired rows."""
        row = {"version": VERSION, "created_at": now(), "app_key": self.app_key}
        connection.execute(table.insert(), row | values)

        # Afterwards: on MySQL, two that each locked a gap and then inserted deadlock.
        if monotonic() >= self._prune_at.get(table, 0):
            self._prune_at[table] = monotonic() + _PRUNE_SECONDS

            if _delete_expired(connection, table) == _PRUNE_ROWS:
                self._prune_at[table] = 0

    def key(self, text: str) -> str:
        """Return a digest that differs from another app's of the same text."""
        return digest(self.app_key + text)

    def may_own(self, table: sa.Table) -> sa.ColumnElement[bool]:
        """Match this app's rows, and those that name no app."""
        return (table.c.app_key == self.app_key) | table.c.app_key.is_(None)

    def missing(self) -> list[str]:
        """Name the tables, columns and indexes that the database lacks."""
        return list(_missing_parts(self.engine))

    def upgrade(self) -> Iterator[str]:
        """Add what the database lacks, and yield each part's name once it is there."""
        return _upgrade(self.engine)

    def how_to_add(self, missing: list[str]) -> str:
        """Say how to add these parts, with the tools that this app has."""
        if self._has_app_metadata():
            if "migrate" in self._app.extensions:
                return "Run 'flask db migrate' and 'flask db upgrade'."

            if metadata.tables.keys() >= set(missing):  # It alters no table.
                return (
                    "Run 'flask mcp init-db', or call 'db.create_all()' after"
                    " 'QuestpieMCP(app)' and any task declarations."
                )

        return "Run 'flask mcp init-db'."

    def prune(self, table: sa.Table) -> int:
        """Delete all of a table's expired rows, and return how many there were."""
        total, count = 0, _PRUNE_ROWS

        while count == _PRUNE_ROWS:
            with self.begin(table) as connection:
                total += (count := _delete_expired(connection, table))

        return total

    def _has_app_metadata(self) -> bool:
        return hasattr(self._app.extensions.get("sqlalchemy"), "metadata")

    def _join_metadata(self, app: Flask, **extra: Any) -> None:
        if (db := app.extensions.get("sqlalchemy")) is None:
            return

        appcontext_pushed.disconnect(self._join_metadata)

        # Flask-SQLAlchemy-Lite has no metadata.
        if (target := getattr(db, "metadata", None)) is None:
            return

        # Our statements name no schema, so the copies must not take the app's.
        schema, target.schema = target.schema, None

        for table in metadata.tables.values():
            if table.name not in target.tables:
                table.to_metadata(target)

        target.schema = schema

    def _create_file_engine(self) -> sa.Engine:
        url = sa.URL.create("sqlite", database=str(self._file))
        engine = sa.create_engine(url, poolclass=sa.NullPool)
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._file.touch(0o600)

        for name in _upgrade(engine):
            logger.debug("Added %s to %s.", name, self._file)

        return engine

    def _require(self, connection: sa.Connection, tables: tuple[sa.Table, ...]) -> None:
        for table in tables:
            if (key := (connection.engine, table)) in self._found:
                continue

            parts = _missing_from(sa.inspect(connection), table)

            # Not an index, which may be in the making on a large table.
            if missing := [k for k, v in parts.items() if not isinstance(v, sa.Index)]:
                raise ConfigurationError(
                    f"The database lacks {', '.join(missing)}."
                    f" {self.how_to_add(missing)}"
                )

            self._found.add(key)


@contextmanager
def as_tool_errors(*codes: str) -> Iterator[None]:
    """Raise a database error as a ``ToolError``, if it maps to one of these codes."""
    try:
        yield
    except sa.exc.SQLAlchemyError as error:
        if (public := public_failure(error)) and public.code in codes:
            raise public from error

        raise


def _missing_parts(engine: sa.Engine) -> dict[str, _Part]:
    with engine.connect() as connection:
        inspector = sa.inspect(connection)
        return {
            name: part
            for table in metadata.tables.values()
            for name, part in _missing_from(inspector, table).items()
        }


def _missing_from(inspector: sa.Inspector, table: sa.Table) -> dict[str, _Part]:
    """Return the missing parts by name, in an order in which they can be added."""
    if not inspector.has_table(table.name):
        return {table.name: table}

    present = [*inspector.get_columns(table.name), *inspector.get_indexes(table.name)]
    found = {str(each["name"]).lower() for each in present}
    indexes = sorted(table.indexes, key=lambda index: str(index.name))
    parts: list[sa.Column[Any] | sa.Index] = [*table.columns, *indexes]
    return {f"{table.name}.{p.name}": p for p in parts if p.name not in found}


def _upgrade(engine: sa.Engine) -> Iterator[str]:
    # Twice, in case a new table was left without one of its indexes.
    for _ in range(2):
        for name, part in _missing_parts(engine).items():
            try:
                with engine.begin() as connection:
                    _add(connection, part)
            except sa.exc.DBAPIError:
                if name in _missing_parts(engine):  # Or else another process added it.
                    raise

            yield name


def _add(connection: sa.Connection, part: _Part) -> None:
    if not isinstance(part, sa.Column):
        part.create(connection)
    elif part.nullable:
        column = sa.schema.CreateColumn(part).compile(connection)
        connection.exec_driver_sql(f"ALTER TABLE {part.table.name} ADD {column}")
    else:
        raise ConfigurationError(
            f"The database lacks {part}, which every row needs a value for. Add it as"
            " 'mcp.metadata' defines it. Or drop its table, which loses the rows, and"
            " run 'flask mcp init-db'."
        )


def _delete_expired(connection: sa.Connection, table: sa.Table) -> int:
    expired = sa.select(table.c.id).where(table.c.expires_at < now())
    ids = connection.scalars(expired.limit(_PRUNE_ROWS)).all()

    if not ids:
        return 0

    # Never waited for. MySQL must use the key, here and for each DELETE: it would scan
    # a small table, and lock every gap that the other calls insert into.
    locking = expired.where(table.c.id.in_(ids)).with_for_update(skip_locked=True)

    if connection.dialect.name in MYSQL:
        locking = locking.with_hint(table, "FORCE INDEX (PRIMARY)")

    if not (keys := [{"key": id} for id in connection.scalars(locking)]):
        return 0

    # SQLite locks no row, so one may have been renewed.
    is_due = (table.c.id == sa.bindparam("key")) & (table.c.expires_at < now())
    return connection.execute(table.delete().where(is_due), keys).rowcount
