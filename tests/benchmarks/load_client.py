"""One principal of the load run, who remembers what it was told of each write."""

import itertools
import json
import socket
import struct
import time
from collections import Counter
from http.client import HTTPConnection
from random import Random

from tests.support.wire import headers_for, message, messages_in

from .load_app import HURRY_SECONDS

_FAILURES = {
    "crash": "internal",
    "refuse": "tool_error",
    "overflow": "output_too_large",
    "commit and crash": "internal",
}
_TASKS = {"extensions": {"io.modelcontextprotocol/tasks": {}}}


class Caller:
    def __init__(self, name, port):
        self.name = name
        #: One for the app's own ``token_loader``, until the caller signs in.
        self.token = name
        self.outcomes = Counter()
        #: By marker: whether the row must be stored, must not be, or (None) may be.
        self.stored = {}
        #: By marker: the text that the row must have.
        self.texts = {}
        self._own = []
        self._port = port
        self._random = Random(name)
        self._numbers = itertools.count()
        self._connection = HTTPConnection("127.0.0.1", port, timeout=60)

    def work(self, stop, pause):
        mix = {
            self.read: 25,
            self.pry: 10,
            self.create: 20,
            self.update: 10,
            self.delete: 3,
            self.repeat: 3,
            self.fail: 12,
            self.race: 8,
            self.drop: 9,
            self.batch: 8,
            self.task: 4,
            self.sign_in: 2,
        }

        while not stop.wait(self._random.expovariate(1 / pause)):
            self._random.choices(list(mix), mix.values())[0]()

        self.close()

    def close(self):
        self._connection.close()

    def call(self, name, arguments, *codes):
        """The value and the error's details, of a call that may fail with ``codes``."""
        result = self._send(*self._request(name, arguments))["result"]
        value = result.get("structuredContent")
        error = result.get("_meta", {}).get("questpie/error", {})
        self.outcomes[error.get("code", "ok")] += 1
        assert not error or error["code"] in ("busy", *codes), (name, arguments, result)

        for row in value.get("docs", [value]) if value else []:
            assert row.get("owner", self.name) == self.name, (self.name, result)

        return value, error

    def read(self):
        self.call("notes_list", {"sort": ["-id"], "limit": 20})

    def pry(self):
        """Ask for rows that are mostly another's."""
        newest = self._own[-1][0] if self._own else 1
        self.call("notes_get", {"id": self._random.randint(1, newest)}, "not_found")
        value, _ = self.call("notes_list", {"where": {"owner": {"ne": self.name}}})
        assert not value or not value["docs"]

    def create(self):
        marker = self._marker()

        if self._random.random() < 0.7:
            self._write(marker, "notes_create", {"data": {"marker": marker}})
        else:
            self._write(marker, "add_note", {"marker": marker})

    def update(self):
        if self._own:
            (id, marker), text = self._random.choice(self._own), self._marker()

            if self.call("notes_update", {"id": id, "data": {"text": text}})[0]:
                self.texts[marker] = text

    def delete(self):
        if self._own and self.call("notes_delete", {"id": self._own[0][0]})[0]:
            self.stored[self._own.pop(0)[1]] = False

    def repeat(self):
        if self._own:
            data = {"marker": self._own[-1][1]}
            assert self.call("notes_create", {"data": data}, "conflict")[1]
            assert self.call("notes_create", {"data": 7}, "invalid_input")[1]

    def fail(self):
        marker, fate = self._marker(), self._random.choice(list(_FAILURES))
        arguments = {"marker": marker, "fate": fate}
        assert not self._write(marker, "write", arguments, _FAILURES[fate])

    def race(self):
        """End close to the deadline, on either side of it, or long after it."""
        marker = self._marker()
        fate = self._random.choice(["sleep", "sleep and commit", "query"])
        seconds = HURRY_SECONDS + self._random.uniform(-0.04, 0.01)

        if self._random.random() < 0.2:
            seconds = 30 if fate == "query" else 2 * HURRY_SECONDS

        arguments = {"marker": marker, "fate": fate, "seconds": seconds}
        self._write(marker, "hurry", arguments, "timeout")

    def drop(self):
        """Hang up: within the body, before the reply, or in the middle of a stream."""
        marker, when = self._marker(), self._random.choice(["body", "reply", "stream"])
        body, headers = self._request("write", {"marker": marker, "fate": when})
        headers["Content-Length"] = len(body)
        connection = HTTPConnection("127.0.0.1", self._port, timeout=60)
        connection.request(
            "POST", "/mcp", body[:-20] if when == "body" else body, headers
        )

        if self._random.random() < 0.5:
            reset = struct.pack("ii", 1, 0)
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset)

        if when == "stream":
            connection.getresponse().close()
        else:
            time.sleep(self._random.uniform(0, 0.005))

        connection.close()
        self.stored[marker] = None if when == "reply" else False
        self.outcomes["dropped"] += 1

    def batch(self):
        """Write three notes at once. A repeated marker fails all of them."""
        markers = [self._marker() for _ in range(3)]
        repeated = markers[:1] if self._random.random() < 0.4 else []
        steps = [
            {"collection": "notes", "operation": "create", "data": {"marker": marker}}
            for marker in markers + repeated
        ]
        codes = ["conflict"] if repeated else []
        value, _ = self.call("collections_write", {"steps": steps}, *codes)
        assert not (value and repeated)
        self.stored |= dict.fromkeys(markers, bool(value))
        self.outcomes["batches"] += 1

    def task(self):
        """Write in a task, which may fail or be cancelled, and poll until it ends."""
        marker = self._marker()
        fate = self._random.choice(["succeed", "crash", "refuse", "stream"])
        arguments = {"marker": marker, "fate": fate}
        task = self._send(*self._request("write_later", arguments, _TASKS))["result"]

        if "taskId" not in task:
            assert task["_meta"]["questpie/error"]["code"] == "busy", task
            self.stored[marker] = False
            return

        if fate == "stream":
            self._ask_about(task, "tasks/cancel")

        while task["status"] == "working":
            time.sleep(0.2)
            task = self._ask_about(task, "tasks/get") or task

        done = task["status"] == "completed" and not task["result"].get("isError")
        assert done == (fate == "succeed") or fate == "stream", task
        self.stored[marker] = done
        self.outcomes[f"tasks {task['status']}"] += 1

    def sign_in(self):
        """Get a sign-in token. The one that it replaces must be refused at once."""
        self._connection.request("POST", f"/tokens/{self.name}")
        token = self._connection.getresponse().read().decode()

        if self.token != self.name:
            self._connection.request("POST", "/mcp", *self._request("notes_list", {}))
            response = self._connection.getresponse()
            text = response.read().decode()
            assert response.status == 401 or '"busy"' in text, text

        self.token = token
        self.outcomes["sign-ins"] += 1

    def _ask_about(self, task, method):
        """Return the result, or ``None`` if the server is busy."""
        sent = message(method, {"taskId": task["taskId"]}, capabilities=_TASKS)
        reply = self._send(*self._encode(sent))

        if "error" in reply:
            assert reply["error"]["data"]["questpie/error"]["code"] == "busy", reply

        return reply.get("result")

    def _send(self, body, headers):
        self._connection.request("POST", "/mcp", body, headers)
        response = self._connection.getresponse()
        text = response.read().decode()
        return messages_in(response.headers["Content-Type"], text)[-1]

    def _write(self, marker, name, arguments, *codes):
        value, error = self.call(name, arguments, *codes)
        self.stored[marker] = None if error.get("mayHaveCommitted") else not error

        if value:
            self._own.append((value["id"], marker))

        return value

    def _marker(self):
        return f"{self.name} {next(self._numbers)}"

    def _request(self, name, arguments, capabilities=None):
        params = {"name": name, "arguments": arguments, "_meta": {"progressToken": 1}}
        return self._encode(message("tools/call", params, capabilities=capabilities))

    def _encode(self, sent):
        own = {
            "Authorization": f"Bearer {self.token}",
            "Content-Type": "application/json",
        }
        return json.dumps(sent).encode(), headers_for(sent) | own
