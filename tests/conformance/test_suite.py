"""The official suite, on one process and on two that share only Redis and a file."""

import contextlib
import json
import re

import pytest

from tests.support.official import run_node
from tests.support.redis import redis_server
from tests.support.relay import relay
from tests.support.servers import ROOT, serve
from tests.support.wire import LEGACY, MODERN

pytestmark = pytest.mark.interop

APP = "tests.conformance.app:create_app()"
SUITE = ROOT / "tests/clients/node_modules/@modelcontextprotocol/conformance"

REQUIRED = {MODERN: 37, LEGACY: 30}
#: Scenarios that the suite runs without scoring them, and that must pass here anyway.
ALSO = {
    MODERN: [
        "json-schema-2020-12",
        "http-header-validation",
        "http-custom-header-server-validation",
        "tasks-capability-negotiation",
        "tasks-dispatch-and-envelope",
        "tasks-lifecycle",
        "tasks-mrtr-composition",
        "tasks-mrtr-input",
        "tasks-request-headers",
        "tasks-request-state-removal",
        "tasks-required-task-error",
        "tasks-wire-fields",
    ],
    LEGACY: ["json-schema-2020-12"],
}


@contextlib.contextmanager
def one_process(folder):
    env = {"MCP_STORAGE_URI": "memory://", "INSTANCE_PATH": str(folder)}

    with serve(APP, "gevent", env=env) as server:
        yield server.url


@contextlib.contextmanager
def two_processes(folder):
    """With one request to a connection, the two strictly take turns."""
    with redis_server() as redis:
        env = {"MCP_STORAGE_URI": redis.uri, "INSTANCE_PATH": str(folder)}
        worker = {"env": env, "options": ["--keep-alive=0"]}

        with (
            serve(APP, "gevent", **worker) as first,
            serve(APP, "gevent", **worker) as second,
            relay(first, second) as front,
        ):
            yield front.url

    assert all(len(list(each.exchanges())) <= 1 for each in front.connections)


def required_scenarios(revision):
    listing = (SUITE / f"requirements/{revision}.yaml").read_text("utf-8")
    return re.search(r"^server:\n((?:  - .+\n)+)", listing, re.M)[1].split()[1::2]


def checks_by_scenario(folder):
    name = re.compile(r"server-(.+)-\d{4}-\d\d-\d\dT.*")
    return {
        name.fullmatch(path.parent.name)[1]: json.loads(path.read_bytes())
        for path in folder.glob("*/checks.json")
    }


@pytest.mark.parametrize("deployment", [one_process, two_processes])
@pytest.mark.parametrize("revision", REQUIRED)
def test_every_scenario_passes(deployment, revision, tmp_path):
    """No check of a required, header, schema or task scenario fails, warns or skips."""
    with deployment(tmp_path) as url:
        options = ["--url", url, "--requirements", revision, "--output-dir", tmp_path]
        run_node("conformance", "server", *options)

    required = required_scenarios(revision)
    assert len(required) == REQUIRED[revision]
    checks = checks_by_scenario(tmp_path)
    outcomes = {
        scenario: {check["status"] for check in checks[scenario]} - {"INFO"}
        for scenario in required + ALSO[revision]
    }
    assert {s: checks[s] for s, seen in outcomes.items() if seen != {"SUCCESS"}} == {}
