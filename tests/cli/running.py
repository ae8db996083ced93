"""Three ways to run a command. Use the first one that can show the behaviour.

``invoke`` runs it in this process. ``forked`` gives it its own modules, directory and
file descriptors. ``flask`` starts a new interpreter, which takes about a second.
"""

import json
import os
import subprocess
import sys
from dataclasses import dataclass

from click.testing import CliRunner
from flask.cli import ScriptInfo, cli

from flask_questpie_mcp.cli import mcp
from tests.support.forks import run_forked


@dataclass(frozen=True)
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def rows(self):
        """The lines of the output, with single spaces between their cells."""
        return [" ".join(line.split()) for line in self.out.splitlines()]


def invoke(app, *args, input=None):
    # Click before 8.2 mixes the two streams unless told not to.
    apart = {"mix_stderr": False} if hasattr(CliRunner(), "mix_stderr") else {}
    ran = CliRunner(**apart).invoke(
        mcp,
        args,
        input=input,
        obj=ScriptInfo(create_app=lambda: app),
        catch_exceptions=False,
    )
    return Ran(ran.exit_code, ran.stdout, ran.stderr)


def forked(directory, *args):
    return Ran(*run_forked(directory, _flask_main, args))


def _flask_main(args):
    cli.main(args, prog_name="flask")


def flask(directory, *args, env=None, program=("-m", "flask")):
    ran = subprocess.run(
        [sys.executable, *program, *args],
        cwd=directory,
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        timeout=120,
    )
    return Ran(ran.returncode, ran.stdout, ran.stderr)


def only(findings, check):
    """The one finding of a check."""
    (finding,) = [each for each in findings if each["check"] == check]
    return finding
