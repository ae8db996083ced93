"""The guards cost next to nothing outside a call."""

import json
import subprocess
import sys


def test_python_calls_outside_a_call(sqlite_url, pytestconfig):
    """A statement makes at most 15% more Python calls than without the extension."""
    # In a new process, since the listeners are global.
    command = [sys.executable, "-m", "tests.db.overhead", sqlite_url]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath)
    before, after = json.loads(output)
    assert len(before) == 4

    for name, calls in before.items():
        assert after[name] <= calls * 1.15, name
