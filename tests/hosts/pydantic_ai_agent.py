"""python pydantic_ai_agent.py SETTINGS WAY runs an agent on the servers in a file."""

import json
import sys
from pathlib import Path

from pydantic_ai import Agent
from pydantic_ai.mcp import MCPToolset, load_mcp_toolsets

settings, way = sys.argv[1:]

if way == "sign-in":
    url = json.loads(Path(settings).read_bytes())["mcpServers"]["blog"]["url"]
    toolset = MCPToolset(url, auth="oauth", init_timeout=120)
else:
    # The file can't raise the five seconds that a server has to start.
    [loaded] = load_mcp_toolsets(settings)
    toolset = MCPToolset(loaded.wrapped.client.transport, init_timeout=120)

toolsets = [toolset.prefixed("blog")]
print(Agent("openai:gpt-6.1-sol", toolsets=toolsets).run_sync("Go.").output)
