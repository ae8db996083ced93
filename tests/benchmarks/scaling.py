"""Time and memory at ten times the usual size, and the time to refuse what is too big.

The app is called in this process, so the figures leave out the server and the network.
"""

import argparse
import gc
import itertools
import json
import sys
import time
import tracemalloc
from statistics import median

from marshmallow import fields

from flask_questpie_mcp import JSONSchema, authenticated
from tests.fuzz.app import fuzzed_app
from tests.fuzz.fuzzers import code_of
from tests.support.apps import make_app
from tests.support.wire import headers_for, message

MAX_GROWTH = 10
MAX_REFUSAL_MS = 50
_ROUNDS = 15
#: Just under the limit on a whole message.
_BULK = (2 << 20) - 1000


def sized_app(tools=0, rows=0, **config):
    app, mcp = make_app(**config)
    private = {"access": authenticated, "scopes": False}
    item = {"name": fields.String(), "count": fields.Integer()}
    items = {"items": fields.List(fields.Nested(item)), "text": fields.String()}
    result = {"items": _items(rows)}
    mcp.tool("take", **private, input_schema=items)(lambda args, ctx: None)
    unique = {"type": "object", "properties": {"items": {"uniqueItems": True}}}
    mcp.tool("set", **private, input_schema=JSONSchema(unique))(lambda args, ctx: None)
    mcp.tool("give", **private)(lambda args, ctx: result)
    mcp.tool("dump", **private, output_schema=items)(lambda args, ctx: result)
    mcp.tool("say", **private)(lambda args, ctx: "x" * (10 << 20))

    for number in range(tools):
        # A rule of its own for each, which is the most work for a listing.
        access = {"access": lambda ctx: authenticated(ctx), "scopes": False}
        mcp.tool(f"tool_{number}", **access, input_schema=item)(lambda args, ctx: None)

    return app


def _items(count):
    return [{"name": f"item {n}", "count": n} for n in range(count)]


def request(app, name=None, arguments=None, *, raw=None, tokens=("ann",), **params):
    """A function that sends one message, and gives the reply's body.

    :param raw: Stands for the arguments, where they can't be had from ``json.dumps``.
    """
    params |= {"name": name, "arguments": "RAW" if raw else arguments}
    sent = message("tools/call", params) if name else message("tools/list")
    body = json.dumps(sent, separators=(",", ":")).encode()
    body = body.replace(b'"RAW"', raw) if raw else body
    client, tokens = app.test_client(), itertools.cycle(tokens)
    headers = headers_for(sent) | {"Content-Type": "application/json"}

    def send():
        token = {"Authorization": f"Bearer {next(tokens)}"}
        return client.post("/mcp", data=body, headers=headers | token).data

    return send


def crowd(count):
    """A call from each of so many principals, whom a rate limit remembers."""
    tokens = [f"user{number}" for number in range(count)]
    send = request(sized_app(MCP_RATE_LIMIT="1000/minute"), "take", tokens=tokens)

    def send_all():
        for _ in range(499):
            send()

        return send()

    return send_all


#: The usual size of each thing, and a request of a given size.
GROWTH = {
    "objects in the arguments": (
        150,
        lambda n: request(sized_app(), "take", {"items": _items(n)}),
    ),
    "the same, to be unique": (
        150,
        lambda n: request(sized_app(), "set", {"items": _items(n)}),
    ),
    "characters in an argument": (
        6000,
        lambda n: request(sized_app(), "take", {"text": "x" * n}),
    ),
    "objects in the result": (300, lambda n: request(sized_app(rows=n), "give")),
    "objects through a schema": (300, lambda n: request(sized_app(rows=n), "dump")),
    "tools, to list them": (50, lambda n: request(sized_app(tools=n))),
    "tools, to call one": (50, lambda n: request(sized_app(tools=n), "take")),
    "principals, in 500 calls": (50, crowd),
}


def refusals(things):
    app, limited = sized_app(), sized_app(MCP_RATE_LIMIT="1/hour")
    large = sized_app(rows=34_000)
    request(limited, "take")()
    keys = {f"k{n}": 0 for n in range(_BULK // 12)}
    return {
        "a body of 20 MiB": request(app, "take", {"text": "x" * (20 << 20)}),
        "2 MiB of text": request(app, "take", {"text": "x" * _BULK}),
        "2 MiB of numbers": request(app, "take", {"items": [0] * (_BULK // 2)}),
        "2 MiB of empty lists": request(app, "take", {"items": [[]] * (_BULK // 3)}),
        "2 MiB of keys": request(app, "take", keys),
        "2 MiB of signed state": request(app, "take", requestState="a." * (_BULK // 2)),
        "100,000 nested brackets": request(app, "take", raw=b"[" * 100_000),
        "a 5,000-digit number": request(app, "take", raw=b"9" * 5000),
        "17 levels": request(app, "take", raw=b'{"a":%b}' % (b"[" * 17 + b"]" * 17)),
        "24,000 empty lists": request(app, "take", {"items": [[]] * 24_000}),
        "5,000 unknown arguments": request(
            app, "take", dict(list(keys.items())[:5000])
        ),
        "1,000 filter values": request(
            things, "things_list", {"where": {"id": {"in": list(range(1000))}}}
        ),
        "1,000 filter clauses": request(
            things, "things_list", {"where": {"OR": [{"id": 1}] * 1000}}
        ),
        "a cursor of 60 kB": request(things, "things_list", {"cursor": "A" * 60_000}),
        "a result of 10 MiB": request(app, "say"),
        "a result of 100,000 values": request(large, "give"),
        "the same through a schema": request(large, "dump"),
        "a catalog of 200 kB": request(sized_app(tools=1400, MCP_MAX_TOOLS=2048)),
        "a call over the rate limit": request(limited, "take"),
    }


def milliseconds(send, clock):
    started = clock()
    send()
    return (clock() - started) * 1000


def peak_bytes(send):
    # This empties the free lists, from which a small request would take unseen.
    gc.collect()
    tracemalloc.start()

    try:
        send()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def check_growth():
    print(f"{'':28}{'size':>16}{'CPU ms':>18}{'time':>8}{'memory':>8}")
    held = True

    for name, (usual, make) in GROWTH.items():
        sends = make(usual), make(usual * 10)

        for send in sends:
            assert code_of(reply := json.loads(send())) is None, reply

        rounds = [
            [milliseconds(send, time.process_time) for send in sends]
            for _ in range(_ROUNDS)
        ]
        small, large = map(median, zip(*rounds, strict=True))
        slower = median(b / a for a, b in rounds)
        before, after = map(peak_bytes, sends)
        fits = max(slower, after / before) <= MAX_GROWTH
        held &= fits
        print(
            f"{name:28}{f'{usual} to {usual * 10}':>16}"
            f"{f'{small:.1f} to {large:.1f}':>18}{slower:7.1f}x{after / before:7.1f}x"
            f"{'' if fits else '  MISSED'}"
        )

    return held


def check_refusals():
    print(f"\n{'':28}{'code':>18}{'median ms':>11}{'most':>7}")
    held = True

    with fuzzed_app("sqlite://") as things:
        for name, send in refusals(things).items():
            code = code_of(json.loads(send()))
            assert code not in (None, "internal"), name
            times = [milliseconds(send, time.perf_counter) for _ in range(_ROUNDS)]
            fits = median(times) < MAX_REFUSAL_MS
            held &= fits
            print(
                f"{name:28}{code:>18}{median(times):11.1f}{max(times):7.1f}"
                f"{'' if fits else '  MISSED'}"
            )

    return held


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    return 0 if check_growth() & check_refusals() else 1


if __name__ == "__main__":
    sys.exit(main())
