import pytest
from flask import Flask, abort, redirect, request
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from flask_questpie_mcp import JSONSchema, Principal, authenticated
from tests.support.apps import make_app

from .running import invoke, only

OAUTH = {
    "MCP_OAUTH_ISSUER": "https://issuer.example",
    "MCP_PUBLIC_URL": "https://app.example/mcp",
}


def findings(app):
    return invoke(app, "check", "--json").json["findings"]


def add_tool(mcp, name="it", **options):
    usual = {"access": authenticated, "scopes": False, "description": "Does it."}
    mcp.tool(name, **usual | options)(lambda args, ctx: None)


def test_clean_app(make_notes):
    """A sound app passes strictly, and its effective limits are printed."""
    ran = invoke(make_notes(MCP_TIMEOUT_MS=5000)[0], "check", "--strict")
    assert (ran.code, ran.err, ran.rows[-1]) == (0, "", "0 errors, 0 warnings.")
    assert {
        "MCP_TIMEOUT_MS 5,000",
        "MCP_MAX_CONCURRENCY 10",
        "MCP_MAX_CONCURRENCY_PER_PRINCIPAL 8",
        "MCP_RATE_LIMIT none",
        "database_pool 15",
        "LARGEST TOOLS BYTES",
    } <= set(ran.rows)


def test_warning_fails_only_strictly():
    """A missing secret key is a warning, printed above its fix."""
    app, _ = make_app(SECRET_KEY=None)
    ran = invoke(app, "check")
    assert ran.out.splitlines()[-5:] == [
        "warning  secret-key  The app has no secret key, which is needed to sign"
        " elicitation",
        "                     state and HTTP sessions.",
        "                     Fix: Set SECRET_KEY, to the same value in every worker.",
        "",
        "0 errors, 1 warning.",
    ]
    assert (ran.code, invoke(app, "check", "--strict").code) == (0, 1)


@pytest.mark.parametrize(
    ("config", "nearest"),
    [
        ({"MCP_COLLECTIONS": {"note": ["list"]}}, "notes"),
        ({"MCP_COLLECTIONS": {"notes": ["list", "creat"]}}, "create"),
        ({"MCP_RESOURCES": {"collections": ["nots"]}}, "notes"),
    ],
)
def test_unknown_name(make_notes, caplog, config, nearest):
    """An unknown released name is an error with the nearest match, said once."""
    ran = invoke(make_notes(**config)[0], "check", "--json")
    finding = ran.json["findings"][0]
    assert (ran.code, finding["level"], finding["check"]) == (1, "error", "release")
    assert f"Did you mean {nearest!r}?" in finding["message"]
    assert caplog.records == []


def test_misspelt_key():
    """A config key that nothing reads is a warning with the nearest match."""
    finding = only(findings(make_app(MCP_TIMEOUT=5)[0]), "config")
    assert finding["level"] == "warning"
    assert "'MCP_TIMEOUT_MS'" in finding["message"]


@pytest.mark.parametrize("value", [{"notes": ["get"]}, ["notes"]])
def test_config_set_too_late(make_notes, value):
    """A key that is set after the extension has read the config is an error."""
    app, _ = make_notes()
    app.config["MCP_COLLECTIONS"] = value
    finding = only(findings(app), "config")
    assert finding["level"] == "error"
    assert "MCP_COLLECTIONS" in finding["message"] and "too late" in finding["message"]


def test_unreleased(make_notes):
    """What is declared and not released is named, with the entry to add."""
    app, mcp = make_notes(MCP_COLLECTIONS={})
    app.get("/report", endpoint="report")(lambda: {})
    mcp.expose_endpoint("report", "report", access=authenticated)
    notes, report = (each["fix"] for each in findings(app))
    assert "add 'notes': ['list'] to MCP_COLLECTIONS" in notes
    assert "add 'report' to MCP_ROUTES" in report


def test_released_but_denied(make_notes):
    """An operation that is released with no rule to allow it is named."""
    app, _ = make_notes({"access": {"read": authenticated}})
    finding = only(findings(app), "access")
    assert "'notes' releases create," in finding["message"]
    assert finding["fix"] == "Give 'access' a rule for 'create'."


def test_secret_field(make_notes):
    """A released field that looks secret is named."""
    app, _ = make_notes({"fields": ["id", "text", "share_token"]})
    assert "'share_token'" in only(findings(app), "secret")["message"]


def test_secret_field_that_is_dealt_with(make_notes):
    """A field with a rule of its own is no finding."""
    ruled = {"share_token": {"read": authenticated}}
    app, _ = make_notes({"fields": ["text", "share_token"], "field_access": ruled})
    assert findings(app) == []


def test_secret_field_that_is_excluded(make_notes):
    """A field that the release leaves out is no finding."""
    entry = {"operations": ["list"], "fields": {"exclude": ["share_token"]}}
    app, _ = make_notes(
        {"fields": ["text", "share_token"]}, MCP_COLLECTIONS={"notes": entry}
    )
    assert findings(app) == []


def test_anonymous_writes(make_notes):
    """Each tool that writes, and whose rule lets a stranger in, is named."""
    app, mcp = make_notes({"access": lambda ctx: True}, MCP_ALLOW_ANONYMOUS=True)
    add_tool(mcp, "wipe", access=True)
    add_tool(mcp, "peek", access=True, read_only=True)
    add_tool(mcp, "scoped", access=True, scopes="admin")
    add_tool(mcp, "members")
    assert [(f["check"], f["message"].split("'")[1]) for f in findings(app)] == [
        ("anonymous", "notes_create"),
        ("anonymous", "wipe"),
    ]


def test_no_anonymous_callers(make_notes):
    """Where strangers get 401, an open rule is no finding."""
    assert findings(make_notes({"access": True})[0]) == []


def test_portable_profile():
    """A name and a schema that some host refuses are each reported."""
    app, mcp = make_app()
    listy = {"type": "object", "properties": {"tags": {"type": "array"}}}
    add_tool(mcp, "messages.reply", input_schema=JSONSchema(listy))
    name, schema = (each["message"] for each in findings(app))
    assert name.startswith("messages.reply: The name")
    assert "array without 'items'" in schema


def test_missing_descriptions():
    """A tool, a prompt and a resource without a description are each named."""
    app, mcp = make_app()
    add_tool(mcp, description=None)
    mcp.prompt("plan", access=True, scopes=False)(lambda args, ctx: "")
    mcp.resource("app://faq", name="faq", access=True, scopes=False)(lambda a, c: "")
    assert [(f["check"], f["message"].split("'")[1]) for f in findings(app)] == [
        ("description", name) for name in ("it", "plan", "app://faq")
    ]


def test_catalog_size_is_exact():
    """The catalog is an error at just the size at which a client's listing fails."""

    def sized(limit):
        app, mcp = make_app(MCP_MAX_CATALOG_BYTES=limit)
        add_tool(mcp, "small")
        add_tool(mcp, "large", description="Long. " * 50)
        return app, mcp.test_client(app, Principal("ann"))

    size = invoke(sized(None)[0], "check", "--json").json["catalog"]["bytes"]
    app, client = sized(size + 1)
    assert (findings(app), len(client.list_tools().tools)) == ([], 2)
    app, client = sized(size)
    assert only(findings(app), "catalog")["fix"].endswith("largest: large, small.")

    with pytest.raises(Exception, match="MCP_MAX_CATALOG_BYTES"):
        client.list_tools()


def test_permits_against_the_pool(make_notes):
    """A limit that can drain the pool is a warning with both numbers."""
    message = only(findings(make_notes(MCP_MAX_CONCURRENCY=20)[0]), "pool")["message"]
    assert "20" in message and "15" in message


def test_login_redirect():
    """A hook that sends the endpoint to a login page is an error."""
    app, _ = make_app()
    app.before_request(lambda: redirect("/login?next=/mcp"))
    finding = only(findings(app), "hook")
    assert finding["level"] == "error"
    assert "redirects the endpoint to /login," in finding["message"]
    assert "request.blueprint == 'mcp'" in finding["fix"]


def test_login_redirect_fixed():
    """The fix that is named ends the finding, for the OAuth metadata too."""
    app, _ = make_app(**OAUTH)
    app.before_request(lambda: None if request.blueprint == "mcp" else redirect("/in"))
    assert findings(app) == []


def test_metadata_behind_login():
    """A hook that spares only the endpoint's path still blocks signing in."""
    app, _ = make_app(**OAUTH)
    app.before_request(lambda: None if request.path == "/mcp" else redirect("/in"))
    assert "oauth-protected-resource" in only(findings(app), "hook")["message"]


def test_https_redirect():
    """A hook that wants HTTPS is satisfied by the public URL, not by skipping it."""
    app, _ = make_app()
    app.before_request(lambda: redirect(request.url.replace("http:", "https:")))
    assert only(findings(app), "hook")["fix"].startswith("Set MCP_PUBLIC_URL")


def test_refusing_hook():
    """A hook that refuses strangers outright is only a warning."""
    app, _ = make_app()
    app.before_request(lambda: abort(403))
    finding = only(findings(app), "hook")
    assert (finding["level"], "403" in finding["message"]) == ("warning", True)


@pytest.mark.parametrize("config", [{}, OAUTH])
@pytest.mark.parametrize("testing", [True, False])
def test_crashing_hook(testing, config):
    """A hook that raises for a stranger is a finding, and not the end of the check."""
    app, _ = make_app(TESTING=testing, **config)
    app.before_request(lambda: 1 / 0)
    assert only(findings(app), "request")["level"] == "error"


def test_no_database():
    """A collection with no session to read it through is an error."""

    class Base(DeclarativeBase):
        pass

    class Row(Base):
        __tablename__ = "rows"
        id: Mapped[int] = mapped_column(primary_key=True)

    app, mcp = make_app(MCP_COLLECTIONS={"rows": ["get"]})
    mcp.collection("rows", Row, fields=["id"], access=True)
    assert "db_session=" in only(findings(app), "database")["message"]


def test_catalog_that_does_not_resolve(make_notes):
    """A mistake in a declaration is an error in the same form as the others."""
    ran = invoke(make_notes({"fields": ["txet", "text"]})[0], "check", "--json")
    assert ran.code == 1
    assert "Did you mean 'text'?" in only(ran.json["findings"], "setup")["message"]


def test_app_without_the_extension():
    """An app that is no server yet is told how to become one."""
    ran = invoke(Flask("plain"), "check")
    assert ran.code == 1
    assert "QuestpieMCP(app)" in ran.out
