"""The suite's own check of messages catches what a revision doesn't allow."""

import pytest
from flask import Flask

from tests.support import spec
from tests.support.wire import LEGACY, MODERN, REVISIONS, headers_for, message

CHOICES = {"type": "array", "items": {"type": "string", "enum": ["a"]}}
FORM = {"requestedSchema": {"type": "object", "properties": {"tags": CHOICES}}}
URL = {"mode": "url", "url": "https://app.example"}


def question(params):
    params = {"message": "?"} | params
    return {"id": 1, "method": "elicitation/create", "params": params}


@pytest.mark.parametrize(
    ("version", "reply"),
    [
        *((each, {"id": 1, "result": {"content": [{}]}}) for each in REVISIONS),
        (MODERN, {"id": 1, "result": {"content": []}}),
        (LEGACY, {"id": 1, "error": {"code": "1", "message": ""}}),
        (LEGACY, {"method": "notifications/progress", "params": {}}),
        (LEGACY, question(URL)),
        ("2025-06-18", question(FORM)),
    ],
)
def test_invalid_message_fails_the_test(version, reply):
    if not spec.schemas():
        pytest.skip("Needs the conformance suite, which is installed with npm.")

    app = Flask(__name__)
    app.json.sort_keys = False
    app.post("/mcp")(lambda: {"jsonrpc": "2.0", **reply})
    sent = message("tools/call", version=version)

    with pytest.raises(AssertionError, match=f"Not a valid .* of {version}"):
        app.test_client().post(
            "/mcp", json=sent, headers=headers_for(sent, version)
        ).get_data()
