import json

import pytest
from flask import redirect

from flask_questpie_mcp import Principal, authenticated, current_principal
from tests.support.apps import make_app

from .running import invoke


def hidden(app, *flags):
    rows = invoke(app, "tools", "--all", "--json", *flags).json
    return {row["name"]: row["hidden"] for row in rows}


def test_table_is_aligned():
    """Each tool is one aligned row, with its scopes and bytes."""
    app, mcp = make_app()
    mcp.tool("a", access=True, scopes=["x", "y"], description="One.")(lambda a, c: 1)
    mcp.tool("longer", access=True, scopes=False, description="Two\nlines. " * 99)(
        lambda args, ctx: 2
    )
    ran = invoke(app, "tools", "--user", "ann")
    small, large = (len(tool.encoded) for tool in catalog_tools(app))
    assert ran.out.splitlines() == [
        "TOOL    SCOPES  BYTES  ABOUT",
        f"a       x y     {small:5}  One.",
        f"longer  -       {large:,}  {' '.join(['Two lines.'] * 4)}...",
    ]
    assert ran.err == f"This caller sees 2 tools, {small + large:,} bytes.\n"


def catalog_tools(app):
    return app.extensions["questpie_mcp"].catalog.tools.values()


def test_json_is_what_a_client_gets(make_notes):
    """The definitions are those of the same caller's listing, and so are the sizes."""
    app, mcp = make_notes()
    listed = mcp.test_client(app, Principal("ann")).list_tools().tools
    rows = invoke(app, "tools", "--json", "--user", "ann").json
    assert [(r["name"], r["definition"]["inputSchema"]) for r in rows] == [
        (tool.name, tool.input_schema) for tool in listed
    ]
    compact = json.dumps(rows[0]["definition"], separators=",:", ensure_ascii=False)
    assert rows[0]["bytes"] == len(compact.encode())
    assert rows[0]["scopes"] == ["collections:notes:read"]


def test_scopes_narrow_the_list(make_notes):
    """With --scope, a tool is hidden for the scope that the caller lacks."""
    app, _ = make_notes()
    reasons = hidden(app, "--user", "ann", "--scope", "collections:read")
    assert reasons["notes_list"] is None
    assert reasons["notes_create"] == "the caller lacks collections:notes:write"


def test_all_gives_every_reason(make_notes):
    """Each way of hiding a tool has a reason of its own."""
    operations = {"list": lambda ctx: False, "create": True}
    app, mcp = make_notes(MCP_COLLECTIONS={"notes": {"operations": operations}})

    for name, access in {"shut": False, "off": True, "gone": True}.items():
        mcp.tool(name, access=access, scopes=False)(lambda args, ctx: None)

    mcp.get_tool("off").disable()
    mcp.get_tool("gone").remove()
    app.get("/report", endpoint="report")(lambda: {})
    mcp.expose_endpoint("report", "report", access=authenticated)
    assert hidden(app, "--anonymous") == {
        "notes_aggregate": "not released in MCP_COLLECTIONS",
        "notes_list": "its rule in MCP_COLLECTIONS denies",
        "notes_create": "its access rule denies",
        "shut": "its access is False",
        "off": "disabled through mcp.get_tool()",
        "gone": "removed through mcp.get_tool()",
        "report": "not released in MCP_ROUTES",
    } | dict.fromkeys(
        ["notes_count", "notes_export", "notes_get", "notes_update", "notes_delete"],
        "not released in MCP_COLLECTIONS",
    )


def test_hidden_rows_are_marked(make_notes):
    """In the table, a hidden tool has its reason and no size."""
    ran = invoke(make_notes()[0], "tools", "--all", "--anonymous")
    assert "notes_get - - hidden: not released in MCP_COLLECTIONS" in ran.rows


def test_empty_list_points_to_all(make_notes):
    """A caller who sees nothing gets no table, and is told how to learn why."""
    ran = invoke(make_notes()[0], "tools", "--anonymous")
    assert (ran.code, ran.out) == (0, "")
    assert "--all" in ran.err


def test_maintenance_skips_rules(make_notes):
    """Trusted maintenance sees what is released, and no more."""
    rows = invoke(make_notes()[0], "tools", "--json", "--trusted-maintenance").json
    assert [row["name"] for row in rows] == ["notes_list", "notes_create"]


@pytest.mark.parametrize("command", [["tools"], ["call", "x"], ["config", "cursor"]])
@pytest.mark.parametrize("flags", [[], ["--user", "ann", "--anonymous"]])
def test_caller_must_be_named(command, flags):
    """A command that acts as someone needs exactly one authority."""
    ran = invoke(make_app()[0], *command, *flags)
    assert (ran.code, ran.out) == (2, "")
    assert "exactly one of --user ID" in ran.err


def test_config_names_the_caller(make_notes):
    """MCP_STDIO_USER stands in for the flag."""
    app, _ = make_notes(MCP_STDIO_USER="bob")
    assert invoke(app, "call", "notes_list").json["docs"][0]["text"] == "bob's"


def test_unknown_user_is_explained(make_notes):
    """An id that the loader doesn't know is an error that says so."""
    ran = invoke(make_notes()[0], "tools", "--user", "eve")
    assert ran.code == 1
    assert "no active user for 'eve'" in ran.err


def test_hooks_run(make_notes):
    """A hook sees the caller, and one that answers is named as the cause."""
    app, _ = make_notes()
    app.before_request(
        lambda: None if current_principal().id == "ann" else redirect("/login")
    )
    assert invoke(app, "tools", "--user", "ann").code == 0
    ran = invoke(app, "tools", "--user", "bob")
    assert (ran.code, ran.out) == (1, "")
    assert f"A request hook returned {redirect('/').status}" in ran.err


def test_oversized_list_fails(make_notes):
    """A list over its limit fails as it would for a client."""
    app, _ = make_notes(MCP_MAX_CATALOG_BYTES=300)
    ran = invoke(app, "tools", "--user", "ann")
    assert ran.code == 1
    assert "output_too_large" in ran.err and "notes_list" in ran.err


@pytest.mark.parametrize(
    "command",
    [["tools"], ["call", "it"], ["check"], ["config", "cursor"], ["stdio"]],
    ids=" ".join,
)
def test_loader_that_raises_is_explained(command):
    """A name in place of an id gets one line, with what the loader raised."""
    app, mcp = make_app()
    mcp.user_loader(lambda principal: int(principal.id))
    ran = invoke(app, *command, "--user", "ann")
    assert (ran.code, ran.out) == (1, "")
    assert ran.err == (
        "Error: The user loader raised (ValueError: invalid literal for int() with base"
        " 10: 'ann') for 'ann'. Pass --user an id that the loader accepts, or set"
        " another with '@mcp.user_loader'.\n"
    )
