"""The app's own functions as tools, resources and prompts.

- ``tools``: ``@mcp.tool``, and the result for what a handler returns.
- ``signatures``: schemas from a handler's parameters and type hints.
- ``resources``: ``@mcp.resource``, ``@mcp.prompt`` and their completions.
- ``apps``: the MCP Apps that show a tool's result.
"""
