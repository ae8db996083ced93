"""For one user in two tenants, nothing done in one changes any reply in the other."""

import itertools
import random
import re

import pytest
import sqlalchemy as sa

from tests.auth.tenant_site import PLACES, USERS, TenantWire, create_site, fill
from tests.support.wire import headers_for, message

from .flows import query_of
from .test_tenants import Browser, Client

#: Random ids, form tokens and times.
VOLATILE = re.compile(
    r"""(?x) 'id':\ \d+,\ '(result|error)' | name="csrf_token"\ value="[^"]+"
    | [\w-]{22,} | \d{4}-\d\d-\d\d[T ][\d:.]+ | \d\d?:\d\d | 'ttlMs':\ \d+"""
)


def create_world(place, path):
    app = create_site(
        place,
        f"sqlite:///{path}",
        MCP_SIGN_IN=True,
        MCP_TASK_TOOLS=True,
        MCP_STORAGE_URI="memory://",
    )
    mcp, app.queued = app.mcp, []
    mcp.task_runner(app.queued.append)
    # One sequence for both would show how many rows the other has.
    keys = {"acme": itertools.count(1, 2), "globex": itertools.count(2, 2)}

    @sa.event.listens_for(app.Invoice, "before_insert")
    def number(mapper, connection, invoice):
        invoice.id = next(keys[invoice.org])

    mcp.resource("note://{n}", **USERS, name="note")(lambda args, ctx: "")

    @mcp.tool(**USERS)
    def touch(n: int):
        mcp.resource_updated(f"note://{n}")

    @mcp.tool(**USERS, task=True)
    def total(args, ctx):
        return {"tenant": ctx.tenant, "count": ctx.collections.invoices.count()}

    return fill(app)


class Member:
    """Ann in one tenant, through the client that she uses in both."""

    def __init__(self, app, tenant, client_id, seed, tasks):
        self.app, self.tenant, self.tasks = app, tenant, tasks
        self.rng = random.Random(seed)
        self.client, self.browser = Client(app, tenant), Browser(app, tenant).log_in()
        self.client.id = client_id
        self.connect()

    def connect(self):
        answer = self.browser.decide(self.client.url(), tenant=self.tenant)
        tokens = self.client.exchange(query_of(answer.location)["code"]).json
        self.wire = TenantWire(self.app, tokens["access_token"], self.tenant)

    def call(self, name, **arguments):
        return self.wire.send("tools/call", {"name": name, "arguments": arguments})

    def act(self):
        rng = self.rng
        id, data = rng.randint(1, 6), {"title": rng.choice("abc")}
        step = {"collection": "invoices", "operation": "create", "data": data}

        match rng.randrange(7):
            case 0:
                return self.call("invoices_create", data=data)
            case 1:
                return self.call("invoices_update", id=id, data=data)
            case 2:
                return self.call("invoices_delete", id=id)
            case 3:
                return self.call("invoices_list"), self.call("invoices_count")
            case 4 | 5:
                key = rng.choice("xy")
                return self.call("collections_write", steps=[step], idempotency_key=key)
            case _:
                return self.run_task()

    def run_task(self):
        """Also try the other tenant's newest task, which must look like none at all."""
        other = next((id for t, id in self.tasks[::-1] if t != self.tenant), "x" * 43)
        tried = [self.call(f"mcp_task_{v}", taskId=other) for v in ("cancel", "get")]
        self.tasks.append((self.tenant, id := self.wire.value("total")["taskId"]))

        with self.app.app_context():
            self.app.mcp.run_task(self.app.queued.pop())

        return tried, self.call("mcp_task_get", taskId=id)

    def listen(self):
        uris = [f"note://{n}" for n in range(4)]
        sent = message(
            "subscriptions/listen", {"notifications": {"resourceSubscriptions": uris}}
        )
        headers = headers_for(sent) | self.wire.headers
        return self.wire.http.post("", json=sent, headers=headers, multithread=True)


def transcript(place, path, seed):
    """What Ann sees in Acme. Without a seed, she never enters Globex."""
    app, tasks, seen = create_world(place, path), [], []
    client = Client(app, "acme")
    client.register()
    acme = Member(app, "acme", client.id, 0, tasks)
    globex = seed and Member(app, "globex", client.id, seed, tasks)

    for _ in range(25):
        seen.append(acme.act())

        if globex:
            globex.act()

            if globex.rng.random() < 0.1:
                with app.app_context():
                    app.mcp.revoke_connections("ann", tenant="globex")

                globex.connect()

    with acme.listen() as stream:
        chunks = iter(stream.response)
        next(chunks)

        if globex:
            globex.wire.call("touch", {"n": globex.rng.randrange(3)})

        acme.wire.call("touch", {"n": 3})
        seen.append(re.findall(rb"note://\d", next(chunks)))

    with app.app_context():
        records = app.mcp.audit_records("ann", tenant="acme")
        seen.append(sorted(str((r.tool, r.outcome, r.writes)) for r in records))
        seen.append([each.scopes for each in app.mcp.connections(tenant="acme")])

    # At one URL for all tenants, the pages are the user's, and show each of them.
    if place != "principal":
        seen.append(acme.browser.get("/mcp/connections").text)
        seen.append(acme.browser.get(acme.client.url()).text)

    return [VOLATILE.sub("", str(each)) for each in seen]


@pytest.mark.parametrize(("seed", "place"), list(enumerate(PLACES, 1)))
def test_worlds_look_alike(seed, place, tmp_path, dispose_engines):
    """That holds for tools, tasks, replays, subscriptions, the audit and the pages."""
    alone = transcript(place, tmp_path / "alone", None)

    for expected in ("'replayed': True", "'tenant': 'acme'", "not_found", "note://3"):
        assert expected in "".join(alone)

    assert transcript(place, tmp_path / "busy", seed) == alone
