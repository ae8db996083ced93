"""Checks the server's messages against the JSON Schema of their revision.

The schemas come from the installed conformance suite. Without it, which needs npm,
``wire.validate`` still checks messages against the models of ``mcp_types``.
"""

import json
import subprocess
from functools import cache, lru_cache
from pathlib import Path

from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for

NEWEST = "2026-07-28"
#: The suite has no schema for 2024-11-05, whose messages are also valid in this one.
OLDEST = "2025-03-26"

_HERE = Path(__file__).parent
_MODULES = _HERE.parent / "clients/node_modules"


@cache
def schemas():
    """Each revision's schema, or nothing if the suite is not installed."""
    node = _MODULES / ".bin/node"
    bundle = _MODULES / "@modelcontextprotocol/conformance/dist/index.js"

    if not node.exists():
        return {}

    command = [node, _HERE / "spec_schemas.js", bundle, NEWEST]
    found = json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL))

    # These copies predate a correction: a number field's bounds may be fractions.
    for schema in found.values():
        number = _definitions(schema).get("NumberSchema", {}).get("properties", {})

        for keyword in number.keys() & {"minimum", "maximum", "default"}:
            number[keyword]["type"] = "number"

    return found


def check(received, method, version):
    """Fail unless a message sent in answer to ``method`` is valid in ``version``."""
    if not schemas():
        return

    if method == "initialize" and "result" in received:
        version = received["result"]["protocolVersion"]

    version = version if version in schemas() else OLDEST

    if "method" in received:
        kind = "Request" if "id" in received else "Notification"
        _check(f"JSONRPC{kind}", version, received)
        _check(_by_method(version)[received["method"]], version, received)
    elif "error" in received:
        # JSON-RPC requires a null id where the request's is unknown, and so does the
        # official Python client. No revision's schema allows for that.
        envelope = received | {"id": 0} if received["id"] is None else received
        name = "JSONRPCError" if version < "2025-11-25" else "JSONRPCErrorResponse"
        _check(name, version, envelope)
    else:
        result = received["result"]
        _check("JSONRPCResponse", version, received | {"result": {"resultType": ""}})
        _check(_result_name(result, method, version), version, result)


def is_about_a_task(result, method):
    """The revisions' schemas leave these to the extension, and so to its scenarios."""
    return result.get("resultType") == "task" or (method or "").startswith("tasks/")


def _result_name(result, method, version):
    if is_about_a_task(result, method):
        return "Result"

    if result.get("resultType") == "input_required":
        return "InputRequiredResult"

    name = _by_method(version).get(method, "").removesuffix("Request") + "Result"
    return name if name in _definitions(schemas()[version]) else "Result"


@cache
def _by_method(version):
    """The name of each request's and notification's definition."""
    return {
        method: name
        for name, node in _definitions(schemas()[version]).items()
        if (method := node.get("properties", {}).get("method", {}).get("const"))
    }


def _definitions(schema):
    return schema.get("$defs") or schema["definitions"]


def _check(name, version, value):
    # Most tests get the same listings, which are slow to validate.
    problem = _problem(name, version, json.dumps(value))
    assert problem is None, f"Not a valid {name} of {version}: {problem}"


@lru_cache(maxsize=256)
def _problem(name, version, text):
    error = best_match(_validator(name, version).iter_errors(json.loads(text)))
    return error and f"{error.json_path}: {error.message:.500}"


@cache
def _validator(name, version):
    schema = schemas()[version]
    place = "$defs" if "$defs" in schema else "definitions"
    return validator_for(schema)(schema | {"$ref": f"#/{place}/{name}"})
