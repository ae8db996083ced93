import socket
import time
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from flask_questpie_mcp.db import tables
from flask_questpie_mcp.signin import clients

from .flows import Browser, Client
from .site import create_site


@pytest.fixture(autouse=True)
def fetcher_sockets(monkeypatch):
    """Keeps the document fetcher off the network, even if its guards are broken.

    No name resolves, and no connection is made, until a test supplies its own server.
    """

    def unknown_name(*args):
        raise socket.gaierror("The tests resolve no names.")

    def no_connection(*args):
        pytest.fail("The fetcher tried to connect.")

    stub = SimpleNamespace(
        getaddrinfo=unknown_name,
        create_connection=no_connection,
        SOCK_STREAM=socket.SOCK_STREAM,
        socket=socket.socket,
    )
    monkeypatch.setattr(clients, "socket", stub)
    return stub


@pytest.fixture
def config():
    return {}


@pytest.fixture
def app(config, dispose_engines):
    return create_site(**config)


@pytest.fixture
def ann(app):
    return Browser(app).log_in("ann")


@pytest.fixture
def bob(app):
    return Browser(app).log_in("bob")


@pytest.fixture
def client(app):
    client = Client(app)
    client.register()
    return client


@pytest.fixture
def rows(app):
    """Returns every row of the extension's tables."""

    def read():
        with app.app_context():
            return {
                name: [
                    row._asdict() for row in app.db.session.execute(sa.select(table))
                ]
                for name, table in app.mcp.metadata.tables.items()
            }

    return read


@pytest.fixture
def advance(monkeypatch):
    """Moves the tables' clock forward by some seconds."""
    offset = 0

    def advance(seconds):
        nonlocal offset
        offset += seconds

    clock = SimpleNamespace(time=lambda: time.time() + offset)
    monkeypatch.setattr(tables, "time", clock)
    return advance
