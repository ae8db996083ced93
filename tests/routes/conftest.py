import pytest

from tests.support.apps import make_app
from tests.support.wire import Wire


class Routed:
    """An app that releases the route ``view``, and a client of it."""

    def __init__(self, **config):
        self.app, self.mcp = make_app(**{"MCP_ROUTES": ["view"]} | config)
        self.wire = Wire(self.app, "ann")

    def route(self, rule, method="GET", **options):
        def decorator(view):
            self.mcp.expose("view", access=True, **options)(view)
            return self.app.route(rule, methods=[method])(view)

        return decorator

    def schema(self):
        return self.wire.tools()["view"]["inputSchema"]

    def value(self, **arguments):
        return self.wire.value("view", arguments)

    def error(self, **arguments):
        return self.wire.error("view", arguments)


@pytest.fixture
def make_site():
    return Routed


@pytest.fixture
def site():
    return Routed()
