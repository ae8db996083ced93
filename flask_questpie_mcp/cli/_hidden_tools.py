"""Explain why a tool is hidden from a caller. Clients never see these reasons."""

from __future__ import annotations

from dataclasses import replace

from ..auth.rules import allows, holds, passes
from ..context import Context
from ..features.collections.members import runs_members
from ..features.tool_flags import Flags
from ..features.tools import Tool
from ..release_operations import possible_tools, shared_tool_name
from ..transports.inprocess import LocalClient
from ._requests import run_in_context


def hidden_tools(client: LocalClient) -> dict[str, str]:
    """Map each declared tool that the caller can't see to the reason."""
    endpoint = client.endpoint
    catalog = endpoint.catalog

    def reasons(ctx: Context) -> dict[str, str]:
        flags, tools = endpoint.flags.read(), catalog.tools
        found = {name: _reason(tool, flags, ctx) for name, tool in tools.items()}
        found |= {
            name: _reason(tool, flags, ctx) or f"use {shared_tool_name(tool.verb)}"
            for name, tool in catalog.replaced.items()
        }
        return {name: reason for name, reason in found.items() if reason}

    return run_in_context(client, reasons) | {
        name: f"not released in MCP_{kind.upper()}"
        for name, kind in possible_tools(catalog.declared).items()
        if name not in catalog.tools and name not in catalog.replaced
    }


def _reason(tool: Tool, flags: Flags, ctx: Context) -> str | None:
    access = tool.operation.access

    if not flags.offers(tool.name):
        change = "removed" if flags.removed(tool.name) else "disabled"
        return f"{change} through mcp.get_tool()"

    if runs_members(tool):
        return None if access.allows(ctx) else "no collection allows it"

    if not passes(access.release_rule, ctx):
        return f"its rule in MCP_{tool.kind.upper()}S denies"

    if access.rule is False:
        return "its access is False"

    if not allows(access.rule, ctx):
        return "its access rule denies"

    missing = [
        scope
        for scope in access.scopes.needed
        if not holds(replace(access.scopes, needed=(scope,)), ctx)
    ]
    return f"the caller lacks {' '.join(missing)}" if missing else None
