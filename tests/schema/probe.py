"""Tools that show what a schema does to a real call."""

from tests.support.apps import make_app
from tests.support.wire import Wire


class Probe:
    """A tool with the given schemas, which keeps its arguments and returns a value."""

    def __init__(self, input_schema=None, output_schema=None, **config):
        app, mcp = make_app(**config)
        self.received = []
        self.returned = None

        @mcp.tool(
            access=True,
            scopes=False,
            input_schema=input_schema,
            output_schema=output_schema,
        )
        def probe(args, ctx):
            self.received.append(args)
            return self.returned

        self.wire = Wire(app)

    @property
    def definition(self):
        return self.wire.tools()["probe"]

    def loads(self, arguments):
        """What the handler receives."""
        result = self.wire.call("probe", arguments)
        assert not result.get("isError"), result
        return self.received.pop()

    def refuses(self, arguments, code="invalid_input"):
        """The text with which the arguments are refused, before the handler runs."""
        actual, text = self.wire.error("probe", arguments)
        assert actual == code, text
        assert not self.received
        return text

    def dumps(self, value):
        """The structured result when the handler returns the value."""
        self.returned = value
        return self.wire.value("probe")

    def fails(self, value):
        """The error code when the handler returns the value."""
        self.returned = value
        return self.wire.error("probe")[0]


def takes(field, **config):
    """A probe with the one argument ``x``."""
    return Probe({"x": field}, **config)


def returns(field):
    """A probe whose result has the one field ``x``."""
    return Probe(None, {"x": field})


def input_node(field):
    return takes(field).definition["inputSchema"]["properties"]["x"]


def output_node(field):
    return returns(field).definition["outputSchema"]["properties"]["x"]
