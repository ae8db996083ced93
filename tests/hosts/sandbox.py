"""Keeps a host from reaching anything but loopback, or reading our environment.

The hosts report to their makers by default, and look for keys and settings wherever
they can. So each test runs again in new namespaces, together with its server, model and
host. There the only interface is loopback, the only processes are the test's own, the
environment is made from nothing, and the home folder is empty. When the test ends, the
kernel ends all that it started.

Start a host only with ``start``, which refuses to run anywhere else.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.servers import ROOT

INSTALLED = ROOT / ".venv-hosts"

#: Holds the id of the network namespace that the sandbox was entered from.
_OUTSIDE = "SANDBOX_ENTERED_FROM"
_UNSHARE = "unshare --net --pid --fork --mount-proc --kill-child --map-root-user"
# Without '--confcutdir', each run would load the whole suite's plugins.
_PYTEST = "-m pytest -q --tb=short -p no:cacheprovider --confcutdir=tests/hosts"


def is_inside():
    return _OUTSIDE in os.environ and os.environ[_OUTSIDE] != _network()


def _network():
    return os.readlink("/proc/self/ns/net")


def run_test(node_id):
    """Run one test in a new sandbox, and fail with its report if it fails."""
    programs = [shutil.which(name) for name in ("unshare", "ip", "node")]

    if not (all(programs) and (INSTALLED / "node_modules").exists()):
        pytest.skip("Needs Linux's unshare and ip, npm, and tests/hosts/install.")

    folders = [*(os.path.dirname(each) for each in programs), os.defpath]

    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "home").mkdir()
        env = {
            _OUTSIDE: _network(),
            "HOME": f"{scratch}/home",
            "TMPDIR": scratch,
            "PATH": os.pathsep.join(folders),
            "LANG": "C.UTF-8",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        ran = subprocess.run(
            [
                *("env", "-i", *(f"{name}={value}" for name, value in env.items())),
                *_UNSHARE.split(),
                *("sh", "-c", 'ip link set lo up && "$@"', "sh"),
                *(sys.executable, *_PYTEST.split(), node_id),
            ],
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            timeout=600,
        )

    if ran.returncode != 0 or "1 passed" not in ran.stdout:
        pytest.fail(ran.stdout, pytrace=False)


@contextlib.contextmanager
def start(command, env, **options):
    """Run a host in an empty project, until the block ends. pytest shows its output."""
    assert is_inside(), "A host may only be started in the sandbox."
    project = Path.home() / "project"
    project.mkdir(exist_ok=True)
    options.setdefault("stdin", subprocess.DEVNULL)

    with subprocess.Popen(
        command, cwd=project, env=os.environ | env, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()
