"""``MCP_TASK_TOOLS``, for clients without the extension."""

import asyncio

import httpx2
import mcp_types
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from flask_questpie_mcp import Principal
from tests.support.servers import serve
from tests.support.waiting import eventually
from tests.support.wire import REVISIONS, text_of

from .app import YES, details, environment

NOTE = {"text": "note"}


def polling_client(site, token="secret-ann", **options):
    return site.client(token, {"elicitation": {}}, **options)


@pytest.mark.parametrize("version", REVISIONS)
def test_result_is_the_tools_own(new_site, version):
    site = new_site(MCP_TASK_TOOLS=True, queue=True)
    client = polling_client(site, version=version)
    result = client.call("add_note", NOTE)
    started = result["structuredContent"]
    assert started == {"taskId": site.queued[0], "status": "working"}
    assert "mcp_task_get" in text_of(result)
    site.run()
    assert client.value("mcp_task_get", {"taskId": started["taskId"]}) == {
        "author": "ann"
    }


def test_listing(new_site):
    """Hosts reject a result that doesn't fit the output schema, so none is listed."""
    site = new_site(MCP_TASK_TOOLS=True)
    tools = polling_client(site).tools()
    assert list(tools) == ["add_note", "mcp_task_get", "mcp_task_cancel"]
    assert "outputSchema" not in tools["add_note"]
    assert "mcp_task_get" in tools["add_note"]["description"]
    assert "outputSchema" in site.client().tools()["add_note"]
    assert list(site.client().tools()) == ["add_note"]
    assert polling_client(site, "secret-ann-cli-noscope").tools() == {}


def test_waits_without_a_connection(new_site, monkeypatch):
    site = new_site(MCP_TASK_TOOLS=True, queue=True)
    client, held = polling_client(site), []
    task = {"taskId": client.value("add_note", NOTE)["taskId"]}

    def wait(signal, seconds):
        held.append(site.db.engine.pool.checkedout())
        monkeypatch.undo()
        site.run()

    monkeypatch.setattr("flask_questpie_mcp.concurrency.Deadline.wait", wait)
    # Otherwise the test client counts as a server with one thread, which never waits.
    monkeypatch.setattr("flask_questpie_mcp.transports.http.in_greenlet", lambda: True)
    assert client.value("mcp_task_get", task) == {"author": "ann"}
    assert held == [0]


def test_errors_and_cancelling(new_site):
    site = new_site(MCP_TASK_TOOLS=True, queue=True, MCP_TIMEOUT_MS=2000)
    client = polling_client(site)

    def start(steps):
        return {"taskId": client.value("add_note", NOTE | {"steps": steps})["taskId"]}

    assert client.error("add_note", {})[0] == "invalid_input"
    refused, crashed, cancelled, lost = map(start, ["refuse", "commit crash", "", ""])
    assert client.value("mcp_task_cancel", cancelled)["status"] == "cancelled"

    for _ in range(3):
        site.run()

    site.sql("UPDATE mcp_tasks SET due_at = 1")
    assert client.error("mcp_task_get", refused) == ("conflict", "No.")
    assert details(client.call("mcp_task_get", crashed))["mayHaveCommitted"]
    assert client.error("mcp_task_get", lost)[0] == "timeout"
    assert client.value("mcp_task_get", cancelled) == cancelled | {
        "status": "cancelled"
    }
    assert client.value("mcp_task_cancel", refused)["status"] == "completed"

    for name in ("mcp_task_get", "mcp_task_cancel"):
        assert polling_client(site, "secret-bob").error(name, refused)[0] == "not_found"


def test_question_is_asked_by_mcp_task_get(new_site):
    site = new_site(MCP_TASK_TOOLS=True)
    client = site.mcp.test_client(site.app, Principal("ann"))
    started = client.call_tool("add_note", NOTE | {"steps": "ask"}).structured_content
    task = {"taskId": started["taskId"]}

    def get(**options):
        result = client.call_tool("mcp_task_get", task, **options)
        return (
            "status" not in (getattr(result, "structured_content", None) or {})
            and result
        )

    assert list(eventually(get).input_requests) == ["confirm"]
    result = eventually(lambda: get(input_responses={"confirm": YES}))
    assert result.structured_content == {"author": "ann"}
    assert site.notes() == ["note"]


@pytest.mark.interop
@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_official_client(new_site, sqlite_url, mode):
    """It checks results against output schemas, and answers in its own revision."""
    site = new_site()
    env = environment(sqlite_url, MCP_TASK_TOOLS=True, MCP_STORAGE_URI="memory://")

    async def agree(context, params):
        return mcp_types.ElicitResult(**YES)

    async def use(url):
        headers = {"Authorization": "Bearer secret-ann"}

        async with httpx2.AsyncClient(headers=headers, timeout=60) as http:
            transport = streamable_http_client(url, http_client=http)

            async with Client(
                transport, mode=mode, elicitation_callback=agree
            ) as client:
                await client.list_tools()
                result = await client.call_tool("add_note", NOTE | {"steps": "ask"})

                while task_id := result.structured_content.get("taskId"):
                    result = await client.call_tool("mcp_task_get", {"taskId": task_id})

                return result.structured_content

    with serve("tests.tasks.app:create_app()", env=env) as server:
        assert asyncio.run(use(server.url)) == {"author": "ann"}

    assert site.notes() == ["note"]
