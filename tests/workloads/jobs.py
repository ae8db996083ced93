"""An app with tools that opt in to workloads, and a workload that may use them."""

from types import SimpleNamespace

from marshmallow import fields

from flask_questpie_mcp import Grant, Principal, Workload, authenticated
from tests.support.apps import make_app

READ = {"capabilities": ["notes.read"]}
SEND = {"capabilities": ["mail.send"], "handoff": "mail"}
MARKER = "marker-5f1c"


def make_jobs(**config):
    app, mcp = make_app(**config)
    jobs = SimpleNamespace(app=app, mcp=mcp, ran=[], audited=[], diagnostics=[])
    mcp.on_diagnostic(jobs.diagnostics.append)

    @mcp.tool(access=authenticated, scopes=False, read_only=True, workload=READ)
    def whoami(args, ctx):
        jobs.ran.append("whoami")
        return {"id": ctx.principal.id, "mode": ctx.access_mode, "via": ctx.transport}

    @mcp.tool(
        access=authenticated,
        scopes=False,
        input_schema={"to": fields.String()},
        output_schema={"sent": fields.Boolean(required=True)},
        workload=SEND,
    )
    def send(args, ctx):
        jobs.ran.append("send")
        return {"sent": True}

    @mcp.tool(access=True, scopes=False)
    def private(args, ctx):
        jobs.ran.append("private")

    def workload(**changes):
        options = {
            "envelope": {"job": MARKER},
            "authorize": lambda request: Grant(MARKER, attribution=MARKER),
            "bind": lambda grant, tool: Principal("ann"),
            "audit": jobs.audited.append,
            "handoff": lambda call: call.invoke(),
        }
        return Workload(**options | changes)

    jobs.workload = workload
    jobs.port = lambda **changes: mcp.workload_port(app, workload(**changes))
    jobs.server = lambda **changes: mcp.workload_server(app, workload(**changes))
    return jobs


def names(port):
    return [tool.name for tool in port.list_custom_tools().tools]


def decisions(jobs):
    return [(e.phase, e.tool_name, e.decision, e.reason) for e in jobs.audited]


if __name__ == "__main__":
    make_jobs().server(audit=print).serve_stdio()
