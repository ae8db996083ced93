"""Each host, set up as its user would with the settings that we print, and offline.

A scenario is a test that plays the model::

    with deploy("token") as blog, chat(codex, blog) as model:
        assert "moths" in model.call("posts_get", id=3)

A host is a function that writes its settings, signs in if the blog needs that, and
gives the command and the variables that start a conversation.
"""

import contextlib
import fcntl
import json
import os
import pty
import re
import select
import shlex
import struct
import sys
import termios
import time
from pathlib import Path

from . import sandbox
from .model import PATIENCE, GeminiModel, OpenAIModel

_ESCAPES = re.compile(r"\x1b\[[\d;?]*[a-zA-Z]")
_HERE = Path(__file__).parent
_PROGRAMS = sandbox.INSTALLED / "node_modules/.bin"


@contextlib.contextmanager
def chat(host, blog):
    """Start a conversation, and give the ``Model`` when it is first its turn."""
    with (GeminiModel if host is gemini else OpenAIModel)().served() as model:
        with sandbox.start(*host(blog, model.origin)) as process:
            model.listen(process)
            yield model
            model.finish()


_CODEX = """\
model = "scripted"
model_provider = "scripted"
check_for_update_on_startup = false
mcp_oauth_credentials_store = "file"
analytics.enabled = false
feedback.enabled = false
features.plugins = false
features.apps = false

[model_providers.scripted]
name = "scripted"
base_url = "{origin}/v1"
env_key = "OPENAI_API_KEY"
wire_api = "responses"

{printed}
required = true
startup_timeout_sec = 120
default_tools_approval_mode = "approve"
"""


def codex(blog, origin):
    printed = blog.settings("codex")
    _write(".codex/config.toml", _CODEX.format(origin=origin, printed=printed))
    program, env = _PROGRAMS / "codex", _user(blog) | {"OPENAI_API_KEY": "dummy"}

    if blog.way == "sign-in":
        with sandbox.start([program, "mcp", "login", "blog"], env) as login:
            assert login.wait(PATIENCE) == 0

    return [program, "exec", "--skip-git-repo-check", "Go."], env


_GEMINI = {
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    "privacy": {"usageStatisticsEnabled": False},
    "telemetry": {"enabled": False},
    "security": {
        "auth": {"selectedType": "gemini-api-key"},
        "folderTrust": {"enabled": False},
    },
}


def gemini(blog, origin):
    printed = json.loads(blog.settings("gemini"))
    _write(".gemini/settings.json", json.dumps(_GEMINI | printed))
    command = [_PROGRAMS / "gemini", "-m", "gemini-2.5-pro", "--yolo"]
    env = _user(blog) | {
        "GEMINI_API_KEY": "dummy",
        "GOOGLE_GEMINI_BASE_URL": origin,
        "GEMINI_CLI_NO_RELAUNCH": "true",
        "GEMINI_FORCE_FILE_STORAGE": "true",
    }

    if blog.way == "sign-in":
        with terminal([*command, "-i", "/mcp auth blog"], env) as expect:
            expect("Do you want to continue?", "\r")
            expect("Successfully authenticated")

    return [*command, "-p", "Go."], env


def pydantic_ai(blog, origin):
    command, env = _agent("pydantic-ai", "pydantic_ai_agent.py", blog, origin)
    return command, env | {"FASTMCP_CHECK_FOR_UPDATES": "off"}


def langchain(blog, origin):
    command, env = _agent("langchain", "langchain_agent.py", blog, origin)
    return command, env | {"LANGSMITH_TRACING": "false"}


HOSTS = [codex, gemini, pydantic_ai, langchain]


def _agent(venv, script, blog, origin):
    settings = _write("mcp.json", blog.settings("claude-code"))
    python = sandbox.INSTALLED / venv / "bin/python"
    env = _user(blog) | {"OPENAI_API_KEY": "dummy", "OPENAI_BASE_URL": f"{origin}/v1"}
    return [python, _HERE / script, settings, blog.way], env


def _user(blog):
    """The variables through which a host has Bob's token, or opens his browser."""
    if blog.way != "sign-in":
        return {"MCP_TOKEN": blog.token} if blog.way == "token" else {}

    program = shlex.join([sys.executable, str(_HERE / "user.py")])
    # A host may wait for the command before it listens for the callback.
    opener = _write("bin/xdg-open", f'#!/bin/sh\n{program} "$1" &\n')
    opener.chmod(0o755)
    return {
        "BLOG_PASSWORD": blog.password,
        "BROWSER": str(opener),
        "DISPLAY": ":none",
        "PATH": f"{opener.parent}{os.pathsep}{os.environ['PATH']}",
    }


@contextlib.contextmanager
def terminal(command, env):
    """Run a host on a terminal. Give ``expect(text, keys)``, which waits and types."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 50, 200, 0, 0))
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)

    def expect(text, keys=""):
        shown, until = b"", time.monotonic() + PATIENCE

        while text not in (plain := _ESCAPES.sub("", shown.decode(errors="replace"))):
            left = max(0, until - time.monotonic())
            assert left and select.select([ours], [], [], left)[0], plain[-4000:]
            shown += os.read(ours, 65536)

        os.write(ours, keys.encode())

    with (
        open(ours, "rb"),
        open(theirs, "rb"),
        sandbox.start(command, env | {"TERM": "xterm"}, **streams),
    ):
        yield expect


def _write(name, text):
    path = Path.home() / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path
