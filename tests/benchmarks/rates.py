"""Measure contenders' requests per second of CPU.

A shared machine's speed changes from one second to the next. So the contenders take
turns that are much shorter than that.
"""

import re
import selectors
import socket
import time
from collections import Counter
from contextlib import ExitStack

CONNECTIONS = 8
TURN_SECONDS = 0.04
WARM_UP_TURNS = 2

_LENGTH = re.compile(rb"^content-length: (\d+)", re.IGNORECASE | re.MULTILINE)


def measure(contenders, job, turns):
    """Return each contender's rate, by name, over this many turns of each."""
    expected = {each: each.reply(job) for each in contenders}
    requests, seconds = Counter(), Counter()

    for each, reply in expected.items():
        job.check(reply, bare=each.name.startswith("floor"))

    for turn in range(-WARM_UP_TURNS, turns):
        for each in contenders[:: -1 if turn % 2 else 1]:
            count, spent = _take_turn(each, job, expected[each])

            if turn >= 0:
                requests[each.name] += count
                seconds[each.name] += spent

    return {name: requests[name] / seconds[name] for name in requests}


def _take_turn(contender, job, expected):
    """Return how many requests were answered, and the CPU seconds that they took."""
    address, body = ("127.0.0.1", contender.port), job.body
    host = "{}:{}".format(*address)
    headers = job.headers | {"Host": host, "Content-Length": len(body)}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    request = f"POST /mcp HTTP/1.1\r\n{lines}\r\n".encode() + body

    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())

        for _ in range(CONNECTIONS):
            connection = stack.enter_context(socket.create_connection(address, 60))
            selector.register(connection, selectors.EVENT_READ)

        # Accepting the connections, and refilling the CPU's caches, is not counted.
        _send_for(0, selector, request, expected)
        before = contender.cpu_seconds()
        count = _send_for(TURN_SECONDS, selector, request, expected)
        return count, contender.cpu_seconds() - before


def _send_for(seconds, selector, request, expected):
    """Keep a request open on each connection, and return how many were answered."""
    until, sent, answered = time.monotonic() + seconds, CONNECTIONS, 0

    for key in selector.get_map().values():
        key.fileobj.sendall(request)

    while answered < sent:
        ready = selector.select(60)
        assert ready, "A reply was lost."

        for key, _ in ready:
            reply = _read_reply(key.fileobj)
            assert reply == expected, reply
            answered += 1

            if time.monotonic() < until:
                key.fileobj.sendall(request)
                sent += 1

    return answered


def _read_reply(connection):
    """Return a body. 'http.client' is too slow to keep the fastest servers busy."""
    data = b""

    while True:
        chunk = connection.recv(1 << 17)
        assert chunk, "The server closed a connection."
        data += chunk
        head, _, body = data.partition(b"\r\n\r\n")
        assert not body or head.startswith(b"HTTP/1.1 200 "), data

        if body.endswith(b"\r\n0\r\n\r\n"):  # Chunked. The JSON has no line breaks.
            return b"".join(body.split(b"\r\n")[1::2])

        if body and (length := _LENGTH.search(head)) and len(body) >= int(length[1]):
            return body
