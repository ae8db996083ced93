"""Every kind of schema coerces arguments, reports errors and is advertised alike."""

import dataclasses
from functools import cache

import jsonschema
import pytest

from flask_questpie_mcp import QuestpieMCP
from flask_questpie_mcp.schema.nodes import portability_problems
from flask_questpie_mcp.schema.values import to_json
from tests.support.wire import Wire

from .kinds import KINDS

NOON = "2025-03-01T12:00:00+00:00"
#: A field, what is sent for it, and what the app's code gets.
COERCED = [
    ("name", "Zoë", "Zoë"),
    ("name", "12", "12"),
    ("name", "null", "null"),
    ("count", 8, 8),
    ("count", "8", 8),
    ("count", 8.0, 8),
    ("count", 99, 99),
    ("weight", "0.5", 0.5),
    ("gift", True, True),
    ("gift", False, False),
    ("gift", "true", True),
    ("gift", "false", False),
    ("size", "big", "big"),
    ("rate", "20", 20),
    ("codes", [1, "2"], [1, 2]),
    ("codes", "[1, 2]", [1, 2]),
    ("address", {"floor": "3"}, {"floor": 3}),
    ("address", '{"floor": 3}', {"floor": 3}),
]
#: What is sent for a datetime, and what a handler gets.
MOMENTS = [
    ("due", "2025-03-01T12:00:00Z", NOON),
    ("due", "2025-03-01T12:00:00", NOON),
    ("due", "2025-03-01T14:00:00+02:00", NOON),
    ("due", "2025-03-01", "2025-03-01T00:00:00+00:00"),
]
#: A field, what is sent for it, and the path that the error names.
REFUSED = [
    ("name", "a-private-value", "name"),
    ("name", ["a-private-value"], "name"),
    ("count", 0, "count"),
    ("count", 100, "count"),
    ("count", 1.9, "count"),
    ("count", True, "count"),
    ("count", "a-private-value", "count"),
    ("weight", 0, "weight"),
    ("weight", True, "weight"),
    ("weight", "inf", "weight"),
    ("gift", "a-private-value", "gift"),
    ("size", "a-private-value", "size"),
    ("rate", 15, "rate"),
    ("due", "a-private-value", "due"),
    ("codes", [1, "a-private-value"], "codes.1"),
    ("address", {}, "address.floor"),
    ("address", {"floor": 1, "flor": 2}, "address.flor"),
]


class Shop:
    def __init__(self, kind):
        app_class, release, self.lacks = KINDS[kind]
        app = app_class("shop")
        app.config.update(
            TESTING=True,
            SECRET_KEY="test",
            MCP_ALLOW_ANONYMOUS=True,
            MCP_ROUTES=["order"],
        )
        self.received = []
        release(app, QuestpieMCP(app), self.keep)
        self.wire = Wire(app)
        self.is_route = any(rule.rule == "/orders" for rule in app.url_map.iter_rules())

    def keep(self, value):
        self.received.append(value)
        return {}

    def loads(self, **arguments):
        self.wire.value("order", {"name": "Ann"} | arguments)
        value = self.received.pop()
        value = vars(value) if dataclasses.is_dataclass(value) else dict(value)
        return to_json({k: v for k, v in value.items() if not callable(v)})

    def refuses(self, arguments):
        code, text = self.wire.error("order", arguments)
        assert code == "invalid_input"
        assert not self.received
        return text.splitlines()


shop_of = cache(Shop)
every_kind = pytest.mark.parametrize("kind", KINDS)


def for_every_kind(rows):
    return [
        (kind, *row) for kind in KINDS for row in rows if row[0] not in KINDS[kind][2]
    ]


@pytest.mark.parametrize(("kind", "field", "sent", "loaded"), for_every_kind(COERCED))
def test_loose_arguments_are_coerced(kind, field, sent, loaded):
    value = shop_of(kind).loads(**{field: sent})[field]
    assert (value, type(value)) == (loaded, type(loaded))


@pytest.mark.parametrize(("kind", "field", "sent", "loaded"), for_every_kind(MOMENTS))
def test_a_handler_gets_utc_and_a_view_the_offset_that_was_sent(
    kind, field, sent, loaded
):
    shop = shop_of(kind)
    value = shop.loads(due=sent)[field]

    if shop.is_route and "wtforms" not in kind:
        assert value.startswith(sent.removesuffix("Z"))
    else:
        assert value == loaded


@pytest.mark.parametrize(("kind", "field", "sent", "path"), for_every_kind(REFUSED))
def test_an_error_names_the_field_and_not_the_value(kind, field, sent, path):
    [line] = shop_of(kind).refuses({"name": "Ann", field: sent})
    assert line.startswith(f"{path}: ")
    assert "private" not in line


@every_kind
def test_null_for_an_optional_argument_is_no_argument(kind):
    shop = shop_of(kind)
    assert shop.loads(count=None, size=None, codes=None) == shop.loads()


@every_kind
def test_all_problems_are_reported_at_once(kind):
    *others, count = sorted(shop_of(kind).refuses({"count": 0, "sise": "big"}))[::-1]
    assert count.startswith("count: ")
    assert others == [
        "sise: Unknown field. Did you mean 'size'?",
        "name: Missing data for required field.",
    ]


@every_kind
def test_an_error_has_at_most_eight_lines(kind):
    lines = shop_of(kind).refuses({f"extra{n}": n for n in range(50)})
    assert len(lines) == 8
    assert lines[-1].endswith("(More problems follow.)")


@every_kind
def test_the_schema_is_portable(kind):
    shop = shop_of(kind)
    tool = shop.wire.tools()["order"]
    schema = tool["inputSchema"]
    properties = schema["properties"]

    assert portability_problems(tool) == []
    jsonschema.Draft7Validator.check_schema(schema)
    jsonschema.Draft202012Validator.check_schema(schema)
    names = {row[0] for row in (*COERCED, *MOMENTS)}
    assert properties.keys() - {"clear"} == names - shop.lacks
    assert schema["required"] == ["name"]
    assert schema["additionalProperties"] is False
    assert properties["name"]["description"] == "Who it is for."
    assert (properties["count"]["minimum"], properties["count"]["maximum"]) == (1, 99)
    assert properties["size"]["enum"] == ["small", "big"]

    if "rate" not in shop.lacks:
        assert properties["rate"]["description"] == "One of: 10, 20."
