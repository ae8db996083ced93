"""How a schema's own options shape what is advertised and what is loaded."""

import pytest
from marshmallow import EXCLUDE, INCLUDE, Schema, fields, post_dump, post_load, pre_load

from flask_questpie_mcp import ConfigurationError
from tests.support.apps import make_app
from tests.support.wire import Wire

from .probe import Probe, input_node, takes
from .samples import Author, Comment


class Account(Schema):
    id = fields.Integer(dump_only=True)
    name = fields.String(required=True, data_key="userName")
    password = fields.String(load_only=True)
    plan = fields.String(load_default="free", dump_default="free")
    owner = fields.Nested(Author)


def test_no_schema():
    """A tool without an input schema takes no arguments."""
    probe = Probe()
    assert probe.definition["inputSchema"] == {
        "type": "object",
        "properties": {},
        "additionalProperties": False,
    }
    assert probe.loads(None) == {}
    assert probe.refuses({"a": 1}) == "a: Unknown field."


def test_directions():
    """Each direction has its own fields, under their data keys."""
    definition = Probe(Account, Account).definition
    given, result = definition["inputSchema"], definition["outputSchema"]
    assert list(given["properties"]) == ["userName", "password", "plan", "owner"]
    assert given["required"] == ["userName"]
    assert list(result["properties"]) == ["id", "userName", "plan", "owner"]
    assert result["required"] == ["userName", "plan"]


def test_one_way_fields():
    """A dump-only field can't be sent, and a load-only field is never returned."""
    assert Probe(Account).refuses({"userName": "a", "id": 1}) == "id: Unknown field."
    record = {"name": "a", "password": "secret"}
    assert Probe(None, Account).dumps(record) == {"userName": "a", "plan": "free"}


def test_only_and_exclude():
    """Fields that are left out, at any depth, are not advertised."""
    node = input_node(fields.Nested(Account, only=["name", "owner.id"]))
    assert list(node["properties"]) == ["userName", "owner"]
    assert list(node["properties"]["owner"]["properties"]) == ["id"]
    schema = Probe(Account(exclude=["plan", "owner"])).definition["inputSchema"]
    assert list(schema["properties"]) == ["userName", "password"]


@pytest.mark.parametrize(
    ("partial", "outer", "inner"),
    [
        (True, None, None),
        (["name"], None, ["id"]),
        (["owner.id"], ["userName"], None),
    ],
)
def test_partial(partial, outer, inner):
    """What a partial schema may skip is not required."""
    schema = Probe(Account(partial=partial)).definition["inputSchema"]
    assert schema.get("required") == outer
    assert schema["properties"]["owner"].get("required") == inner


def test_computed_default():
    """A default that is computed is neither advertised nor computed early."""
    numbers = iter([1, 2])
    probe = takes(fields.Integer(load_default=lambda: next(numbers)))
    assert probe.definition["inputSchema"]["properties"]["x"] == {"type": "integer"}
    assert probe.loads({}) == {"x": 1}


@pytest.mark.parametrize(("unknown", "loaded"), [(EXCLUDE, {}), (INCLUDE, {"z": 1})])
def test_unknown(unknown, loaded):
    """A schema, or the field that nests it, may allow unknown names."""
    field = fields.Nested({"a": fields.Integer()}, unknown=unknown)
    assert input_node(field)["additionalProperties"] is True
    assert takes(field).loads({"x": {"z": 1}}) == {"x": loaded}
    assert Probe(Schema(unknown=unknown)).loads({"z": 1}) == loaded


@pytest.mark.parametrize("name", ["id", "name"])
def test_included_names_cannot_pose_as_fields(name):
    """Allowing unknown names opens no way around a field's direction or validation."""
    probe = Probe(Account(unknown=INCLUDE))
    assert probe.refuses({"userName": "a", name: []}) == f"{name}: Unknown field."


def test_self_nesting():
    """A cycle is advertised as a plain object, yet read and checked to any depth."""
    probe = Probe(Comment)
    replies = probe.definition["inputSchema"]["properties"]["replies"]
    assert replies["items"] == {"type": "object", "additionalProperties": True}

    def thread(votes):
        return {"replies": [{"replies": [{"votes": votes}]}]}

    assert probe.loads(thread("2.0")) == thread(2)
    assert (
        probe.refuses(thread(1.9)) == "replies.0.replies.0.votes: Not a valid integer."
    )


def test_cycle_of_dicts():
    """A cycle ends even if every level is a new class."""
    tree = {}
    tree.update(left=fields.Nested(lambda: tree), right=fields.Nested(lambda: tree))
    left = Probe(tree).definition["inputSchema"]["properties"]["left"]
    deepest = left["properties"]["left"]
    assert deepest == {"type": "object", "additionalProperties": True}


def test_same_schema_twice():
    """A schema that is used twice, side by side, is no cycle."""
    probe = Probe({"a": fields.Nested(Author), "b": fields.Nested(Author)})
    properties = probe.definition["inputSchema"]["properties"]
    assert properties["a"] == properties["b"] != {"type": "object"}


def test_many():
    """A list of records is advertised, and sent, under 'value'."""
    probe = Probe(None, Author(many=True))
    schema = probe.definition["outputSchema"]
    assert schema["properties"]["value"]["items"]["required"] == ["id"]
    assert probe.dumps([{"id": 1}]) == {"value": [{"id": 1}]}
    assert probe.dumps([]) == {"value": []}


def test_many_of_an_instance():
    """Where marshmallow can't load a list of an instance, declaring one says so."""
    field = fields.Nested(Author(), many=True)

    if Schema.from_dict({"x": field})().validate({"x": [{"id": 1}]}):
        with pytest.raises(ConfigurationError, match="nest its class"):
            takes(field)
    else:
        assert takes(field).loads({"x": [{"id": 1}]}) == {"x": [{"id": 1}]}


class Hooked(Schema):
    n = fields.Integer()

    @pre_load
    def rename(self, data, **kwargs):
        return {"n": data["number"]} if "number" in data else data

    @post_load
    def double(self, data, **kwargs):
        return 2 * data["n"]

    @post_dump
    def sign(self, data, **kwargs):
        return {**data, "signed": True}


def test_hooks():
    """A schema's hooks run once, and may rename, transform and add."""
    assert Probe(Hooked).loads({"number": 2}) == 4
    assert Probe(None, Hooked).dumps({"n": 1}) == {"n": 1, "signed": True}


def test_validating_does_not_transform():
    """Arguments that are forwarded unloaded never reach 'post_load'."""
    app, mcp = make_app(MCP_ROUTES={"forward": ["execute"]})

    @app.post("/")
    @mcp.expose("forward", access=True, body=Hooked)
    def forward():
        return {"reached": True}

    # Without 'n', the hook raises.
    assert Probe(Hooked).refuses({}, "internal")
    assert Wire(app, "ann").value("forward", {}) == {"reached": True}


@pytest.mark.parametrize(
    ("spec", "fix"),
    [
        ({"type": "object"}, "JSONSchema"),
        ({"a": fields.String}, r"fields\.String\(\)"),
        (int, "marshmallow schema"),
        (Author(many=True), "under a name"),
        ({"a": fields.Nested("Nowhere")}, "'a'.*Nowhere"),
        ({"a": fields.Raw(metadata={"json_schema": "string"})}, "must be a dict"),
        ({"a": fields.Raw(metadata={"json_schema": {"type": "str"}})}, "not valid"),
    ],
)
def test_mistakes(spec, fix):
    """A wrong schema is refused when it is declared, with the fix."""
    with pytest.raises(ConfigurationError, match=f"input schema of 'probe'.*{fix}"):
        Probe(spec)
