"""Serve the blog on loopback, and use it through the official client as each user."""

import argparse
import asyncio
import json
import logging
import os
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

import httpx2
from blog import create_app, data_folder
from blog.seed import password_file, seed
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp_types import ElicitResult
from werkzeug.serving import make_server

from flask_questpie_mcp import public_error_code


async def confirm(context, params):
    question = params.message.replace("\n\n", "\n").replace("\n", "\n      ")
    print(f"    the user is asked: {question}\n    the user says yes")
    return ElicitResult(action="accept", content={"confirm": True})


async def show(client, tool, **arguments):
    print(f"  {tool} {json.dumps(arguments)}")

    try:
        result = await client.call_tool(tool, arguments)
    except MCPError as error:
        print(f"    refused, {public_error_code(error)}: {error}")
        return None

    if result.is_error:
        print(f"    refused, {public_error_code(result)}: {result.content[0].text}")
    else:
        print(f"    {json.dumps(result.structured_content)}")

    return result.structured_content


async def visit(url, name, token, their_post, their_draft):
    headers = {"Authorization": f"Bearer {token}"}

    async with httpx2.AsyncClient(headers=headers, timeout=30, trust_env=False) as http:
        transport = streamable_http_client(url, http_client=http)

        async with Client(transport, elicitation_callback=confirm) as client:
            tools = (await client.list_tools()).tools
            print(f"\n{name} has the tools {', '.join(tool.name for tool in tools)}")
            await show(client, "posts_list", columns=["title", "status"])
            await show(client, "posts_aggregate", group_by=["author.name"])
            post = await show(client, "posts_create", data={"title": f"By {name}"})
            await show(client, "posts_get", id=their_draft)
            await show(client, "posts_update", id=their_post, data={"title": "Mine"})
            await show(client, "site_update", data={"tagline": f"Edited by {name}"})
            await show(client, "yearly_report", year=2025)
            await show(client, "posts_delete", id=post["id"])


def print_settings(app, url, token):
    http = {"type": "http", "url": url, "headers": {"Authorization": f"Bearer {token}"}}
    blog = str(Path(__file__).resolve().with_name("blog"))
    stdio = {
        "command": sys.executable,
        "args": ["-m", "flask", "--app", blog, "mcp", "stdio", "--user", "1"],
        "env": {"BLOG_DATA": app.instance_path},
    }

    for transport, settings in [("HTTP", http), ("stdio", stdio)]:
        print(f"\nTo connect your own client as ann, over {transport}:")
        print(json.dumps({"mcpServers": {"blog": settings}}, indent=2))

    if app.config.get("MCP_SIGN_IN"):
        print(f"\nOr give your client only {url}, and it will ask you to log in.")
        print(
            f"Log in as ann or bob, with the password {password_file(app).read_text()}"
        )
        print(f"See and revoke your connections at {url}/connections")


def listen(port):
    """Keep to the last run's port, since connections belong to the server's URL."""
    saved = data_folder() / "port"

    if port is None:
        try:
            socket.create_server(("127.0.0.1", port := int(saved.read_text()))).close()
        except (OSError, ValueError):
            port = 0

    server = make_server("127.0.0.1", port, None, threaded=True)
    saved.write_text(str(server.port))
    return server


def main():
    parser = argparse.ArgumentParser(prog="examples/run", description=__doc__)
    parser.add_argument("--once", action="store_true", help="exit after the tour")
    parser.add_argument("--port", type=int, help="default: the last one, if free")
    options = parser.parse_args()

    sys.stdout.reconfigure(line_buffering=True)
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    # There is one process, which lets older clients be asked questions too.
    os.environ.setdefault("FLASK_MCP_STORAGE_URI", "memory://")
    server = listen(options.port)
    url = f"http://127.0.0.1:{server.port}/mcp"
    os.environ.update(
        FLASK_MCP_SIGN_IN="true", FLASK_MCP_AUDIT="true", FLASK_MCP_PUBLIC_URL=url
    )

    server.app = app = create_app()
    tokens = seed(app)
    serving = threading.Thread(target=server.serve_forever, daemon=True)
    serving.start()
    print(f"The blog is at {url}")

    asyncio.run(visit(url, "ann", tokens["ann"], their_post=3, their_draft=4))
    asyncio.run(visit(url, "bob", tokens["bob"], their_post=1, their_draft=2))
    print_settings(app, url, tokens["ann"])

    if not options.once:
        print("\nStill serving. Press Ctrl+C to stop.")

        with suppress(KeyboardInterrupt):
            serving.join()

    server.shutdown()
    serving.join()


if __name__ == "__main__":
    main()
