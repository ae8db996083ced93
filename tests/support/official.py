"""The official clients and tools, as ``tests/run`` installs them."""

import contextlib
import os
import subprocess

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from .servers import ROOT

_NODE_PROGRAMS = ROOT / "tests/clients/node_modules/.bin"
_MCP1_PYTHON = ROOT / ".venv-mcp1/bin/python"


@contextlib.asynccontextmanager
async def connect(url, token=None, **options):
    """The Python client, connected over HTTP. ``options`` are ``Client``'s."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}

    async with (
        httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http,
        Client(streamable_http_client(url, http_client=http), **options) as client,
    ):
        yield client


def run_node(program, *args, env=None):
    """Run ``node`` 22, or a program from ``package.json``, and give its output."""
    return run(_NODE_PROGRAMS / program, *args, env=_node_env() | (env or {}))


@contextlib.contextmanager
def start_node(program, *args):
    """Like ``run_node``, but give the output as a stream while the program runs."""
    with subprocess.Popen(
        [_NODE_PROGRAMS / program, *args],
        env=os.environ | _node_env(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    ) as process:
        try:
            yield process.stdout
        finally:
            process.kill()


def _node_env():
    if not (_NODE_PROGRAMS / "node").exists():
        pytest.skip("Needs Node 22, which tests/run installs where there is npm.")

    return {"PATH": f"{_NODE_PROGRAMS}{os.pathsep}{os.environ['PATH']}"}


def run_mcp1(script, *args):
    """Run a script with the 1.x Python client at hand, and give its output."""
    if not _MCP1_PYTHON.exists():
        pytest.skip("Needs the 1.x Python client, which tests/run installs.")

    return run(_MCP1_PYTHON, script, *args)


def run(*command, env=None):
    """The output of a command that must succeed."""
    ran = subprocess.run(
        command,
        cwd=ROOT,
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout
