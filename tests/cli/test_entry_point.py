"""The ``flask mcp`` group, which Flask imports for every command."""

import pkgutil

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
    """Running one command imports no other command, and no HTTP or MCP client."""
    loaded = imported_by(tmp_path, "mcp", "scopes", "--help")
    names = {name for name in cli.COMMANDS if f"{cli.__name__}.{name}" in loaded}
    assert names == {"scopes"}
    assert not loaded & {"mcp", "httpx2", "jwt"}


def test_help_lists_every_command():
    """Every module without an underscore is a command in the group's help."""
    modules = [module.name for module in pkgutil.iter_modules(cli.__path__)]
    rows = invoke(None, "--help").rows
    listed = [row.split()[0] for row in rows[rows.index("Commands:") + 1 :]]
    assert listed == [name.replace("_", "-") for name in modules if name[0] != "_"]


@pytest.mark.parametrize(("name", "summary"), cli.COMMANDS.items(), ids=cli.COMMANDS)
def test_summary_matches_the_command(name, summary):
    """The group's help has the first line of each command's own help."""
    assert summary in invoke(None, name, "--help").rows
