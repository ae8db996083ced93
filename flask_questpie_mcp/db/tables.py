"""The extension's ``mcp_*`` tables: their definitions, connections and upgrade.

The definitions are copied into apps' migrations, so they use only SQLAlchemy's own
types, name every index and have no foreign keys. Times are Unix milliseconds. MySQL
ignores case in text, so anything from outside is looked up by its :func:`digest`.

A new format only adds tables, indexes and nullable columns, so the release before it
runs on the new tables during a deploy. Each row has a version, but the schema has none.
:meth:`Tables.upgrade` compares the definitions with the database and adds each missing
part in a step of its own. So it can be repeated, or resumed after any step, whether or
not the database can roll DDL back.

Several apps may share the tables, with different users under the same ids. Each row
therefore has its app's key, except those that format 1 wrote. Statements name the
tables' schema, since the app may have pointed its connection at a tenant's.

An :class:`IdempotencyKey` is stored in the transaction of the call that used it, so it
is kept exactly if that call's writes are.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from functools import partial
from hashlib import sha256
from pathlib import Path
from time import monotonic
from typing import Any, cast

import msgspec
import sqlalchemy as sa
from flask import Flask, appcontext_pushed
from sqlalchemy.exc import DBAPIError
from sqlalchemy.schema import SchemaItem

from ..concurrency import PerProcess
from ..context import Context, owner_of
from ..errors import ConfigurationError, ToolError, logger
from .drivers import MYSQL
from .errors import public_failure
from .session import Database
from .transaction import roll_back, unguarded

#: The newest format. A release leaves alone the rows of a later one than it knows, so a
#: row that an earlier release can use as it is keeps that release's number.
VERSION = 2
DAY = 86_400_000

metadata = sa.MetaData()


def digest(text: str) -> str:
    """Return a fixed-length key for a token, a principal's id or other outside text."""
    return sha256(text.encode(errors="surrogatepass")).hexdigest()


def now() -> int:
    return int(time.time() * 1000)


def as_datetime(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, timezone.utc)


def _table(name: str, *items: SchemaItem) -> sa.Table:
    """Define a table. Its rows are pruned after ``expires_at``, unless that is NULL."""
    return sa.Table(
        name,
        metadata,
        sa.Column("id", sa.String(64), primary_key=True),
        sa.Column("version", sa.SmallInteger, nullable=False),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("expires_at", sa.BigInteger),
        # The digest of MCP_APP_ID. NULL in a row that format 1 wrote.
        sa.Column("app_key", sa.String(64)),
        *items,
        sa.Index(f"ix_{name}_expires_at", "expires_at"),
    )


audit = _table(
    "mcp_audit",
    sa.Column("principal_key", sa.String(64)),
    sa.Column("principal_id", sa.Text),
    sa.Column("client_id", sa.Text),
    sa.Column("tool", sa.String(128), nullable=False),
    # "ok", "input_required", "unfinished" or a public error code.
    sa.Column("outcome", sa.String(32), nullable=False),
    sa.Column("may_have_committed", sa.Boolean, nullable=False),
    sa.Column("correlation_id", sa.String(32), nullable=False),
    # Each collection's name, with the keys of the rows that were written.
    sa.Column("writes", sa.JSON, nullable=False),
    sa.Column("tenant_key", sa.String(64)),
    sa.Column("tenant", sa.Text),
    sa.Column("connection_id", sa.String(64)),
    sa.Column("approved_by", sa.Text),
    sa.Index("ix_mcp_audit_app", "app_key", "created_at"),
    sa.Index("ix_mcp_audit_principal", "principal_key", "created_at"),
    sa.Index("ix_mcp_audit_tenant", "tenant_key", "created_at"),
    sa.Index("ix_mcp_audit_connection", "connection_id", "created_at"),
)

tasks = _table(
    "mcp_tasks",
    # The digest of the principal and the client. NULL for an anonymous caller.
    sa.Column("owner_key", sa.String(64)),
    # An unfinished task holds a slot, so no race can take a caller over the limit.
    sa.Column("limit_key", sa.String(64), nullable=False),
    sa.Column("slot", sa.Integer),
    sa.Column("tool", sa.String(128), nullable=False),
    # "queued", "running", "input_required", "completed", "failed" or "cancelled".
    sa.Column("status", sa.String(16), nullable=False),
    sa.Column("revision", sa.Integer, nullable=False),
    sa.Column("updated_at", sa.BigInteger, nullable=False),
    # The task has failed if it still has this status by then.
    sa.Column("due_at", sa.BigInteger, nullable=False),
    sa.Column("lease_id", sa.String(64)),
    sa.Column("may_have_committed", sa.Boolean, nullable=False),
    sa.Column("correlation_id", sa.String(32), nullable=False),
    # Each is JSON text inside a JSON string. MySQL's TEXT is too short, and its JSON
    # would reorder keys and limit their depth.
    sa.Column("request", sa.JSON(none_as_null=True)),
    sa.Column("questions", sa.JSON(none_as_null=True)),
    sa.Column("outcome", sa.JSON(none_as_null=True)),
    # When its caller was first given the outcome.
    sa.Column("fetched_at", sa.BigInteger),
    sa.Index("ix_mcp_tasks_slot", "limit_key", "slot", unique=True),
)

# A row for each run of a task. Under snapshot isolation, a heartbeat that changed the
# task's own row would keep the run's transaction from completing it.
task_leases = _table(
    "mcp_task_leases",
    # NULL on SQLite, where only the task's 'due_at' counts.
    sa.Column("ends_at", sa.BigInteger),
    sa.Column("progress", sa.Text),
)

idempotency_keys = _table(
    "mcp_idempotency_keys",
    # The digest of the steps. The id is that of the principal, the client and the key.
    sa.Column("request", sa.String(64), nullable=False),
    sa.Column("result", sa.JSON, nullable=False),
)

approvals = _table(
    "mcp_approvals",
    # "waiting", "approved", "declined", "used" or "outdated".
    sa.Column("status", sa.String(16), nullable=False),
    # The digest of the caller, tool and arguments, until a later row takes it.
    sa.Column("call_key", sa.String(64)),
    # A waiting row holds a slot, so no race can take a user over the limit.
    sa.Column("user_key", sa.String(64), nullable=False),
    sa.Column("slot", sa.Integer),
    sa.Column("tenant_key", sa.String(64)),
    sa.Column("has_approver", sa.Boolean, nullable=False),
    # The id of the person who decided, and the correlation id of the call that used it.
    sa.Column("decided_by", sa.Text),
    sa.Column("used_by", sa.String(32)),
    # Who asks for what, and the change itself. Each is encrypted, as a JSON string.
    sa.Column("request", sa.JSON, nullable=False),
    sa.Column("shown", sa.JSON(none_as_null=True)),
    sa.Index("ix_mcp_approvals_call", "call_key", unique=True),
    sa.Index("ix_mcp_approvals_slot", "user_key", "slot", unique=True),
    sa.Index("ix_mcp_approvals_waiting", "status", "tenant_key"),
)

# The id is the digest of the client's. A client that has had a grant never expires.
clients = _table(
    "mcp_clients",
    sa.Column("client_id", sa.Text, nullable=False),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("redirect_uris", sa.JSON, nullable=False),
    # NULL for a public client.
    sa.Column("secret_hash", sa.String(64)),
    # When its metadata document must be fetched again. NULL for a registered client.
    sa.Column("stale_at", sa.BigInteger),
)

# One sign-in, or one personal token. Deleting the row revokes its tokens. The rows
# of one user, client and tenant are one connection.
connections = _table(
    "mcp_connections",
    # "pending" until its code is exchanged, then "oauth". Or "personal".
    sa.Column("kind", sa.String(16), nullable=False),
    sa.Column("principal_key", sa.String(64), nullable=False),
    sa.Column("principal_id", sa.Text, nullable=False),
    sa.Column("client_id", sa.Text, nullable=False),
    # The digest of the endpoint's URL.
    sa.Column("resource_key", sa.String(64), nullable=False),
    # Separated by spaces.
    sa.Column("scopes", sa.Text, nullable=False),
    # The client's name and its redirect's host, as the user saw them.
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("destination", sa.Text),
    sa.Column("last_used_at", sa.BigInteger),
    # The login that granted it, encrypted, as a JSON string.
    sa.Column("login", sa.JSON(none_as_null=True)),
    # The table of the user's model, and the digest of that and their primary key.
    sa.Column("user_table", sa.String(255)),
    sa.Column("user_key", sa.String(64)),
    sa.Column("tenant_key", sa.String(64)),
    sa.Column("tenant", sa.Text),
    # What the user was offered and didn't grant.
    sa.Column("withheld_scopes", sa.Text),
    # The connection's id, which is that of its first row.
    sa.Column("shared_id", sa.String(64)),
    sa.Index("ix_mcp_connections_principal", "principal_key", "created_at"),
    sa.Index("ix_mcp_connections_tenant", "tenant_key", "created_at"),
    sa.Index("ix_mcp_connections_shared", "shared_id"),
    sa.Index("ix_mcp_connections_user", "user_key"),
)

# The id is the token's digest. There is no foreign key, so that revoking and pruning
# lock no token. A token without a connection is invalid, and expires like any other.
tokens = _table(
    "mcp_tokens",
    # "code", "access" or "refresh".
    sa.Column("kind", sa.String(16), nullable=False),
    sa.Column("connection_id", sa.String(64), nullable=False),
    sa.Column("scopes", sa.Text, nullable=False),
    # When a refresh token was first rotated.
    sa.Column("used_at", sa.BigInteger),
    # A code's S256 challenge, and the redirect URI if its request had one.
    sa.Column("code_challenge", sa.String(128)),
    sa.Column("redirect_uri", sa.Text),
    sa.Index("ix_mcp_tokens_connection", "connection_id"),
)

# The id is the digest of the secret in the link's URL.
links = _table(
    "mcp_links",
    sa.Column("limit_key", sa.String(64), nullable=False),
    # The saved request, encrypted, as a JSON string.
    sa.Column("request", sa.JSON, nullable=False),
    sa.Index("ix_mcp_links_limit", "limit_key"),
)

uploads = _table(
    "mcp_uploads",
    # The digest of the principal, the client and the tenant.
    sa.Column("owner_key", sa.String(64), nullable=False),
    sa.Column("limit_key", sa.String(64), nullable=False),
    # Both are NULL until the file has arrived. "about" is its encrypted name and type.
    sa.Column("size", sa.BigInteger),
    sa.Column("about", sa.Text),
    sa.Index("ix_mcp_uploads_limit", "limit_key"),
)

# The id is the digest of the upload's id and the chunk's position.
upload_chunks = _table(
    "mcp_upload_chunks", sa.Column("data", sa.LargeBinary, nullable=False)
)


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
        #: The schema that each table was found in, or ``None`` to name none.
        self._found: dict[tuple[sa.Dialect, sa.Table], str | None] = {}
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
            yield connection.execution_options(**self._locate(connection, tables))

    @contextmanager
    def begin_apart(self, *tables: sa.Table) -> Iterator[sa.Connection]:
        """Roll the session back, and begin a transaction that is no part of a call."""
        self._database.return_connection()

        with (
            as_tool_errors("busy", "conflict"),
            unguarded(),
            self.begin(*tables) as own,
        ):
            yield own

    @contextmanager
    def join_or_begin(self, *tables: sa.Table) -> Iterator[sa.Connection]:
        """Use the session's transaction, which has what the app's hooks set up in it.

        An app with no database gets a transaction that is no part of a call.
        """
        if (connection := self.join_session(*tables)) is not None:
            yield connection
        else:
            with unguarded(), self.begin(*tables) as connection:
                yield connection

    def join_session(self, *tables: sa.Table) -> sa.Connection | None:
        """Return the session's connection, so that rows commit with the current call.

        Return ``None`` if the app has no database.
        """
        if (engine := self._database.default_engine()) is None:
            return None

        session = self._database.session()

        # A tenant's session may use a copy of the engine that has other options.
        with suppress(sa.exc.UnboundExecutionError):
            if (
                isinstance(bind := session.get_bind(), sa.Engine)
                and bind.pool is engine.pool
            ):
                engine = bind

        connection = session.connection({"bind": engine})
        return cast(
            sa.Connection, _Shared(connection, self._locate(connection, tables))
        )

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

    def _locate(
        self, connection: sa.Connection, tables: tuple[sa.Table, ...]
    ) -> dict[str, Any]:
        """Return the execution options that reach these tables, or raise.

        They name the schema, since the app may have pointed the connection at a
        tenant's, which may even hold empty copies of the tables.
        """
        schemas = {self._schema_of(connection, table) for table in tables}
        schema = schemas.pop() if len(schemas) == 1 else None
        return {"schema_translate_map": schema and {None: schema}}

    def _schema_of(self, connection: sa.Connection, table: sa.Table) -> str | None:
        if (key := (connection.dialect, table)) in self._found:
            return self._found[key]

        inspector = sa.inspect(connection)
        schema = inspector.default_schema_name

        # SQLite's can't change, and a fixed 'search_path' may find it in a later one.
        if connection.dialect.name == "sqlite" or not inspector.has_table(
            table.name, schema
        ):
            schema = None

        parts = _missing_from(inspector, table, schema)

        # Not an index, which may be in the making on a large table.
        if missing := [k for k, v in parts.items() if not isinstance(v, sa.Index)]:
            raise ConfigurationError(
                f"The database lacks {', '.join(missing)}. {self.how_to_add(missing)}"
            )

        self._found[key] = schema
        return schema


class _Shared:
    """The session's connection, with options that apply only to our statements."""

    def __init__(self, connection: sa.Connection, options: dict[str, Any]) -> None:
        self._connection = connection
        self.execute = partial(connection.execute, execution_options=options)
        self.scalar = partial(connection.scalar, execution_options=options)
        self.scalars = partial(connection.scalars, execution_options=options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)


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


def _missing_from(
    inspector: sa.Inspector, table: sa.Table, schema: str | None = None
) -> dict[str, _Part]:
    """Return the missing parts by name, in an order in which they can be added."""
    if not inspector.has_table(table.name, schema):
        return {table.name: table}

    present = [
        *inspector.get_columns(table.name, schema),
        *inspector.get_indexes(table.name, schema),
    ]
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
                    _add(connection.execution_options(schema_translate_map=None), part)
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


class IdempotencyKey:
    """One caller's key, for a request that is any JSON value."""

    def __init__(self, tables: Tables, ctx: Context, key: str, request: Any) -> None:
        principal = ctx.principal
        owner = principal and owner_of(principal)
        self._tables = tables
        self._session = ctx.db_session
        # Format 1 knows only the first id, and a retry may reach it during a deploy. So
        # the second is used only where another app has the first.
        self._ids = [_digest_json([owner, key, *app]) for app in ([], [tables.app_key])]
        self._id = self._ids[0]
        self._request = _digest_json(request)

    def claim(self) -> dict[str, Any] | None:
        """Reserve the key for this call, or return the result that it already has."""
        if (result := self._read_result()) is not None:
            return result

        try:
            # While another call holds the key, this waits for that call to end.
            self._tables.insert(
                self._connection(),
                idempotency_keys,
                id=self._id,
                version=1,
                expires_at=now() + DAY,
                request=self._request,
                result={},
            )
        except DBAPIError as error:
            if (public := public_failure(error)) is None or public.code != "conflict":
                raise

            # Only a new transaction can see the other call's row. It must not go on to
            # write, since it lacks whatever the app's hooks set up in this one.
            roll_back(self._session)

            if (result := self._read_result()) is None:
                raise ToolError(
                    "Another call was using this 'idempotency_key'. Try again.",
                    "conflict",
                ) from error

        return result

    def save(self, result: dict[str, Any]) -> None:
        statement = idempotency_keys.update().where(idempotency_keys.c.id == self._id)
        self._connection().execute(statement.values(result=result))

    def _read_result(self) -> dict[str, Any] | None:
        connection, columns = self._connection(), idempotency_keys.c
        statement = idempotency_keys.select().where(columns.id.in_(self._ids))
        rows = connection.execute(statement).all()
        row = next((r for r in rows if r.app_key in (None, self._tables.app_key)), None)

        if row is None:
            self._id = self._ids[bool(rows)]
            return None

        self._id = row.id

        if row.expires_at <= now():
            expired = (columns.id == row.id) & (columns.expires_at == row.expires_at)
            connection.execute(idempotency_keys.delete().where(expired))
            return None

        if row.version > VERSION or row.request != self._request:
            raise ToolError(
                "This 'idempotency_key' was already used with other steps. Use a new"
                " key for a new change.",
                "conflict",
            )

        return dict(row.result)

    def _connection(self) -> sa.Connection:
        connection = self._tables.join_session(idempotency_keys)
        assert connection is not None
        return connection


def _digest_json(value: Any) -> str:
    return digest(msgspec.json.encode(value, order="sorted").decode())
