"""Commands as real processes, over an app that prints wherever it can."""

import pytest

from .running import flask, forked

NOISY = '''
import os
from flask import Flask
from flask_questpie_mcp import QuestpieMCP

def noise(when):
    print("printed", when)
    os.write(1, f"written {when}\\n".encode())

noise("on import")
app = Flask(__name__)
app.secret_key = "test"
mcp = QuestpieMCP(app)
app.before_request(lambda: noise("in a hook"))

@mcp.tool(access=True, scopes="greet")
def greet(args, ctx):
    """Say hello."""
    noise("in a handler")
    return {"greeting": "h\\u00e9llo \\u2603"}

@mcp.tool(access=True, scopes=False)
def crash(args, ctx):
    """Fail."""
    raise KeyError("the cause")
'''


@pytest.fixture
def project(tmp_path):
    (tmp_path / "app.py").write_text(NOISY)
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        "check --json",
        "scopes --json",
        "tools --all --json --user 1",
        "config vscode --user 1",
    ],
)
def test_stdout_has_only_results(project, command):
    """What the app prints goes to stderr, so the result is JSON and nothing else."""
    ran = forked(project, "mcp", *command.split())
    assert ran.code == 0 and ran.json
    assert "printed on import" in ran.err and "written on import" in ran.err


def test_result_is_utf8_in_any_locale(project):
    """A handler's result is printed whole and alone, whatever the locale."""
    ascii = {"LC_ALL": "C", "PYTHONIOENCODING": "ascii", "PYTHONUTF8": "0"}
    ran = flask(project, "mcp", "call", "greet", "--user", "1", env=ascii)
    assert ran.json == {"greeting": "héllo ☃"}
    assert "printed in a handler" in ran.err and "written in a hook" in ran.err


def test_crash_shows_its_traceback(project):
    """The developer sees the cause of an internal error on stderr."""
    ran = forked(project, "mcp", "call", "crash", "--anonymous")
    assert (ran.code, ran.out) == (1, "")
    assert "KeyError: 'the cause'" in ran.err and "Error: internal" in ran.err


def test_environment_gives_no_authority(project):
    """Flask's habit of filling options from the environment stops at authority."""
    env = {"FLASK_MCP_CALL_TRUSTED_MAINTENANCE": "1"}
    ran = flask(project, "mcp", "call", "greet", env=env)
    assert (ran.code, ran.out) == (2, "")


@pytest.mark.parametrize(
    ("options", "loaded"), [([], "shop"), (["--app", "other"], "other")]
)
def test_chdir_finds_the_app(tmp_path, options, loaded):
    """The directory's .flaskenv names the app, unless the command line does."""
    project = tmp_path / "project"
    project.mkdir()
    (project / ".flaskenv").write_text("FLASK_APP=shop\n")

    for name in ("app", "shop", "other"):
        (project / f"{name}.py").write_text(f"{NOISY}print('loaded', __name__)")

    ran = flask(tmp_path, *options, *"mcp stdio --chdir project --anonymous".split())
    assert (ran.code, ran.err.splitlines()[-1]) == (0, f"loaded {loaded}")
