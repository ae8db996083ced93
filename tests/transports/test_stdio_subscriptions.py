"""Subscriptions and tool changes on stdio, which need no store but can share one."""

import json
import queue
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from tests.store.app import create_app
from tests.support.servers import ROOT
from tests.support.waiting import PATIENCE
from tests.support.wire import LEGACY, MODERN, Wire, message, validate

SUBSCRIPTION_ID = "io.modelcontextprotocol/subscriptionId"


class Pipe:
    def __init__(self, process):
        self.version = MODERN
        self._process = process
        self._methods = {}
        self._lines = queue.SimpleQueue()
        self.reader = threading.Thread(target=self._read)
        self.reader.start()

    def _read(self):
        for line in self._process.stdout:
            self._lines.put(line)

    def write(self, sent):
        self._process.stdin.write(json.dumps({"jsonrpc": "2.0"} | sent) + "\n")
        self._process.stdin.flush()

    def send(self, method, **params):
        sent = message(method, params, version=self.version)
        self._methods[sent["id"]] = method
        self.write(sent)
        return sent["id"]

    def next(self):
        received = json.loads(self._lines.get(timeout=4 * PATIENCE))
        return validate(received, self._methods.get(received.get("id")), self.version)

    def told_of(self, name, **arguments):
        """Make a call, and give the one notification that comes of it."""
        self.send("tools/call", name=name, arguments=arguments)
        told, reply = sorted([self.next(), self.next()], key=lambda each: "id" in each)
        assert not reply["result"].get("isError")
        return told


@contextmanager
def stdio(files, uri):
    factory = f"tests.store.app:create_app({str(files)!r}, MCP_STORAGE_URI={uri!r})"
    flask = [sys.executable, "-m", "flask", "--app", factory]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    with subprocess.Popen(
        [*flask, "mcp", "stdio", "--user=ann"], cwd=ROOT, **pipes
    ) as p:
        pipe = Pipe(p)

        try:
            yield pipe
            p.stdin.close()
            assert p.wait(PATIENCE) == 0
        finally:
            p.kill()
            pipe.reader.join()


@pytest.fixture(params=["no store", "redis"])
def uri(request):
    return request.getfixturevalue("redis").uri if request.param == "redis" else None


def test_listen(tmp_path, uri):
    """Subscriptions share the pipe by their ids, until cancelled or the input ends."""
    with stdio(tmp_path, uri) as pipe:
        ids = []

        for wanted in (
            {"resourceSubscriptions": ["note://1"]},
            {"toolsListChanged": True},
        ):
            ids.append(pipe.send("subscriptions/listen", notifications=wanted))
            assert pipe.next()["params"]["notifications"] == wanted

        told = pipe.told_of("touch", uris=["note://1"])
        assert told["params"] == {"uri": "note://1", "_meta": {SUBSCRIPTION_ID: ids[0]}}
        pipe.write(
            {"method": "notifications/cancelled", "params": {"requestId": ids[0]}}
        )
        id = pipe.send("tools/call", name="touch", arguments={"uris": ["note://1"]})
        assert pipe.next()["id"] == id
        told = pipe.told_of("change", tool="switched", verb="disable")
        assert told["method"] == "notifications/tools/list_changed"
        assert told["params"]["_meta"] == {SUBSCRIPTION_ID: ids[1]}

    assert pipe.next()["id"] == ids[1]


def test_legacy(tmp_path, uri):
    """A legacy client subscribes and answers questions on the one pipe."""
    with stdio(tmp_path, uri) as pipe:
        pipe.version = LEGACY
        pipe.send(
            "initialize", protocolVersion=LEGACY, capabilities={"elicitation": {}}
        )
        assert pipe.next()["result"]["capabilities"]["resources"] == {"subscribe": True}
        pipe.send("resources/subscribe", uri="note://1")
        assert pipe.next()["result"] == {}
        assert pipe.told_of("touch", uris=["note://1"])["params"] == {"uri": "note://1"}
        pipe.send("tools/call", name="introduce")

        for text in ("Zoë", "Ng"):
            answer = {"action": "accept", "content": {"text": text}}
            pipe.write({"id": pipe.next()["id"], "result": answer})

        assert pipe.next()["result"]["content"][0]["text"] == "Zoë Ng"


def test_change_from_a_web_worker(tmp_path, redis):
    """On Redis, a stdio subscriber hears of a change that another process made."""
    with stdio(tmp_path, redis.uri) as pipe:
        wanted = {"resourceSubscriptions": ["note://1"]}
        pipe.send("subscriptions/listen", notifications=wanted)
        pipe.next()
        web = Wire(create_app(tmp_path, MCP_STORAGE_URI=redis.uri), "bob")
        web.call("touch", {"uris": ["note://1"]})
        assert pipe.next()["params"]["uri"] == "note://1"
