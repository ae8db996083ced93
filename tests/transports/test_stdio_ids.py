"""The error for a line that can't be parsed carries its id, or its client hangs."""

import json

import pytest

from flask_questpie_mcp import public_error_code
from tests.support.apps import make_app

PING = b'{"jsonrpc":"2.0","id":"last","method":"ping"}'
LINE_LIMIT = 2 << 20
FAULTS = {
    "half a surrogate pair": (rb'"\ud83d"', "invalid_input"),
    "Latin-1": (b'"caf\xe9"', "invalid_input"),
    "NaN": (b"NaN", "invalid_input"),
    "a raw tab": (b'"a\tb"', "invalid_input"),
    "deep nesting": (b"[" * 20_000 + b"]" * 20_000, "invalid_input"),
    "3 MB of text": (b'"%b"' % (b"x" * 3_000_000), "input_too_large"),
}


def serve(*lines):
    app, mcp = make_app()
    mcp.tool("echo", access=True, scopes=False)(lambda args, ctx: "ok")
    command = ["mcp", "stdio", "--anonymous"]
    result = app.test_cli_runner().invoke(
        args=command, input=b"\n".join([*lines, PING])
    )
    *replies, last = map(json.loads, result.stdout.splitlines())
    assert last == {"jsonrpc": "2.0", "id": "last", "result": {}}
    return replies


def call_with(value, before=b"", after=b""):
    params = (
        b'{"id":1,"name":"echo","arguments":{"id":2,"a":%b,"b":[{"id":3}]}}' % value
    )
    rest = b'"jsonrpc":"2.0","method":"tools/call","params":%b' % params
    return b"{%b%b%b}" % (before, rest, after)


@pytest.mark.parametrize("fault", FAULTS)
def test_the_id_is_found_before_or_after_the_fault(fault):
    value, code = FAULTS[fault]
    replies = serve(
        b"\xef\xbb\xbf" + call_with(value, before=b'"id":7,'),
        call_with(value, after=rb' , "\u0069d" : "a,\"}b" ') + b"\r",
        call_with(value, after=b',"id":8.0'),
    )
    assert [reply["id"] for reply in replies] == [7, 'a,"}b', 8]
    assert {public_error_code(reply) for reply in replies} == {code}


@pytest.mark.parametrize("offset", range(-1, 4))
def test_an_escape_may_be_split_between_two_reads(offset):
    start = call_with(b"@").index(b"@")
    text = b'"%b\\",\\"id\\":5}}}\\\\"' % (b"x" * (LINE_LIMIT - start - 2 + offset))
    (reply,) = serve(call_with(text, after=b',"id":7'))
    assert reply["id"] == 7


@pytest.mark.parametrize(
    "line",
    [
        call_with(b"NaN"),
        call_with(b"NaN", before=b'"id":[1],'),
        call_with(b"NaN", before=rb'"id":"\ud83d",'),
        b"[%b]" % call_with(b"NaN", before=b'"id":1,'),
        b'{"jsonrpc":"2.0","method":"ping","id":12',
    ],
)
def test_no_id_is_guessed(line):
    assert [reply["id"] for reply in serve(line)] == [None]


def test_half_a_surrogate_pair_is_named_as_a_cause():
    (reply,) = serve(call_with(rb'"\ud83d"', before=b'"id":1,'))
    assert "surrogate" in reply["error"]["message"]


def test_the_id_of_an_unreadable_answer_is_not_taken_for_a_requests():
    assert serve(rb'{"jsonrpc":"2.0","id":1,"result":{"a":"\ud83d"}}') == []
