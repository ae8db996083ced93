"""Tools whose schemas are written in JSON Schema."""

import datetime as dt
import subprocess
import sys

import pytest
from jsonschema import Draft202012Validator
from marshmallow import fields

from flask_questpie_mcp import ConfigurationError, JSONSchema

from .probe import Probe

ORDER = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {
        "line": {
            "type": "object",
            "properties": {"count": {"type": "integer", "exclusiveMinimum": 0}},
            "required": ["count"],
            "additionalProperties": False,
        }
    },
    "properties": {
        "note": {"type": "string", "maxLength": 5},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}},
        "gift": {"anyOf": [{"$ref": "#/$defs/line"}, {"type": "null"}]},
        "size": {"enum": [1, 2]},
        "pair": {"type": "array", "prefixItems": [{"type": "boolean"}, True]},
        "next": {"$ref": "#"},
    },
    "additionalProperties": False,
}


def holding(node, **more):
    return JSONSchema({"type": "object", "properties": {"x": node}, **more})


def test_advertised_as_given():
    """No keyword is added, dropped or changed."""
    definition = Probe(JSONSchema(ORDER), JSONSchema(ORDER)).definition
    assert definition["inputSchema"] == definition["outputSchema"] == ORDER


@pytest.mark.parametrize(
    ("sent", "loaded"),
    [
        ({"lines": '[{"count": "2"}]'}, {"lines": [{"count": 2}]}),
        ({"gift": '{"count": 2.0}'}, {"gift": {"count": 2}}),
        ({"next": {"next": {"size": "1"}}}, {"next": {"next": {"size": 1}}}),
        ({"pair": ["true", "true"]}, {"pair": [True, "true"]}),
        ({"note": "[1]"}, {"note": "[1]"}),
        ({"note": None, "gift": None}, {"gift": None}),
    ],
)
def test_arguments_as_models_send_them(sent, loaded):
    """Strings, whole floats and nulls are read as with marshmallow."""
    assert repr(Probe(JSONSchema(ORDER)).loads(sent)) == repr(loaded)


@pytest.mark.parametrize(
    ("sent", "text"),
    [
        ({"note": "hunter2"}, "note: Longer than maximum length 5."),
        ({"lines": "hunter2"}, "lines: Must be of type array."),
        ({"lines": [{"count": 1.9}]}, "lines.0.count: Must be of type integer."),
        ({"lines": [{"count": True}]}, "lines.0.count: Must be of type integer."),
        ({"lines": [{}]}, "lines.0.count: Missing data for required field."),
        ({"gift": {"count": 0}}, "gift.count: Must be greater than 0."),
        ({"gift": 5}, "gift: Must fit one of the alternatives in the schema."),
        ({"size": "hunter2"}, "size: Must be one of: 1, 2."),
        ({"line": []}, "line: Unknown field. Did you mean 'lines'?"),
    ],
)
def test_messages(sent, text):
    """A problem is named by its path and its rule, never by its value."""
    assert Probe(JSONSchema(ORDER)).refuses(sent) == text


@pytest.mark.parametrize(
    "node",
    [
        False,
        {"not": {"type": "array"}},
        {"contains": {"const": 1}},
        {"items": {"pattern": "^a"}},
        {"oneOf": [True, True]},
        {"anyOf": [False, {"type": "null"}]},
        {"if": {"type": "array"}, "then": {"maxItems": 0}},
        {"unevaluatedItems": False},
    ],
)
def test_any_keyword(node):
    """Every keyword is enforced, and none quotes the value."""
    assert "hunter2" not in Probe(holding(node)).refuses({"x": ["hunter2"]})


def test_draft_7():
    """A schema is validated by the draft that it names."""
    draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
    probe = Probe(holding({"type": "array", "items": [{"type": "integer"}]}, **draft))
    assert probe.loads({"x": ["1", "1"]}) == {"x": [1, "1"]}
    assert probe.refuses({"x": ["a"]}) == "x.0: Must be of type integer."


@pytest.mark.parametrize("keyword", ["$ref", "$dynamicRef"])
def test_nothing_is_fetched(tmp_path, keyword):
    """A reference to another document is refused, even one that could be read."""
    other = tmp_path / "other.json"
    other.write_text('{"type": "string"}')

    with pytest.raises(ConfigurationError, match="Nothing is fetched"):
        Probe(holding({keyword: other.as_uri()}))


@pytest.mark.parametrize(
    ("schema", "fix"),
    [
        (
            {"type": "object", "required": "a"},
            r"not valid JSON Schema, at \$\.required",
        ),
        ({"type": "object", "properties": {"a": {"pattern": "("}}}, "not valid"),
        ({"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}}, "not within"),
        ({"type": "object", "$schema": "urn:mine"}, "unknown dialect"),
        ({"type": "array"}, "must describe an object"),
        ({"type": object}, "plain JSON"),
        ("{}", "takes a dict"),
    ],
)
def test_mistakes(schema, fix):
    """A wrong schema is refused when it is declared."""
    with pytest.raises(ConfigurationError, match=fix):
        Probe(JSONSchema(schema))


def test_results():
    """A result becomes JSON as any other, and then has to fit."""
    probe = Probe(None, holding({"type": "string"}))
    assert probe.dumps({"x": dt.date(2026, 3, 1)}) == {"x": "2026-03-01"}
    assert probe.fails({"x": 1}) == "internal"


def test_list_result():
    """A schema that is not of an object moves under 'value', references and all."""
    lines = {
        "type": "array",
        "items": {"$ref": "#/$defs/line"},
        "$defs": ORDER["$defs"],
    }
    probe = Probe(None, JSONSchema(lines))
    advertised = Draft202012Validator(probe.definition["outputSchema"])
    assert advertised.is_valid(probe.dumps([{"count": 1}]))
    assert not advertised.is_valid({"value": [{"count": 0}]})
    assert probe.fails([{"count": 0}]) == "internal"


def test_result_of_no_type():
    """An output schema must say whether its value is an object."""
    with pytest.raises(ConfigurationError, match="'type' at its root"):
        Probe(None, JSONSchema({"properties": {}}))


def test_jsonschema_is_optional_weight():
    """An app with only marshmallow schemas loads neither jsonschema nor pydantic."""
    program = """
import sys
from marshmallow import fields
from tests.schema.samples import Author
from tests.support.apps import make_app

app, mcp = make_app()
stated = {"x": fields.Raw(metadata={"json_schema": {"type": "string"}})}

for name, schema in {"author": Author, "stated": stated}.items():
    options = {"input_schema": schema, "output_schema": schema}
    mcp.tool(name, access=True, scopes=False, **options)(lambda args, ctx: args)

params = {"name": "author", "arguments": {"id": 1}}
sent = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
headers = {"Accept": "application/json", "MCP-Protocol-Version": "2025-11-25"}
reply = app.test_client().post("/mcp", json=sent, headers=headers)
assert reply.json["result"]["structuredContent"]["id"] == 1
assert not {"jsonschema", "pydantic", "mcp_types"} & sys.modules.keys()
"""
    root = __file__.rpartition("tests")[0]
    subprocess.run([sys.executable, "-c", program], cwd=root, check=True, timeout=60)


def test_multiple_of():
    """Multiples are compared as decimals, however long the number is."""
    probe = Probe(holding({"type": "number", "multipleOf": 0.01}))
    assert probe.loads({"x": 19.99}) == {"x": 19.99}
    assert probe.loads({"x": 10**400}) == {"x": 10**400}
    assert "multiple of 0.01" in probe.refuses({"x": 19.995})


def test_unique_items():
    """Items repeat when they are equal as JSON, whatever the order of their keys."""
    probe = Probe(holding({"type": "array", "uniqueItems": True}))
    distinct = [1, True, "1", [1], [True], [], {}, *({"n": n} for n in range(4000))]
    assert probe.loads({"x": distinct}) == {"x": distinct}

    for repeated in [1, 1.0], [{"a": 1, "b": [2]}, {"b": [2.0], "a": 1}]:
        assert "Must not repeat" in probe.refuses({"x": repeated})


@pytest.mark.parametrize("pattern", [r"^\w+$", r"^[\w-]{,3}\Z"])
def test_python_patterns(pattern):
    """A pattern means what it does to Python, for arguments and for results."""
    schema = holding({"type": "string", "pattern": pattern})
    probe = Probe(schema, schema)
    assert probe.refuses({"x": "!"})
    assert probe.dumps({"x": "é"}) == probe.loads({"x": "é"}) == {"x": "é"}
    assert probe.fails({"x": "!"}) == "internal"


def test_stated_schema_fetches_nothing(tmp_path):
    """The same holds for a field's 'json_schema'."""
    other = tmp_path / "other.json"
    other.write_text('{"type": "string"}')
    field = fields.Raw(metadata={"json_schema": {"$ref": other.as_uri()}})

    with pytest.raises(ConfigurationError, match="Nothing is fetched"):
        Probe(None, {"x": field})
