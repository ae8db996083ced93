"""What callers and operators learn of a failure, and what they never do."""

import subprocess
import sys
from dataclasses import FrozenInstanceError

import mcp_types
import pytest
from flask import abort
from marshmallow import fields

from flask_questpie_mcp import ToolError, public_error_code
from tests.support.apps import OPEN, make_app
from tests.support.servers import ROOT
from tests.support.wire import REVISIONS, Wire

SECRET = "hunter2"


def throw(error):
    raise error


def build(work, **config):
    """An app whose tool, prompt and resource run ``work``, and its diagnostics."""
    app, mcp = make_app(**config)
    schema = {"text": fields.String(), "n": fields.Integer()}
    mcp.tool("work", **OPEN, input_schema=schema)(lambda args, ctx: work(ctx))
    mcp.prompt("work", **OPEN)(lambda args, ctx: work(ctx))
    mcp.resource("work:{id}", **OPEN, name="work")(lambda args, ctx: work(ctx))
    diagnostics = []
    mcp.on_diagnostic(diagnostics.append)
    return app, diagnostics


@pytest.mark.parametrize("version", REVISIONS)
def test_tool_error(version):
    """A failed call is one text block for the model, with its code beside it."""
    app, diagnostics = build(lambda ctx: throw(ToolError("No such city.")))
    result = Wire(app, version=version).call("work")
    assert result["isError"] is True
    assert result["content"] == [{"type": "text", "text": "No such city."}]
    assert "structuredContent" not in result
    assert result["_meta"]["questpie/error"] == {
        "code": "tool_error",
        "correlationId": diagnostics[0].correlation_id,
    }


def test_chosen_code():
    """``code=`` picks another public code, and only a public one."""
    app, _ = build(lambda ctx: throw(ToolError("It is taken.", code="conflict")))
    assert Wire(app).error("work") == ("conflict", "It is taken.")

    with pytest.raises(ValueError, match="conflict"):
        ToolError("It is taken.", code="taken")


@pytest.mark.parametrize(
    ("status", "code"),
    [
        (400, "invalid_input"),
        (401, "access_denied"),
        (403, "access_denied"),
        (404, "not_found"),
        (409, "conflict"),
        (418, "internal"),
        (422, "invalid_input"),
        (429, "busy"),
        (500, "internal"),
    ],
)
def test_abort(status, code):
    """``abort`` maps to a code, and its description stays behind."""
    wire = Wire(build(lambda ctx: abort(status, SECRET))[0])
    assert wire.error("work")[0] == code
    assert wire.response.status_code == 200
    assert SECRET not in wire.response.text


@pytest.mark.parametrize(
    "work",
    [
        lambda ctx: throw(ValueError(SECRET)),
        lambda ctx: throw(ToolError(SECRET, code="internal")),
        lambda ctx: sys.exit(SECRET),
    ],
)
@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("tools/call", {"name": "work", "arguments": {"text": SECRET}}),
        ("prompts/get", {"name": "work"}),
        ("resources/read", {"uri": f"work:{SECRET}"}),
    ],
)
def test_crash(work, method, params, caplog):
    """A crash is told in fixed words, and its traceback is logged under the same id."""
    app, diagnostics = build(work)
    wire = Wire(app, f"ann|{SECRET}")
    reply = wire.send(method, params)
    [diagnostic], [record] = diagnostics, caplog.records
    assert public_error_code(reply) == diagnostic.code == "internal"
    assert method == "tools/call" or reply["error"]["code"] == -32603
    assert SECRET not in wire.response.text + repr(diagnostic) + record.getMessage()
    assert f"correlation id is {diagnostic.correlation_id}." in wire.response.text
    assert record.name == "flask_questpie_mcp"
    assert diagnostic.correlation_id in record.getMessage()
    assert SECRET in str(record.exc_info[1])


@pytest.mark.parametrize(
    "arguments", [{"n": SECRET}, {"text": [SECRET]}, [SECRET], SECRET]
)
def test_invalid_input(arguments):
    """Bad arguments are named by their path, and never quoted."""
    app, _ = build(lambda ctx: pytest.fail("The handler ran."))
    code, text = Wire(app).error("work", arguments)
    assert code == "invalid_input"
    assert any(f"{path}: " in text for path in ("n", "text", "arguments"))
    assert SECRET not in text


def test_long_message():
    """An error's text can't go around the output budget, or fail to encode."""
    error = ToolError("\ud800" + "é" * 50_000)
    app, _ = build(lambda ctx: throw(error), MCP_MAX_OUTPUT_BYTES=5000)
    code, text = Wire(app).error("work")
    assert code == "tool_error"
    assert 4000 < len(text.encode()) <= 5000


def test_reading_codes():
    """The code is read from results, errors and exceptions, and from nothing else."""
    wire = Wire(build(lambda ctx: abort(409))[0])
    failed = wire.send("tools/call", {"name": "work"})
    refused = wire.send("prompts/get", {"name": "work"})

    for value in (
        failed,
        failed["result"],
        mcp_types.CallToolResult.model_validate(failed["result"]),
        refused,
        refused["error"],
        mcp_types.JSONRPCError.model_validate(refused),
        ToolError("Taken.", "conflict"),
    ):
        assert public_error_code(value) == "conflict"

    made_up = {"_meta": {"questpie/error": {"code": "made_up"}}}

    for value in (None, "conflict", KeyError(), {"code": "conflict"}, made_up):
        assert public_error_code(value) is None


def test_diagnostic():
    """A call gives one frozen diagnostic, with the ids that its handler saw."""
    app, diagnostics = build(lambda ctx: [ctx.correlation_id, ctx.request_id])
    ids = Wire(app).value("work")["value"]
    [found] = diagnostics
    assert [found.correlation_id, found.request_id] == ids
    assert (found.transport, found.operation) == ("http", "work")
    assert (found.outcome, found.code) == ("ok", None)
    assert found.duration_ms > 0

    with pytest.raises(FrozenInstanceError):
        found.code = "internal"


def test_every_request():
    """Refusals and listings give diagnostics too, which hold no name a caller chose."""
    app, diagnostics = build(lambda ctx: ctx.ask("a", "Sure?", {}))
    wire = Wire(app, capabilities={"elicitation": {}})
    wire.tools()
    wire.call("work")
    wire.error(SECRET)
    wire.send(SECRET)
    Wire(app, "bad").error("work")
    assert [(each.operation, each.outcome, each.code) for each in diagnostics] == [
        ("tools/list", "ok", None),
        ("work", "input_required", None),
        ("tools/call", "error", "access_denied"),
        ("unknown", "error", "not_found"),
        ("tools/call", "error", "access_denied"),
    ]
    assert len({each.correlation_id for each in diagnostics}) == 5


def test_broken_sink(caplog):
    """A sink that raises changes no result, and silences no other sink."""
    app, mcp = make_app()
    mcp.tool("work", **OPEN)(lambda args, ctx: {"n": 1})
    heard = []
    mcp.on_diagnostic(lambda diagnostic: 1 / 0)
    mcp.on_diagnostic(heard.append)
    assert Wire(app).value("work") == {"n": 1}
    assert len(heard) == 1
    assert "sink failed" in caplog.text


def test_logged_after_file_config(tmp_path):
    """A crash is logged even after Alembic's ``fileConfig`` disabled every logger."""
    config = tmp_path / "alembic.ini"
    config.write_text(
        "[loggers]\nkeys=root\n[handlers]\nkeys=out\n[formatters]\nkeys=\n"
        "[logger_root]\nhandlers=out\n"
        "[handler_out]\nclass=StreamHandler\nargs=(sys.stdout,)\n"
    )
    program = f"""if True:
        import logging.config
        from {__name__} import Wire, build
        app, _ = build(lambda ctx: 1 / 0)
        logging.config.fileConfig({str(config)!r})
        Wire(app).call("work")
    """
    log = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert "Traceback" in log and "ZeroDivisionError" in log


@pytest.mark.parametrize("version", REVISIONS)
def test_malformed_parameters(version):
    """Arguments that are not an object, and a made-up cursor, are protocol errors."""
    wire = Wire(build(lambda ctx: "ok")[0], version=version)

    for arguments in ([1], 1, "text", True):
        reply = wire.send("tools/call", {"name": "work", "arguments": arguments})
        assert reply["error"]["code"] == -32602

    for kind in ("tools", "prompts", "resources", "resources/templates"):
        assert "result" in wire.send(f"{kind}/list", {"cursor": ""})

        for cursor in ("made-up", 0, {}):
            reply = wire.send(f"{kind}/list", {"cursor": cursor})
            assert reply["error"]["code"] == -32602
