"""The suite's tools that ask the client nothing. It fixes their names and texts."""

from functools import partial

from mcp_types import TextContent

from flask_questpie_mcp import JSONSchema, ToolError

from .samples import AUDIO, IMAGE, embedded

TEXT = {"type": "string"}
CONTACT = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {
        "address": {
            "$anchor": "addressDef",
            "type": "object",
            "properties": {"street": TEXT, "city": TEXT},
        }
    },
    "properties": {
        "name": TEXT,
        "address": {"$ref": "#/$defs/address"},
        "contactMethod": TEXT | {"enum": ["phone", "email"]},
        "phone": TEXT,
        "email": TEXT,
    },
    "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
    "if": {
        "properties": {"contactMethod": {"const": "phone"}},
        "required": ["contactMethod"],
    },
    "then": {"required": ["phone"]},
    "else": {"required": ["email"]},
    "additionalProperties": False,
}
REGION = {
    "type": "object",
    "properties": {"region": TEXT | {"x-mcp-header": "Region"}},
    "required": ["region"],
}


def declare(mcp):
    tool = partial(mcp.tool, access=True, scopes=False)

    @tool()
    def test_simple_text(args, ctx):
        """Give text."""
        return "This is a simple text response for testing."

    @tool()
    def test_image_content(args, ctx):
        """Give a picture."""
        return IMAGE

    @tool()
    def test_audio_content(args, ctx):
        """Give a sound."""
        return AUDIO

    @tool()
    def test_embedded_resource(args, ctx):
        """Give a resource."""
        text = "This is an embedded resource content."
        return embedded("test://embedded-resource", text)

    @tool()
    def test_multiple_content_types(args, ctx):
        """Give text, a picture and a resource."""
        data = '{"test":"data","value":123}'
        return [
            TextContent(text="Multiple content types test:"),
            IMAGE,
            embedded("test://mixed-content-resource", data, "application/json"),
        ]

    @tool()
    def test_error_handling(args, ctx):
        """Fail."""
        raise ToolError("This tool intentionally returns an error for testing")

    @tool()
    def test_logging_tool(args, ctx):
        """Log without a pause: the suite waits only half a second for this reply."""
        ctx.log("info", "Tool execution started")
        return "Logged."

    @tool()
    def test_tool_with_logging(args, ctx):
        """Log three steps."""
        for step in ("execution started", "processing data", "execution completed"):
            ctx.log("info", f"Tool {step}")
            ctx.signal.wait(0.05)

        return "Logged."

    @tool()
    def test_tool_with_progress(args, ctx):
        """Report three steps."""
        for done in (0, 50, 100):
            ctx.progress(done, 100)
            ctx.signal.wait(0.05)

        return "Done."

    @tool(input_schema=JSONSchema(CONTACT))
    def json_schema_2020_12_tool(args, ctx):
        """Tool with JSON Schema 2020-12 features"""
        return args

    @tool(input_schema=JSONSchema(REGION))
    def test_custom_header(args, ctx):
        """Take an argument that is mirrored in a header."""
        return args

    @tool()
    def test_trigger_tool_change(args, ctx):
        """Retitle a tool."""
        mcp.get_tool("test_simple_text").update(title=f"Text {ctx.correlation_id}")
        return "Changed."
