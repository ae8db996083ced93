"""Apps that share a database are apart, though their users have the same ids."""

import pytest

from flask_questpie_mcp import Principal, public_error_code
from tests.cli.running import invoke
from tests.signin.flows import Browser

from .site import BATCH, activity, connect, create_own_tables, create_site, run_task

SHOP = "https://shop.example"
NO_URL = {"MCP_SIGN_IN": False, "MCP_PUBLIC_URL": None}

pytestmark = pytest.mark.usefixtures("dispose_engines")


def deploy(url, **config):
    app = create_site(url, **NO_URL | config)
    app.call = app.mcp.test_client(app, Principal("ann")).call_tool
    return app


def deploy_first(url, **config):
    app = deploy(url, **config)
    create_own_tables(app)
    invoke(app, "init-db")
    return app


def audited(app):
    return [record["tool"] for record in invoke(app, "audit", "--json").json]


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ({}, {"name": "Shop"}, False),
        ({}, {"MCP_NAME": "Shop"}, False),
        ({"MCP_PUBLIC_URL": f"{SHOP}/a"}, {"MCP_PUBLIC_URL": f"{SHOP}/b"}, False),
        ({"MCP_APP_ID": "a"}, {"MCP_APP_ID": "b"}, False),
        ({}, {"SECRET_KEY": "rotated", "MCP_VERSION": "2"}, True),
        ({"MCP_PUBLIC_URL": SHOP}, {"MCP_PUBLIC_URL": f"{SHOP}/", "name": "B"}, True),
        ({}, {"MCP_PUBLIC_URL": SHOP, "MCP_APP_ID": "Notes"}, True),
    ],
)
def test_what_makes_an_app_the_same(tmp_path, first, second, is_same):
    url = f"sqlite:///{tmp_path}/shared"
    deploy_first(url, **first).call("notes_create", {"data": {}})
    later = deploy(url, **second)
    assert audited(later) == ["notes_create"] * is_same
    assert ("MCP_APP_ID" in invoke(later, "audit").err) != is_same


def test_idempotency_keys_and_audit_records(database_url):
    apps = deploy_first(database_url), deploy(database_url, name="Shop")
    results = [a.call("collections_write", BATCH).structured_content for a in apps * 2]
    assert results == [
        {"results": [{"id": id}], **replayed}
        for replayed in ({}, {"replayed": True})
        for id in (1, 2)
    ]
    assert [audited(app) for app in apps] == [["collections_write"] * 2] * 2


def test_tasks_and_their_slots(database_url, caplog):
    notes = deploy_first(database_url, MCP_MAX_TASKS_PER_PRINCIPAL=1)
    shop = deploy(database_url, name="Shop", MCP_MAX_TASKS_PER_PRINCIPAL=1)
    task = {"taskId": notes.call("report").structured_content["taskId"]}
    assert public_error_code(notes.call("report")) == "busy"
    assert not shop.call("report").is_error

    for tool in ("mcp_task_get", "mcp_task_cancel"):
        assert public_error_code(shop.call(tool, task)) == "not_found"

    run_task(shop, task["taskId"])
    assert "MCP_APP_ID" in caplog.text and audited(shop) == []
    run_task(notes, task["taskId"])
    assert notes.call("mcp_task_get", task).structured_content["user"] == "ann"


def test_connections(database_url):
    deploy_first(database_url)
    notes = create_site(database_url)
    shop = create_site(database_url, MCP_PUBLIC_URL=f"{SHOP}/mcp")
    client, tokens = connect(notes)
    connect(shop, SHOP)
    client.call(tokens, "notes_create", {"data": {}})
    (id,) = Browser(notes).log_in().connections().connection_ids

    browser = Browser(shop, SHOP).log_in()
    assert (activity(Browser(notes).log_in()), activity(browser)) == (1, 0)
    assert id not in browser.connections().connection_ids
    browser.submit(revoke=id)
    assert invoke(shop, "token", "revoke", id).code == 1
    assert shop.mcp.revoke_connections("ann") == 1
    assert client.whoami(tokens) == {"user": "ann"}
