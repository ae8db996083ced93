"""The ``flask mcp`` group, which Flask imports for every command."""

import pkgutil
from importlib import import_module

import click
import pytest

from flask_questpie_mcp import cli

from .running import flask, invoke

NEW_MODULES = """
import importlib.metadata, sys
from flask.cli import cli

# Flask imports every installed plugin, and APIFlask's imports much.
ours = importlib.metadata.entry_points(group="flask.commands", name="mcp")
importlib.metadata.entry_points = lambda group: ours
before = set(sys.modules)
cli.main(sys.argv[1:], standalone_mode=False)
print(*set(sys.modules) - before)
"""


def imported_by(directory, *args):
    """Return the modules that a ``flask`` command imports, beyond Flask's own."""
    ran = flask(directory, *args, program=["-c", NEW_MODULES])
    assert ran.code == 0, ran.err
    return set(ran.out.splitlines()[-1].split())


@pytest.mark.parametrize("command", ["routes", "--help", "mcp --help"])
def test_other_commands_import_only_the_group(tmp_path, command):
    """An app that doesn't use the extension pays for two small modules."""
    (tmp_path / "app.py").write_text("import flask; app = flask.Flask(__name__)")
    loaded = imported_by(tmp_path, *command.split())
    ours = {name for name in loaded if name.startswith("flask_questpie_mcp")}
    assert ours == {"flask_questpie_mcp", "flask_questpie_mcp.cli"}
    assert not loaded & {"sqlalchemy", "marshmallow", "msgspec", "pydantic", "gevent"}


def test_command_imports_only_itself(tmp_path):
    """Running one command imports only its own module, and no HTTP or MCP client."""
    loaded = imported_by(tmp_path, "mcp", "scopes", "--help")
    modules = {f"{cli.__name__}.{module}" for module, _ in cli.COMMANDS.values()}
    assert modules & loaded == {f"{cli.__name__}.tools"}
    assert not loaded & {"mcp", "httpx2", "jwt"}


def test_help_lists_every_command():
    """Every command that a module defines is in the group's help."""
    found = [
        value
        for module in pkgutil.iter_modules(cli.__path__)
        for value in vars(import_module(f"{cli.__name__}.{module.name}")).values()
        if isinstance(value, click.Command)
    ]
    nested = {
        each for group in found for each in getattr(group, "commands", {}).values()
    }
    rows = invoke(None, "--help").rows
    listed = [row.split()[0] for row in rows[rows.index("Commands:") + 1 :]]
    assert listed == sorted(each.name for each in found if each not in nested)


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_summary_matches_the_command(name):
    """The group's help has the first line of each command's own help."""
    assert cli.COMMANDS[name][1] in invoke(None, name, "--help").rows
