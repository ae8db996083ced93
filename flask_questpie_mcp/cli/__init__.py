"""The ``flask mcp`` commands.

- ``support``: what the commands share.
- ``tools``: ``tools``, ``call``, ``rules``, ``scopes`` and ``stdio``.
- ``check``, with ``check_live`` and ``check_sign_in``: finds mistakes in the setup.
- ``doctor``: checks a running server from outside.
- ``scaffold``, with ``scaffold_views``: drafts declarations.
- ``config`` and ``token``: connect a client.
- ``admin``: ``audit``, ``init-db`` and ``prune``.

The group is a ``flask.commands`` entry point, so it runs before the app is imported
and can keep the app's output off stdout. Flask imports entry points for every command,
so this module must import nothing but Click. Each command is listed in ``COMMANDS``,
and imported when it runs.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

import click

#: Each command's module, and the first line of its help for ``flask mcp --help``.
COMMANDS = {
    "audit": ("admin", "List the recorded calls that may have changed data."),
    "call": ("tools", "Call a tool and print its result."),
    "check": ("check", "Check the setup and show the effective limits."),
    "config": ("config", "Print a client's settings for this server."),
    "doctor": ("doctor", "Connect to a running server and diagnose problems."),
    "init-db": ("admin", "Create the extension's tables, or add what they lack."),
    "prune": ("admin", "Delete expired rows from the extension's tables."),
    "rules": (
        "tools",
        "Show each row rule's SQL for a caller, and how many rows it admits.",
    ),
    "scaffold": (
        "scaffold",
        "Print declarations for the app's models and views, ready to paste.",
    ),
    "scopes": ("tools", "List the OAuth scopes and what each one allows."),
    "stdio": ("tools", "Serve MCP on standard input and output."),
    "token": ("token", "Create personal tokens, and list and revoke connections."),
    "tools": ("tools", "List the tools that a caller can see."),
}


class _LazyCommand(click.Command):
    """A placeholder that imports the real command when it is invoked."""

    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        name = str(self.name)
        module = import_module(f".{COMMANDS[name][0]}", __name__)
        command: click.Command = getattr(module, name.replace("-", "_"))
        return command.make_context(*args, **kwargs)


@click.group(commands=[_LazyCommand(n, help=text) for n, (_, text) in COMMANDS.items()])
def mcp() -> None:
    """Serve and inspect the app's MCP server."""
