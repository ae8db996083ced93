"""A background job that calls tools through the workload port.

The job has no cookie and no token. It has a ticket, and the app decides again on every
call what that ticket allows. Sending goes through a handoff, which lends the handler
the mail account of the job's owner for the length of one call.
"""

from concurrent.futures import ThreadPoolExecutor

from flask import Flask, g
from marshmallow import fields

from flask_questpie_mcp import (
    Grant,
    Principal,
    QuestpieMCP,
    Workload,
    authenticated,
    public_error_code,
)

app = Flask(__name__)
mcp = QuestpieMCP(app)

tickets = {"nightly": {"owner": "ann", "may": {"invoices.read", "mail.send"}}}
overdue = {"ann": ["INV-7", "INV-9"], "bob": ["INV-8"]}
outbox = []


@mcp.tool(
    access=authenticated,
    scopes=False,
    read_only=True,
    workload={"capabilities": ["invoices.read"]},
)
def overdue_invoices(args, ctx):
    """List your invoices that are past due."""
    return {"invoices": overdue[ctx.principal.id]}


@mcp.tool(
    access=authenticated,
    scopes=False,
    input_schema={"invoice": fields.String(required=True)},
    workload={"capabilities": ["mail.send"], "handoff": "mail"},
)
def send_reminder(args, ctx):
    """Remind a customer of an invoice."""
    outbox.append((g.mail_account, args["invoice"]))
    return {"sent": True}


@mcp.tool(access=authenticated, scopes=False, destructive=True)
def write_off(args, ctx):
    """Write off your overdue invoices. It has no ``workload``, so no job can."""
    overdue[ctx.principal.id].clear()


def authorize(request):
    ticket = tickets.get(request.envelope)

    if ticket and ticket["may"].issuperset(request.tool.capabilities):
        return Grant(ticket["owner"], attribution=request.envelope)


def bind(grant, tool):
    return Principal(grant.context)


def audit(event):
    if event.phase == "call":
        print(f"  audit: {event.tool_name} {event.decision}")


def handoff(call):
    g.mail_account = f"{call.grant.context}@example.com"

    try:
        return call.invoke()
    finally:
        del g.mail_account


def remind(ticket):
    workload = Workload(
        envelope=ticket, authorize=authorize, bind=bind, audit=audit, handoff=handoff
    )
    port = mcp.workload_port(app, workload)
    print("The job sees:", *(tool.name for tool in port.list_custom_tools().tools))
    found = port.call_custom_tool("overdue_invoices", {})

    for invoice in found.structured_content["invoices"]:
        result = port.call_custom_tool("send_reminder", {"invoice": invoice})
        print(f"{invoice}: {public_error_code(result) or 'reminded'}")


if __name__ == "__main__":
    with ThreadPoolExecutor() as background:
        background.submit(remind, "nightly").result()
        print("\nThe ticket loses the right to send mail.")
        tickets["nightly"]["may"].remove("mail.send")
        background.submit(remind, "nightly").result()

    print("\nSent:", *(f"{invoice} from {account}." for account, invoice in outbox))
