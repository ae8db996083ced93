"""The ``flask mcp`` commands.

Each command is a module of the same name, listed in ``COMMANDS``. Modules that start
with an underscore support them.

The group is a ``flask.commands`` entry point, so it runs before the app is imported and
can keep the app's output off stdout. Flask imports entry points for every command, so
this module must import nothing but Click.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

import click

#: Each command's name, and the first line of its help for ``flask mcp --help``.
COMMANDS = {
    "audit": "List the recorded calls that may have changed data.",
    "call": "Call a tool and print its result.",
    "check": "Check the setup and show the effective limits.",
    "config": "Print a client's settings for this server.",
    "doctor": "Connect to a running server and diagnose problems.",
    "init-db": "Create the extension's tables, or add what they lack.",
    "prune": "Delete expired rows from the extension's tables.",
    "rules": "Show each row rule's SQL for a caller, and how many rows it admits.",
    "scaffold": "Print declarations for the app's models and views, ready to paste.",
    "scopes": "List the OAuth scopes and what each one allows.",
    "stdio": "Serve MCP on standard input and output.",
    "token": "Create personal tokens, and list and revoke connections.",
    "tools": "List the tools that a caller can see.",
}


class _LazyCommand(click.Command):
    """A placeholder that imports the real command when it is invoked."""

    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        name = str(self.name).replace("-", "_")
        command: click.Command = getattr(import_module(f".{name}", __name__), name)
        return command.make_context(*args, **kwargs)


@click.group(commands=[_LazyCommand(n, help=text) for n, text in COMMANDS.items()])
def mcp() -> None:
    """Serve and inspect the app's MCP server."""
