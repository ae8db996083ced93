"""Every ``mcp_*`` table.

These definitions are copied into apps' migrations, so they use only SQLAlchemy's own
types, name every index and have no foreign keys. Times are Unix milliseconds. MySQL
ignores case in text, so anything from outside is looked up by its :func:`digest`.

A new format only adds tables, indexes and nullable columns. So the release before it
runs on the new tables during a deploy, and an upgrade is whatever a database lacks.
"""

from __future__ import annotations

import time
from datetime import datetime, timezone
from hashlib import sha256

import sqlalchemy as sa
from sqlalchemy.schema import SchemaItem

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
    # These four are reserved, so that using them will need no migration.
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

# One consent, or one personal token. Deleting the row revokes its tokens.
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
    # These four are reserved, so that using them will need no migration. The last is
    # for a digest of the app, the user, the client and the tenant.
    sa.Column("tenant_key", sa.String(64)),
    sa.Column("tenant", sa.Text),
    sa.Column("withheld_scopes", sa.Text),
    sa.Column("grant_key", sa.String(64)),
    sa.Index("ix_mcp_connections_principal", "principal_key", "created_at"),
    sa.Index("ix_mcp_connections_tenant", "tenant_key", "created_at"),
    sa.Index("ix_mcp_connections_grant", "grant_key", unique=True),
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
)
