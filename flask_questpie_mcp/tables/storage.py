"""Where one app's ``mcp_*`` tables are, and how to connect to them."""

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
from ..data.db.error_codes import public_failure
from ..errors import ConfigurationError
from .definitions import VERSION, metadata, now

_MIGRATE = "Run 'flask db migrate' and 'flask db upgrade'."

_PRUNE_SECONDS = 60
_PRUNE_ROWS = 500


class Tables:
    """Apart from :meth:`enable`, every method needs an app context."""

    enabled = False

    def __init__(self, app: Flask, database: Database) -> None:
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
        if monotonic() >= self._prune_at.get(table, 0):
            self._prune_at[table] = monotonic() + _PRUNE_SECONDS

            if _delete_expired(connection, table) == _PRUNE_ROWS:
                self._prune_at[table] = 0

        row = {"version": VERSION, "created_at": now(), **values}
        connection.execute(table.insert(), row)

    def missing(self) -> list[str]:
        """Return the names of the tables that the database lacks."""
        with self.engine.connect() as connection:
            inspector = sa.inspect(connection)
            return [name for name in metadata.tables if not inspector.has_table(name)]

    def missing_columns(self) -> list[str]:
        """Return each column that an existing table lacks, as ``table.column``."""
        missing = []

        with self.engine.connect() as connection:
            inspector = sa.inspect(connection)

            for name in filter(inspector.has_table, metadata.tables):
                found = {each["name"].lower() for each in inspector.get_columns(name)}
                needed = metadata.tables[name].columns.keys()
                missing += [f"{name}.{each}" for each in needed if each not in found]

        return missing

    def how_to_create(self) -> str:
        """Say how to create the tables, with the tools that this app has."""
        if not self._has_app_metadata():
            return "Run 'flask mcp init-db'."

        if "migrate" in self._app.extensions:
            return _MIGRATE

        return (
            "Run 'flask mcp init-db', or call 'db.create_all()' after"
            " 'QuestpieMCP(app)' and any task declarations."
        )

    def how_to_add_columns(self) -> str:
        if self._has_app_metadata() and "migrate" in self._app.extensions:
            return _MIGRATE

        return (
            "Add each column as 'mcp.metadata' defines it. Or drop its table, which"
            " loses the rows, and run 'flask mcp init-db'."
        )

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

        # The write lock keeps workers that start together from creating a table twice.
        with engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            metadata.create_all(connection)

        return engine

    def _require(self, connection: sa.Connection, tables: tuple[sa.Table, ...]) -> None:
        for table in tables:
            if (key := (connection.engine, table)) in self._found:
                continue

            if not sa.inspect(connection).has_table(table.name):
                raise ConfigurationError(
                    f"The table {table.name!r} does not exist. {self.how_to_create()}"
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


def _delete_expired(connection: sa.Connection, table: sa.Table) -> int:
    expired = sa.select(table.c.id).where(table.c.expires_at < now())
    ids = connection.scalars(expired.limit(_PRUNE_ROWS)).all()

    if not ids:
        return 0

    # Locked by key, so that MySQL locks no gap, and never waited for.
    locking = expired.where(table.c.id.in_(ids)).with_for_update(skip_locked=True)
    delete = table.delete().where(table.c.id.in_(connection.scalars(locking).all()))

    if connection.dialect.name == "sqlite":  # It locks no row, so one may be renewed.
        delete = delete.where(table.c.expires_at < now())

    return connection.execute(delete).rowcount
