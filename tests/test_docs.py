"""The README and the manual: their programs run, and their links lead somewhere."""

import re
from pathlib import Path
from textwrap import dedent
from urllib.parse import unquote, urlsplit

import pytest

import flask_questpie_mcp
from flask_questpie_mcp.config import KEYS
from tests.support.forks import run_forked

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]

FENCE = re.compile(r"^( *)```(?P<language>\w*)\n(?P<code>.*?)^\1```$", re.M | re.S)
LINK = re.compile(r"\]\(([^)\s]+)\)")
HEADING = re.compile(r"^#+ (.+)$", re.M)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def python_blocks(page):
    blocks = FENCE.finditer(page.read_text("utf-8"))
    return [block for block in blocks if block["language"] == "python"]


def program_of(page):
    """The page's blocks, each on its own lines, so that a traceback points at them."""
    program = ""

    for block in python_blocks(page):
        line = block.string.count("\n", 0, block.start("code"))
        program += "\n" * (line - program.count("\n")) + dedent(block["code"])

    return program


def prose_of(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchors_of(page):
    return {
        re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        for heading in HEADING.findall(prose_of(page))
    }


def leads_somewhere(page, link):
    target = page.parent / unquote(link.path) if link.path else page

    if link.fragment and target.suffix == ".md" and target.exists():
        return link.fragment in anchors_of(target)

    return target.exists()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if python_blocks(page)], ids=name_of
)
def test_program_runs(page, tmp_path):
    """A page's Python blocks run in order as one module, without a warning."""
    (tmp_path / "page.py").write_text(program_of(page), "utf-8")
    source = "import warnings; warnings.simplefilter('error'); import page"
    code, _, errors = run_forked(tmp_path, exec, source, {})
    assert code == 0, errors


def test_architecture_names_real_files():
    package = Path(flask_questpie_mcp.__file__).parent
    names = re.findall(r"`([\w/*]+\.py)`", prose_of(ROOT / "docs/architecture.md"))
    assert names
    assert [name for name in names if not any(package.rglob(name))] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    """Every relative link names a file that exists, and a heading that it has."""
    prose = re.sub(r"`[^`]*`", "", prose_of(page))
    links = [urlsplit(link) for link in LINK.findall(prose)]
    relative = [link for link in links if not link.scheme]
    assert [link.geturl() for link in relative if not leads_somewhere(page, link)] == []


def test_readme_starts_with_hello():
    """The first code that a reader sees is the example that the tests call."""
    first = python_blocks(ROOT / "README.md")[0]
    assert first["code"] == (ROOT / "examples/hello.py").read_text("utf-8")


def test_every_config_key_is_listed():
    """The page of config keys names each key that the extension reads."""
    page = prose_of(ROOT / "docs/configuration.md")
    assert [key for key in KEYS if f"`{key}`" not in page] == []


def test_every_public_name_is_listed():
    """The reference names each export, and each public member of the extension."""
    page = prose_of(ROOT / "docs/reference.md")
    names = [*flask_questpie_mcp.__all__, *dir(flask_questpie_mcp.QuestpieMCP)]
    listed = set(re.findall(r"`@?(\w+)", page))
    assert [name for name in names if name[0] != "_" and name not in listed] == []
