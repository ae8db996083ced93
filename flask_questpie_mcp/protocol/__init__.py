"""JSON-RPC and MCP on the wire, as pure functions with no I/O or Flask.

- ``messages``: parses what arrives, and encodes replies and notifications.
- ``revisions``: how the MCP revisions differ.
- ``errors``: JSON-RPC's errors.

The wire constants are spelled out here because importing them from ``mcp_types`` would
load pydantic. A test compares the two.
"""
