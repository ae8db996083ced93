import socket
import threading

import pytest
from flask import Flask, redirect
from werkzeug.wrappers import Response

from tests.support.issuer import serve_in_thread

from .deployments import deployed, doctor, dropping, problem
from .running import flask, invoke, only

TOKEN = "s3cret/t0ken"


def test_healthy_server_needs_no_app(tmp_path):
    """From an empty directory, a sound server passes in both eras."""
    with deployed() as url:
        ran = flask(tmp_path, "mcp", "doctor", url, "--token", TOKEN, "--strict")

    assert (ran.code, ran.err) == (0, "")
    checks = ["connect", "challenge", "origin", "token", "modern", "legacy"]
    assert [row.split()[:2] for row in ran.rows[:-2]] == [["ok", c] for c in checks]
    assert "1 tool in revision 2026-07-28" in ran.rows[4]
    assert "1 tool in revision 2025-11-25" in ran.rows[5]


def test_token_from_stdin():
    """A dash reads the token, which may be pasted with its scheme."""
    with deployed() as url:
        ran = invoke(
            None, "doctor", url, "--token", "-", "--strict", input="Bearer a\n"
        )

    assert ran.code == 0


def test_no_token():
    """Without the token that a server wants, the clients are said to be untried."""
    with deployed() as url:
        assert problem(url).startswith("warning token: The server requires a token")
        assert invoke(None, "doctor", url).code == 0
        assert invoke(None, "doctor", url, "--strict").code == 1


def test_anonymous_server_with_nothing_to_see():
    """An open server is tried without a token, and an empty list is a warning."""
    with deployed(MCP_ALLOW_ANONYMOUS=True) as url:
        modern = only(doctor(url), "modern")

    assert (modern["level"], "0 tools" in modern["message"]) == ("warning", True)


def test_nothing_listens():
    """A port that refuses is an error, with exit 1."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/mcp"
        assert problem(url).startswith(f"error connect: {url} did not answer")
        assert invoke(None, "doctor", url).code == 1


def test_silent_server():
    """A server that accepts and never answers costs one timeout."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/mcp"
        assert "Timed out after 0.2 s." in problem(url, "--timeout", "0.2")


def test_client_that_hangs():
    """The timeout also ends the official client, and the legacy one is still tried."""
    done = threading.Event()

    def proxy(request, app):
        if "Mcp-Method" in request.headers:
            done.wait(60)

    with deployed(proxy=proxy) as url:
        try:
            found = doctor(url, "--token", TOKEN, "--timeout", "3")
        finally:
            done.set()

    assert "Timed out" in only(found, "modern")["message"]
    assert only(found, "legacy")["level"] == "ok"


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (Response("", 404), "MCP_URL_PATH"),
        (Response("", 404), "above any app.run()"),
        (Response("<p>Hi", mimetype="text/html"), "200 with text/html, which is not"),
        (Response("[" * (2 << 20), mimetype="application/json"), "which is not MCP"),
        (Response("", 400), "TRUSTED_HOSTS"),
        (Response("", 403), "firewall"),
        (Response("", 502), "Read the logs"),
    ],
)
def test_something_else_answers(answer, expected):
    """A reply that is not the endpoint's is named, with its likely cause."""
    with deployed(proxy=lambda request, app: answer) as url:
        line = problem(url)

    assert line.startswith("error connect") and expected in line


def test_login_redirect():
    """A hook's redirect is named, without its query."""

    def setup(app):
        app.before_request(lambda: redirect("/login?state=private"))

    with deployed(setup=setup) as url:
        line = problem(url, "--token", TOKEN)

    assert line.startswith("error redirect") and "/login." in line
    assert "request.blueprint" in line and "private" not in line


@pytest.mark.parametrize(
    ("location", "fix"), [("/v2/mcp", "/v2/mcp, and set"), ("/mcp", "ProxyFix")]
)
def test_moved_endpoint(location, fix):
    """A redirect to the endpoint's real place, or to itself, has its own fix."""
    with deployed(proxy=lambda request, app: redirect(location, 308)) as url:
        assert fix in problem(url)


@pytest.mark.parametrize("location", ["http://[", "mailto:a", "//:0", "http://\x7f/"])
def test_unreadable_redirect(location):
    """A redirect to nowhere is still a finding."""

    def answer(environ, start_response):
        start_response("302 Found", [("Location", location), ("Content-Length", "0")])
        return []

    with deployed(proxy=lambda request, app: answer) as url:
        assert problem(url).startswith("error")


@pytest.mark.parametrize("when", [None, "Authorization", "MCP-Protocol-Version"])
def test_token_never_follows_a_redirect(when):
    """At whichever step a redirect comes, the other origin hears nothing."""
    heard, other = [], Flask("other")
    other.before_request(lambda: heard.append(1))

    def proxy(request, app):
        if when is None or when in request.headers:
            return redirect(f"{elsewhere}/mcp", 307)

    with serve_in_thread(other) as elsewhere, deployed(proxy=proxy) as url:
        ran = invoke(None, "doctor", url, "--token", TOKEN)

    assert (ran.code, heard) == (1, [])


@pytest.mark.parametrize("when", ["Authorization", "MCP-Protocol-Version"])
def test_token_is_never_printed(when, caplog):
    """A server that echoes the token, with terminal codes, gets neither printed."""

    def proxy(request, app):
        if when in request.headers:
            error = {"code": -32600, "message": f"\x1b[2JBad {request.authorization}"}
            body = app.json.dumps({"jsonrpc": "2.0", "id": 1, "error": error})
            return Response(body, 400, mimetype="application/json")

    caplog.set_level("DEBUG")

    with deployed(proxy=proxy) as url:
        ran = invoke(None, "doctor", url, "--token", TOKEN)

    printed = ran.out + ran.err + caplog.text
    assert "[token]" in printed
    assert TOKEN not in printed and "\x1b[2J" not in printed


@pytest.mark.parametrize(
    "args",
    [
        ["s3cret"],
        ["ftp://127.0.0.1/s3cret"],
        ["http://127.0.0.1:port/s3cret"],
        ["http://ann:s3cret@127.0.0.1/mcp"],
        ["http://127.0.0.1/mcp", "--token", "s3cret\nX: y"],
        ["http://127.0.0.1/mcp", "--token", ""],
    ],
)
def test_bad_usage(args):
    """A bad URL or token is refused before any request, and not quoted."""
    ran = invoke(None, "doctor", *args)
    assert (ran.code, ran.out) == (2, "")
    assert "s3cret" not in ran.err


def test_refused_token():
    """A token that the app doesn't know is an error."""
    with deployed() as url:
        assert problem(url, "--token", "bad").startswith(
            "error token: The token is ref"
        )


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("Authorization", "error token"),
        ("Origin", "error origin"),
        ("Mcp-Method", "error modern"),
    ],
)
def test_proxy_drops_a_header(header, expected):
    """The fix names the header that did not arrive."""
    with deployed(proxy=dropping(header)) as url:
        line = problem(url, "--token", TOKEN)

    assert line.startswith(expected) and header in line.partition("Fix:")[2]


def test_legacy_alone_fails():
    """The modern and legacy protocols each get a finding."""

    def proxy(request, app):
        if request.headers.get("MCP-Protocol-Version") == "2025-11-25":
            return Response("", 502)

    with deployed(proxy=proxy) as url:
        assert problem(url, "--token", TOKEN).startswith("error legacy")


def test_own_origin_refused():
    """A server that doesn't know its public address is told to set it."""

    def proxy(request, app):
        request.environ["HTTP_HOST"] = "backend"

    with deployed(proxy=proxy) as url:
        line = problem(url, "--token", TOKEN)

    assert line.startswith("warning origin") and f"MCP_PUBLIC_URL to {url}" in line


def test_web_page_origin():
    """A page's origin passes only if it is allowed."""
    with deployed(MCP_ALLOWED_ORIGINS=["https://a.example"]) as url:
        args = (url, "--token", TOKEN, "--origin")
        assert {f["level"] for f in doctor(*args, "https://A.example/")} == {"ok"}
        assert "Add 'https://b.example' to" in problem(*args, "https://b.example")


@pytest.mark.parametrize("path", ["", "/"])
@pytest.mark.parametrize(
    "page", [redirect("/login"), Response("", 405)], ids=["302", "405"]
)
def test_forgotten_path(path, page):
    """For a site's root, the first advice is to add the endpoint's path."""
    with deployed(proxy=lambda request, app: page) as url:
        advice = f"Fix: The URL has no path. Add the endpoint's, as in {url}."
        assert advice in problem(url.removesuffix("/mcp") + path)
        assert "no path" not in problem(url)
