"""What users and clients can observe of the program, as JSON.

``record.py`` saves what each function returns on the release, and the tests compare it
with what the function returns now.
"""

import inspect
import json
import re

import flask_questpie_mcp
from flask_questpie_mcp import (
    ConfigurationError,
    Grant,
    Principal,
    QuestpieMCP,
    Signal,
    ToolError,
    Workload,
    public_error_code,
)
from tests.support.wire import LEGACY, MODERN, Wire, message

COMMANDS = "call check config doctor scaffold scopes stdio tools".split()
CALLS = [
    ("books_list", {"where": {"price": {"lt": 9}}, "sort": ["-added"], "offset": 1}),
    ("books_list", {"columns": ["title"], "with": ["owner"], "where": {"id": 4}}),
    ("books_count", {"where": {"OR": [{"price": None}, {"title": {"like": "E%"}}]}}),
    ("books_count", {"where": {"NOT": {"id": {"in": [1, 2]}}}}),
    ("books_get", {"id": 1}),
    ("books_get", {"id": 5}),
    ("books_create", {"data": {"title": " New ", "added": "2021-01-01T10:00:00Z"}}),
    ("books_update", {"id": 1, "clear": ["price"], "expected_version": 1}),
    ("books_update", {"id": 1, "data": {"title": "Late"}, "expected_version": 1}),
    ("books_delete", {"id": 4, "expected_version": 1}),
    ("books_delete", {"id": 6, "expected_version": 1}),
    ("members_list", {}),
    ("branch_get", {}),
    ("branch_update", {"data": {"branchName": "West"}}),
    ("fine", {"days": 3}),
    ("fine", {"days": -1}),
    ("fine", {"days": "many"}),
    ("give", {"kind": "x" * 20_000}),
    *[("give", {"kind": kind}) for kind in ("text", "nothing", "list", "block")],
    *[("give", {"kind": kind}) for kind in ("failure", "abort", "crash")],
    ("reshelve", {}),
    ("report", {"year": 2025, "title": "Loans", "draft": True}),
    ("report", {"year": 1999, "title": "Loans"}),
    ("sign_up", {"name": "cy"}),
    ("missing", {}),
]
REQUESTS = [
    ("resources/list", {}),
    ("resources/templates/list", {}),
    ("resources/read", {"uri": "shelves://a"}),
    ("resources/read", {"uri": "library://logo"}),
    ("resources/read", {"uri": "library://missing"}),
    ("prompts/list", {}),
    ("prompts/get", {"name": "tour", "arguments": {"shelf": "b"}}),
    ("prompts/get", {"name": "greet"}),
    (
        "completion/complete",
        {
            "ref": {"type": "ref/prompt", "name": "tour"},
            "argument": {"name": "shelf", "value": "a"},
        },
    ),
]
#: Wording may improve, and correlation ids are random.
_UNSTABLE = {"description", "message", "correlationId"}


def _stable(value):
    if isinstance(value, dict):
        return {k: _stable(v) for k, v in value.items() if k not in _UNSTABLE}

    return [_stable(each) for each in value] if isinstance(value, list) else value


def _outcome(reply):
    reply = _stable(reply)
    result = reply.get("result", {})

    if result.get("isError") or "structuredContent" in result:
        del result["content"]

    if "supportedVersions" not in result:  # Once is enough.
        result.get("_meta", {}).pop("io.modelcontextprotocol/serverInfo", None)

    return reply.get("error") or result


def signatures(app):
    """The parameters of everything public: the position of each, or "keyword"."""
    mcp, job = app.mcp, _workload([])
    names = flask_questpie_mcp.__all__
    public = {name: getattr(flask_questpie_mcp, name) for name in names}
    objects = {name: each for name, each in public.items() if inspect.isclass(each)}
    objects |= {
        "get_tool()": type(mcp.get_tool("fine")),
        "test_client()": type(mcp.test_client(app)),
        "workload_port()": type(mcp.workload_port(app, job)),
        "workload_server()": type(mcp.workload_server(app, job)),
    }
    del public["ConfigurationError"], public["Context"]  # Users don't call these.

    for owner, cls in objects.items():
        for name, member in inspect.getmembers(cls, inspect.isfunction):
            if not name.startswith("_"):
                public[f"{owner}.{name}"] = member

    return {
        name: {
            each.name: "keyword" if each.kind is each.KEYWORD_ONLY else index
            for index, each in enumerate(inspect.signature(member).parameters.values())
            if each.kind is not each.VAR_KEYWORD
        }
        for name, member in public.items()
    }


def tools(app):
    """Each tool's names, types and annotations."""

    def shape(schema):
        kept = {"type": schema["type"]} if "type" in schema else {}
        members = schema.get("properties", {})
        return kept | {
            "properties": {name: shape(each) for name, each in members.items()},
            "required": sorted(schema.get("required", [])),
        }

    return {
        name: _stable(tool)
        | {key: shape(tool[key]) for key in tool if key.endswith("Schema")}
        for name, tool in Wire(app, "1").tools().items()
    }


def calls(app):
    client = Wire(app, "1")
    outcomes = {
        f"{name} {json.dumps(arguments)[:90]}": _outcome(
            client.send("tools/call", {"name": name, "arguments": arguments})
        )
        for name, arguments in CALLS
    }
    return outcomes | {"after_commit": [s for s in app.seen if isinstance(s, str)]}


def requests(app):
    found = {}

    for version in (MODERN, LEGACY):
        client = Wire(app, "1", version=version, capabilities={"roots": {}})
        meta = {"progressToken": 7, "io.modelcontextprotocol/logLevel": "info"}
        reply = client.send("tools/call", {"name": "whoami", "_meta": meta})
        found[f"{version} whoami"] = [*client.notifications, _outcome(reply)]

        for method, params in REQUESTS:
            reply = client.send(method, params)
            found[f"{version} {method} {json.dumps(params)}"] = _outcome(reply)

    for kind in ("collections/books", "globals/branch", "routes/report"):
        result = client.result("resources/read", {"uri": f"questpie://schema/{kind}"})
        found[kind] = dict.fromkeys(json.loads(result["contents"][0]["text"]))

    return found | {"discover": _outcome(Wire(app, "1").send("server/discover"))}


def http(app):
    client, body = app.test_client(), message("tools/list", version=LEGACY)
    member = {"X-Member": "1"}
    fine = message("tools/call", {"name": "fine"}, version=LEGACY)
    responses = {
        "no caller": client.post("/mcp", json=body),
        "principal_loader": client.post("/mcp/", json=body, headers=member),
        "no scope": client.post(
            "/mcp", json=fine, headers={"Authorization": "Bearer 1|"}
        ),
        "preflight": client.options("/mcp", headers={"Origin": "https://desk.example"}),
        "other origin": client.post(
            "/mcp", json=body, headers=member | {"Origin": "https://other.example"}
        ),
        "form": client.post("/mcp", data={"a": "b"}, headers=member),
        "view": client.get("/books/1", headers=member),
        "hidden row": client.get("/books/5", headers=member),
    }
    return {
        "statuses": {name: each.status_code for name, each in responses.items()},
        "view": responses["view"].json,
        "view error": responses["hidden row"].json["code"],
        "rules": {
            f"{rule.endpoint} {rule}": dict.fromkeys(sorted(rule.methods))
            for rule in app.url_map.iter_rules()
        },
        "extensions": dict.fromkeys(app.extensions),
    }


def commands(app):
    def run(*args):
        result = app.test_cli_runner().invoke(args=["mcp", *args])
        assert result.exit_code == 0, result.output
        return result.stdout

    def run_json(*args):
        # Before click 8.2, the runner mixes stderr into stdout.
        document = re.search(r"(?ms)^[\[{].*^[\]}]", run(*args))
        return _stable(json.loads(document[0]))

    listed = run_json("tools", "--user=2", "--scope=fines", "--all", "--json")
    check = run_json("check", "--user", "1", "--json")
    return {
        "flags": {
            name: dict.fromkeys(re.findall(r"(?m)^  (--[\w-]+)", run(name, "--help")))
            for name in COMMANDS
        },
        "call": run_json("call", "fine", '{"days": 4}', "--user", "1"),
        "anonymous": run("call", "give", '{"kind": "text"}', "--anonymous"),
        "maintenance": run_json("call", "books_count", "--trusted-maintenance"),
        "tools": {
            each["name"]: dict.fromkeys(each) | {"hidden": bool(each["hidden"])}
            for each in listed
        },
        "scopes": {each["scope"]: each for each in run_json("scopes", "--json")},
        "check": {
            "limits": check["limits"],
            "catalog": dict.fromkeys(check["catalog"]),
        },
        "config findings": [f for f in check["findings"] if f["check"] == "config"],
        "config": {
            client: run_json("config", client, "--http")
            for client in ("claude-code", "cursor", "vscode")
        },
    }


def python(app):
    """The test client, tool handles, diagnostics and errors."""
    mcp = app.mcp
    client, handle = mcp.test_client(app, Principal("1")), mcp.get_tool("give")
    found = {"scopes": dict.fromkeys(mcp.scopes(app))}

    def listed():
        tools = client.list_tools().tools
        return [[t.title, t.description] for t in tools if t.name == "give"]

    handle.update(title="Give", description="Changed.")

    for step in ("disable", "enable", "remove", "enable"):
        getattr(handle, step)()
        found.setdefault("handle", []).append(listed())

    answers = {"days": {"action": "accept", "content": {"days": 3}}}
    found["asks"] = list(client.call_tool("lend").input_requests)
    found["then"] = list(
        client.call_tool("lend", input_responses=answers).input_requests
    )
    found["resource"] = client.read_resource("shelves://b").contents[0].text
    found["prompt"] = client.get_prompt("greet").messages[0].content.text
    found["prompts"] = len(client.request("prompts/list").prompts)
    found["code"] = public_error_code(client.call_tool("fine", {"days": -1}))
    last = app.seen[-1]
    found["diagnostic"] = [last.transport, last.operation, last.outcome, last.code]
    assert last.correlation_id and last.request_id and last.duration_ms > 0
    error = ToolError("No.")
    found["error"] = [error.message, error.code, public_error_code(error)]

    try:
        QuestpieMCP(app)
    except ConfigurationError as second:
        found["second extension"] = isinstance(second, RuntimeError)

    return found


def workloads(app):
    seen = []
    port = app.mcp.workload_port(app, _workload(seen))
    server = app.mcp.workload_server(app, _workload([]))
    result = port.call_custom_tool("fine", {"days": 1}, signal=Signal(), request_id=9)
    call = message("tools/call", {"name": "members_get", "arguments": {"id": 2}})
    return {
        "result": result.structured_content,
        "steps": list(seen),
        "tools": [tool.name for tool in port.list_custom_tools(signal=Signal()).tools],
        "not opted in": public_error_code(port.call_custom_tool("whoami")),
        "server": _outcome(server.handle(call)),
    }


def _workload(seen):
    def authorize(request):
        tool = request.tool
        seen.append([request.envelope, request.phase, request.signal.cancelled])
        seen.append([tool.kind, tool.name, tool.operation, tool.intent, tool.transport])
        seen.append([list(tool.capabilities), tool.handoff])
        return Grant("1", attribution="nightly")

    def audit(event):
        seen.append([event.phase, event.tool_name, event.decision, event.reason])
        seen.append(event.attribution)

    def handoff(call):
        assert call.correlation_id and not call.signal.cancelled
        seen.append([call.grant.context, call.tool.name, call.capability])
        seen.append(call.request_id)
        return call.invoke()

    return Workload(
        envelope="run-1",
        authorize=authorize,
        bind=lambda grant, tool: Principal(grant.context),
        audit=audit,
        handoff=handoff,
        concurrency_key="nightly",
    )


OBSERVATIONS = [signatures, tools, calls, requests, http, commands, python, workloads]
