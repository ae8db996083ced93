import re
import runpy
import shlex

from tests.support.issuer import serve_in_thread
from tests.test_docs import FENCE, ROOT, python_blocks

from .running import forked, invoke

PAGE = ROOT / "docs/tutorial.md"
COMMAND = re.compile(r"^\$ flask mcp (.+)\n((?:(?!\$ ).*\n)*)", re.M)
ADDRESS = "http://127.0.0.1:5000"
#: From here on the page needs the 'oauth' extra, and is tested with sign-in.
SIGN_IN_STEP = "## 7."


def commands_in(text):
    """Return each command's arguments, with the output that the page shows."""
    fences = [b for b in FENCE.finditer(text) if b["language"] == "console"]
    return [step for fence in fences for step in COMMAND.findall(fence["code"])]


def shows(shown, printed):
    """Whether the page has the output, where three dots stand for anything."""
    pattern = ".*".join(map(re.escape, shown.split("...")))
    return re.fullmatch(pattern, printed, re.S) is not None


def test_tutorial(tmp_path, monkeypatch):
    """A reader who follows the page gets the output that it shows."""
    (first, draft), *steps = commands_in(PAGE.read_text().partition(SIGN_IN_STEP)[0])
    blocks = [block["code"] for block in python_blocks(PAGE)]
    source = tmp_path / "app.py"
    source.write_text(blocks[0])
    assert forked(tmp_path, "mcp", *first.split()).out == draft

    source.write_text("\n".join(blocks))
    monkeypatch.chdir(tmp_path)  # Where Flask puts the instance folder.
    made = runpy.run_path(str(source), run_name="app")
    app = made["app"]

    try:
        issued = app.test_cli_runner().invoke(args=["token", "1"])

        with serve_in_thread(app) as origin:
            for command, shown in steps:
                line = command.replace("$MCP_TOKEN", issued.output.strip())
                ran = invoke(app, *shlex.split(line.replace(ADDRESS, origin)))
                printed = (ran.out + ran.err).replace(origin, ADDRESS)
                assert shows(shown, printed), printed

        made["test_users_see_only_their_own_notes"]()
    finally:
        with app.app_context():
            made["db"].engine.dispose()
