"""``flask mcp stdio``, as the child process of a host."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from threading import Timer

import pytest

from flask_questpie_mcp import public_error_code
from tests.support.servers import ROOT
from tests.support.wire import MODERN, message, validate

PATIENCE = 90
LIMIT = 2 << 20
ON_BOTH = pytest.mark.parametrize("module", ["app", "patched"])


class Host:
    def __init__(self, process, log):
        self.process = process
        self.log = log

    def write(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def send(self, name, id=None, **params):
        self.write(line(name, id, **params) + b"\n")

    def read(self, method="tools/call", version=MODERN):
        return validate(json.loads(self.process.stdout.readline()), method, version)

    def reply(self):
        """The next message that is not a notification."""
        while "id" not in (received := self.read()):
            pass

        return received

    def value(self):
        return self.reply()["result"]["structuredContent"]

    def hang_up(self):
        """End the input, and give the replies that were still to come."""
        self.process.stdin.close()
        rest = [json.loads(each) for each in self.process.stdout]
        assert self.process.wait() == 0
        return [each for each in rest if "id" in each]


def line(name, id=None, **params):
    sent = message("tools/call", {"name": name, **params}, id=id)
    return json.dumps(sent, ensure_ascii=False).encode()


@pytest.fixture
def start(tmp_path):
    @contextmanager
    def start(*flags, module="app", **env):
        app = f"tests.transports.{module}:create_app({str(tmp_path)!r})"
        log = tmp_path / "stderr"

        with (
            log.open("wb") as stderr,
            subprocess.Popen(
                [sys.executable, "-m", "flask", "--app", app, "mcp", "stdio", *flags],
                cwd=ROOT,
                env=os.environ | env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
            ) as process,
        ):
            watchdog = Timer(PATIENCE, process.kill)
            watchdog.start()

            try:
                yield Host(process, log)
            finally:
                watchdog.cancel()
                process.kill()
                print(log.read_text(errors="replace"), file=sys.stderr)

    return start


@pytest.mark.parametrize(
    ("flags", "env", "caller"),
    [
        (["--user", "ann"], {}, ["ann", "user", "stdio"]),
        (["--trusted-maintenance"], {}, [None, "system", "stdio"]),
        ([], {"FLASK_MCP_STDIO_USER": "7"}, ["7", "user", "stdio"]),
    ],
)
def test_authority(start, flags, env, caller):
    """The caller is whoever the flags or the config name."""
    with start(*flags, **env) as host:
        host.send("who")
        assert host.value() == {"value": caller}
        assert host.hang_up() == []


def test_no_authority(start):
    """With no caller named, the command exits and says so, on stderr alone."""
    with start() as host:
        assert host.process.stdout.read() == b""
        assert host.process.wait() == 2
        assert "exactly one of --user ID" in host.log.read_text()


@ON_BOTH
def test_printing(start, module):
    """What the app and its children print goes to stderr, and no child reads stdin."""
    with start("--anonymous", module=module) as host:
        host.send("noisy")
        assert host.value() == {}
        assert host.hang_up() == []

    printed = host.log.read_text()

    for source in ("at start-up.", "by Python: ", "by C.", "by a child: ''"):
        assert f"Printed {source}" in printed


@pytest.mark.parametrize(
    "env",
    [
        {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
        {"PYTHONIOENCODING": "cp1252"},
    ],
)
def test_lines(start, env):
    """Lines are UTF-8 under any locale, however they are begun, ended or spaced."""
    arguments = {"text": "Grüße 🌍\u2028\x85\r\n"}
    sent = line("echo", arguments=arguments)

    with start("--anonymous", **env) as host:
        for before, after in [(b"\xef\xbb\xbf", b"\r\n"), (b"\n \t\r\n\r\n ", b" \n")]:
            host.write(before + sent + after)
            assert host.value() == arguments

        host.write(sent)
        [last] = host.hang_up()
        assert last["result"]["structuredContent"] == arguments


def test_bad_lines(start):
    """A bad or oversized line gets one error, and the next is read as usual."""
    with start("--anonymous") as host:
        for sent, code in [
            (b"Hello?", "invalid_input"),
            (b'"\xff"', "invalid_input"),
            (b"[" * 100_000, "input_too_large"),
            (line("echo").ljust(LIMIT), None),
            (line("echo").ljust(LIMIT + 1), "input_too_large"),
            (line("echo", arguments={"text": "x" * 3 * LIMIT}), "input_too_large"),
            (line("echo"), None),
        ]:
            host.write(sent + b"\r\n")
            assert public_error_code(host.reply()) == code

        assert host.hang_up() == []


@ON_BOTH
def test_side_by_side(start, module):
    """A call that waits holds up no other, and is answered after the input ends."""
    with start("--anonymous", module=module) as host:
        host.send("wait", "slow", _meta={"progressToken": 1})
        assert host.read()["method"] == "notifications/progress"
        host.send("echo", "quick")
        assert host.reply()["id"] == "quick"
        host.send("release", "last")
        results = {each["id"]: each["result"] for each in host.hang_up()}

    assert results.keys() == {"slow", "last"}
    assert results["slow"]["structuredContent"] == {"rows": 0}


@ON_BOTH
def test_cancel(start, module):
    """A cancelled call is stopped, rolled back and never answered."""
    notice = {"jsonrpc": "2.0", "method": "notifications/cancelled"}

    with start("--anonymous", module=module) as host:
        host.send("tick", 0, _meta={"progressToken": 1})
        assert host.read()["method"] == "notifications/progress"

        for id in ("0", None, {}, 0):
            host.write(
                json.dumps(notice | {"params": {"requestId": id}}).encode() + b"\n"
            )

        host.send("outcome")
        status = host.value()
        assert (status["events"], status["rows"]) == ({"cancelled": 1}, 0)
        assert host.hang_up() == []


@ON_BOTH
def test_stuck_at_exit(start, module):
    """Work that ignores its deadline is answered, and does not keep the process."""
    with start("--anonymous", module=module) as host:
        host.send("stuck")
        assert [public_error_code(each) for each in host.hang_up()] == ["timeout"]


def test_interrupt(start):
    """An interrupt ends a patched process, though a thread is waiting for input."""
    with start("--anonymous", module="patched") as host:
        host.send("echo")
        host.reply()
        host.process.send_signal(signal.SIGINT)
        assert host.process.wait() == 1


def test_host_gone(start):
    """When the host stops reading and hangs up, the process ends quietly."""
    with start("--anonymous") as host:
        host.send("tick", _meta={"progressToken": 1})
        host.read()
        host.process.stdout.close()
        host.process.stdin.close()
        assert host.process.wait() == 0
        assert "Traceback" not in host.log.read_text()
