"""The package's public names, which are imported on first use."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import flask_questpie_mcp as package
from flask_questpie_mcp.collections.declare import CollectionOptions
from flask_questpie_mcp.handlers.tools import ToolOptions
from flask_questpie_mcp.routes.declare import RouteOptions


def test_star_import():
    """``import *`` provides exactly the names in ``__all__``."""
    names = {}
    exec("from flask_questpie_mcp import *", names)
    assert names.keys() - {"__builtins__"} == set(package.__all__)


def test_dir_before_first_use():
    """``dir()`` lists the public names before any is imported."""
    code = "import flask_questpie_mcp as package; print(*dir(package))"
    listed = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in listed if name[0] != "_"] == sorted(package.__all__)


def test_testing_module_needs_no_import():
    """``testing`` is an attribute of the package before anything else is used."""
    code = "import flask_questpie_mcp as package; package.testing.TestClient"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_unknown_name():
    """A misspelt name raises the usual error."""
    with pytest.raises(AttributeError, match="has no attribute 'Questpie'"):
        _ = package.Questpie


def test_type_checkers_see_the_same_objects():
    """The imports for type checkers match what is loaded at run time."""
    tree = ast.parse(Path(package.__file__).read_text("utf-8"))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    names = {"__name__": package.__name__, "__package__": package.__name__}
    exec(compile(ast.Module(imports, []), package.__file__, "exec"), names)
    static = {name: value for name, value in names.items() if name[0] != "_"}
    assert static == {name: getattr(package, name) for name in package.__all__}


def undocumented(thing, names):
    return set(names) - set(re.findall(r":param (\w+):", thing.__doc__ or ""))


@pytest.mark.parametrize("name", [*package.__all__, "testing"])
def test_parameters_are_documented(name):
    """A public function or method has a ``:param`` line for each of its parameters."""
    thing = getattr(package, name) if name != "testing" else package.testing.TestClient
    members = dict(inspect.getmembers(thing, inspect.isfunction))
    functions = [each for key, each in members.items() if key[0] != "_"]

    # Users don't create the others themselves.
    if name not in ("ConfigurationError", "Context", "testing"):
        functions.append(thing)

    for function in functions:
        parameters = inspect.signature(function).parameters.keys() - {"self", "options"}
        assert not undocumented(function, parameters), function


def test_options_are_documented():
    """Each option is documented by the first declaration that takes it."""
    mcp, shared = package.QuestpieMCP, ToolOptions.__annotations__
    assert not undocumented(mcp.tool, shared)
    assert not undocumented(mcp.expose, RouteOptions.__annotations__.keys() - shared)
    assert not undocumented(mcp.collection, CollectionOptions.__annotations__)
