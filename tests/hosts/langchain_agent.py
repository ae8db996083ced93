"""python langchain_agent.py SETTINGS WAY runs an agent on the servers in a file."""

import asyncio
import json
import os
import sys
import webbrowser
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from langchain.agents import create_agent
from langchain_mcp_adapters.client import MultiServerMCPClient
from langchain_mcp_adapters.tools import load_mcp_tools
from langchain_openai import ChatOpenAI
from mcp.client.auth import OAuthClientProvider
from mcp.shared.auth import OAuthClientMetadata


class Callback(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.query = dict(parse_qsl(urlsplit(self.path).query))
        self.send_response(204)
        self.end_headers()


class Storage:
    tokens = client = None

    async def get_tokens(self):
        return self.tokens

    async def set_tokens(self, tokens):
        self.tokens = tokens

    async def get_client_info(self):
        return self.client

    async def set_client_info(self, client):
        self.client = client


def sign_in(url):
    """LangChain leaves signing in to the SDK, which leaves the browser to us."""
    server = HTTPServer(("127.0.0.1", 0), Callback)
    redirect = f"http://127.0.0.1:{server.server_port}/callback"

    async def open_browser(url):
        webbrowser.open(url)

    async def come_back():
        await asyncio.to_thread(server.handle_request)
        return server.query["code"], server.query["state"]

    metadata = OAuthClientMetadata(client_name="LangChain", redirect_uris=[redirect])
    return OAuthClientProvider(url, metadata, Storage(), open_browser, come_back)


async def main(settings, way):
    servers = json.loads(os.path.expandvars(Path(settings).read_text()))["mcpServers"]
    servers["blog"]["transport"] = servers["blog"].pop("type")

    if way == "sign-in":
        servers["blog"]["auth"] = sign_in(servers["blog"]["url"])

    client = MultiServerMCPClient(servers, tool_name_prefix=True)

    if way != "stdio":
        return await run(await client.get_tools())

    # By default each call has a process of its own, and a task would end with it.
    async with client.session("blog") as session:
        await run(
            await load_mcp_tools(session, server_name="blog", tool_name_prefix=True)
        )


async def run(tools):
    agent = create_agent(ChatOpenAI(model="gpt-6.1-sol", use_responses_api=True), tools)
    state = await agent.ainvoke({"messages": "Go."})
    print(state["messages"][-1].text)


asyncio.run(main(*sys.argv[1:]))
