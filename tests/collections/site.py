"""A database, and apps that serve it."""

from contextlib import contextmanager

import sqlalchemy as sa
from flask import request
from sqlalchemy.orm import sessionmaker

from flask_questpie_mcp import Principal
from tests.support.apps import make_app
from tests.support.databases import kind_of
from tests.support.wire import Wire

ALL = ["list", "count", "get", "create", "update", "delete"]


class Site:
    def __init__(self, url, **options):
        self.engine = sa.create_engine(url, **options)
        self.sessions = sessionmaker(self.engine)
        self.kind = kind_of(self.engine)

    def create(self, base, *rows):
        base.metadata.create_all(self.engine)
        self.add(*rows)

    def add(self, *rows):
        with self.sessions.begin() as session:
            for row in rows:
                session.add(row)
                session.flush()

    def serve(self, collections=(), **config):
        """Start a new app, which releases every operation of the listed names."""
        if not isinstance(collections, dict):
            collections = dict.fromkeys(collections, ALL)

        self.app, self.mcp = make_app(
            db_session=self.sessions, MCP_COLLECTIONS=collections, **config
        )
        self.mcp.principal_loader(from_header)
        return self.mcp

    def collection(self, name, model, **options):
        """Start a new app with just this collection, and return a client of it."""
        self.serve([name]).collection(name, model, **options)
        return self.wire()

    def wire(self, token="1"):
        return Wire(self.app, token)

    def sql(self, statement):
        """The rows that a statement gives, past the extension. It is committed."""
        if isinstance(statement, str):
            statement = sa.text(statement)

        with self.engine.begin() as connection:
            result = connection.execute(statement)
            return [tuple(row) for row in result] if result.returns_rows else None

    @contextmanager
    def context(self, user="1"):
        """The ``ctx`` of an ordinary request."""
        with self.app.test_request_context(headers={"X-User": user}):
            yield self.mcp.context()

    @contextmanager
    def statements(self):
        """Collects the SQL that runs in the block."""
        seen = []

        def note(connection, cursor, statement, *rest):
            seen.append(statement)

        sa.event.listen(self.engine, "before_cursor_execute", note)
        yield seen
        sa.event.remove(self.engine, "before_cursor_execute", note)


def from_header():
    """Stands for the app's own login."""
    user = request.headers.get("X-User")
    return Principal(user) if user else None


def ids(page):
    return [record["id"] for record in page["docs"]]


def walk(wire, tool, **arguments):
    """Every record of a listing, by following its cursors."""
    records, cursor = [], None

    for _ in range(200):
        page = wire.value(tool, {**arguments, "cursor": cursor})
        records += page["docs"]

        if (cursor := page["nextCursor"]) is None:
            return records

    raise AssertionError("The cursors never end.")
