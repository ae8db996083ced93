"""The pages in Chromium, without JavaScript, beside CSRFProtect and a strict CSP."""

import pytest
from werkzeug import Response
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from tests.support.issuer import serve_in_thread

from .flows import Client, query_of
from .site import DELETE, READ, WRITE, create_site, harden

pytestmark = pytest.mark.interop


@pytest.fixture
def client(tmp_path, dispose_engines):
    """A client of a served site, with its callback on another origin."""
    front = DispatcherMiddleware(None)

    with (
        serve_in_thread(front) as origin,
        serve_in_thread(Response("Back at the client")) as callback,
    ):
        database, url = f"sqlite:///{tmp_path}/site.sqlite", f"{origin}/mcp"
        front.app = harden(create_site(database, MCP_PUBLIC_URL=url, MCP_AUDIT=True))
        client = Client(front.app, origin)
        client.redirect_uri = f"{callback}/callback"
        client.register(redirect_uris=[client.redirect_uri], client_name="W" * 80)
        yield client


def log_in(page, url):
    page.goto(url)
    page.fill("[name=name]", "ann")
    page.get_by_role("button", name="Log in").click()


def allow(page, client):
    page.get_by_role("button", name="Allow").click()
    page.wait_for_url(f"{client.redirect_uri}?*")
    return client.exchange(query_of(page.url)["code"]).json


def test_connect_use_change_and_revoke(open_page, client):
    page, violations = open_page(java_script_enabled=False), []
    page.on("console", lambda m: "Policy" in m.text and violations.append(m.text))
    log_in(page, client.origin + client.url())

    page.get_by_label("Delete notes").press("Enter")  # Which decides nothing.
    page.get_by_label("Delete notes").press("Space")
    tokens = allow(page, client)
    assert client.call(tokens, "notes_create", {"data": {}}).status_code == 200
    assert client.call(tokens, "notes_delete", {"id": 1}).status_code == 403

    page.goto(f"{client.origin}/mcp/connections")
    page.get_by_role("link", name="Permissions and activity").click()
    assert "Added 1 record to notes" in page.locator(".mcp-activity").inner_text()
    page.get_by_label("Only read").check()
    assert page.get_by_role("checkbox").count() == 1
    page.get_by_role("button", name="Save permissions").click()
    assert "Permissions saved" in page.get_by_role("status").inner_text()
    assert client.whoami(tokens)["scopes"] == [READ]

    page.get_by_role("button", name="Revoke").click()
    assert "Access revoked" in page.get_by_role("status").inner_text()
    assert client.whoami(tokens) is None
    page.reload()
    assert page.get_by_role("status").count() == 0
    assert violations == []


def test_token_by_keyboard_when_the_first_reply_is_lost(open_page, client):
    """That is what a double click does on a slow network."""
    page = open_page()
    log_in(page, f"{client.origin}/mcp/connections")

    def send_twice(route):
        route.fetch()
        route.continue_()

    page.get_by_text("Create a token").press("Enter")
    page.keyboard.press("Tab")
    page.keyboard.type("Script")
    page.route("**/mcp/connections", send_twice, times=1)
    page.keyboard.press("Enter")
    page.get_by_label("Your new token").wait_for()

    for key in ("Tab", "Tab", "Control+c"):
        page.keyboard.press(key)

    assert page.get_by_role("button", name="Revoke").count() == 1
    page.get_by_text("Create a token").click()
    page.get_by_label("Name").press("Control+v")
    token = page.get_by_label("Name").input_value()
    assert client.whoami(token)["scopes"] == [DELETE, READ, WRITE]


def test_wrong_account(open_page, client):
    page = open_page(java_script_enabled=False)
    log_in(page, client.origin + client.url())
    page.get_by_role("button", name="Not you?").click()
    page.fill("[name=name]", "bob")
    page.get_by_role("button", name="Log in").click()
    assert client.whoami(allow(page, client))["user"] == "bob"


def test_pages_fit_a_phone_in_both_themes(open_page, client):
    """They load only their own stylesheet."""
    page, loaded = open_page(viewport={"width": 320, "height": 640}), set()
    log_in(page, f"{client.origin}/login")
    page.on("request", lambda r: r.is_navigation_request() or loaded.add(r.url))
    style = "getComputedStyle(document.body).backgroundColor"

    for path in (client.url(), "/mcp/connections", client.url(client_id="unknown")):
        page.goto(client.origin + path)
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        page.emulate_media(color_scheme="light")
        light = page.evaluate(style)
        page.emulate_media(color_scheme="dark")
        assert page.evaluate(style) != light

    assert loaded == {f"{client.origin}/mcp/sign-in.css"}
