"""No module imports itself by way of others, even in a function, except for types."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import flask_questpie_mcp

PACKAGE = Path(flask_questpie_mcp.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path
    for path in PACKAGE.rglob("*.py")
}


def run_nodes(node):
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        yield node

        for child in ast.iter_child_nodes(node):
            yield from run_nodes(child)


def imports_of(path):
    package = ".".join(path.parent.relative_to(PACKAGE.parent).parts)

    for node in run_nodes(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = resolve_name("." * node.level + (node.module or ""), package)

            for alias in node.names:
                module = f"{source}.{alias.name}"
                yield module if module in MODULES else source


def test_no_import_cycles():
    graph = {name: set(imports_of(path)) for name, path in MODULES.items()}
    assert set(TopologicalSorter(graph).static_order()) == MODULES.keys()
