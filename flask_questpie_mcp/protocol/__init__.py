"""JSON-RPC messages and the differences between MCP revisions, as pure functions.

The wire constants are spelled out here because importing them from ``mcp_types`` would
load pydantic. A test compares the two.
"""
