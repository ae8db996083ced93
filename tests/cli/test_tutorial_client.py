"""The tutorial's fourth step, with the official client in the place of the reader's."""

import asyncio

from mcp import Client, StdioServerParameters, stdio_client

from tests.test_docs import python_blocks

from .running import forked
from .test_tutorial import COMMAND, PAGE


def test_printed_settings_start_the_app_as_ann(tmp_path):
    page = PAGE.read_text()
    before, _, step = page.partition("## 4. Connect a client")
    blocks = [each["code"] for each in python_blocks(PAGE) if each["code"] in before]
    (project := tmp_path / "notes").mkdir()
    (project / "app.py").write_text("\n".join(blocks))
    settings = forked(project, "mcp", *COMMAND.search(step)[1].split()).json
    (server,) = settings["mcpServers"].values()
    assert server.pop("type") == "stdio"

    async def use():
        transport = stdio_client(StdioServerParameters(**server, cwd=tmp_path))

        async with Client(transport) as client:
            await client.call_tool("notes_create", {"data": {"text": "Call Bob"}})
            return (
                await client.call_tool("notes_list"),
                await client.call_tool("stats"),
                await client.call_tool("notes_get", {"id": 2}),
            )

    notes, stats, bobs = asyncio.run(asyncio.wait_for(use(), 120))
    texts = [note["text"] for note in notes.structured_content["docs"]]
    assert texts == ["Water the plants", "Call Bob"]
    assert stats.structured_content == {"words": 5}
    assert bobs.meta["questpie/error"]["code"] == "not_found"
