"""The manual's ways to keep tenants apart, under a rule that filters nothing."""

import secrets
from functools import partial
from pathlib import Path

import pytest
import sqlalchemy as sa
from flask import g, request

from flask_questpie_mcp import ToolError, authenticated
from tests.approvals.office import link_of
from tests.auth.tenant_site import (
    PLACES,
    USERS,
    TenantWire,
    create_site,
    fill,
    run_recipes,
)
from tests.signin.flows import Page
from tests.support.apps import create_all
from tests.support.waiting import eventually

TENANTS = ("acme", "globex")
on_postgresql = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)


def serve(database, place="principal"):
    app = create_site(place, database, access=authenticated, MCP_TASK_TOOLS=True)

    @app.mcp.tool(**USERS, task=True)
    def add(args, ctx):
        ctx.db_session.add(app.Invoice(org=ctx.tenant, title=f"{ctx.tenant} task"))
        ctx.db_session.commit()
        return {"count": app.Invoice.query.count()}

    return fill(app)


def execute(app, *statements):
    with app.app_context(), app.db.engine.begin() as connection:
        results = [connection.exec_driver_sql(each) for each in statements]
        return results[-1].all() if results[-1].returns_rows else None


def count_of(wire, task):
    return wire.value("mcp_task_get", task).get("count")


def check_apart(app, schema=""):
    """Replays, tasks and the audit trail use our tables in the call's transaction."""
    for tenant in TENANTS:
        wire = TenantWire(app, f"ann@{tenant}", tenant)
        step = {"collection": "invoices", "operation": "create"}
        batch = {"steps": [step | {"data": {"title": tenant}}], "idempotency_key": "k"}
        first, again = (wire.value("collections_write", batch) for _ in range(2))
        assert again == first | {"replayed": True}
        task = {"taskId": wire.value("add")["taskId"]}
        assert eventually(partial(count_of, wire, task)) == 2
        titles = {row["title"] for row in wire.value("invoices_list")["docs"]}
        assert titles == {tenant, f"{tenant} task"}

    for table, count in [("idempotency_keys", 2), ("tasks", 2), ("audit", 6)]:
        assert execute(app, f"SELECT count(*) FROM {schema}mcp_{table}") == [(count,)]


@pytest.mark.parametrize("place", PLACES)
def test_loader_criteria(place, tmp_path, dispose_engines):
    """``with_loader_criteria`` hides the other tenant's rows."""
    app = serve(f"sqlite:///{tmp_path}/db", place)
    run_recipes(app, "def current_tenant", "with_loader_criteria")
    check_apart(app)


@on_postgresql
def test_row_security(database_url):
    """A policy hides them under ``SET LOCAL``, after a commit too."""
    app, role = serve(database_url), f"app_{secrets.token_hex(6)}"
    page = (Path(__file__).parents[2] / "docs/tenants.md").read_text("utf-8")
    execute(
        app,
        page.split("```sql\n")[1].partition("```")[0],
        f"CREATE ROLE {role}",
        f"GRANT ALL ON SCHEMA public TO {role}",
        f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}",
        f"GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO {role}",
    )
    run_recipes(app, "def current_tenant", "def set_tenant")

    @sa.event.listens_for(app.db.session, "after_begin")
    def drop_privileges(session, transaction, connection):
        connection.exec_driver_sql(f"SET LOCAL ROLE {role}")

    try:
        check_apart(app)
    finally:
        execute(app, f"DROP OWNED BY {role}", f"DROP ROLE {role}")


@on_postgresql
@pytest.mark.parametrize("way", ["recipe", "only_path", "translate", "engine"])
@pytest.mark.parametrize("has_copies", [False, True])
def test_schemas(database_url, way, has_copies):
    """Our tables are the default schema's, even if a tenant's has copies of them."""
    app = serve(database_url)

    with app.app_context():
        db, engine = app.db, app.db.engine

    def options(tenant):
        return {"schema_translate_map": {None: f"org_{tenant}"}}

    for tenant in TENANTS:
        execute(app, f"CREATE SCHEMA org_{tenant}")
        tables = None if has_copies else [app.Invoice.__table__]
        db.metadata.create_all(engine.execution_options(**options(tenant)), tables)

    current = run_recipes(app, "def current_tenant")["current_tenant"]
    app.before_request(lambda: db.session.rollback())

    if way == "recipe":
        run_recipes(app, "def current_tenant", "def set_schema")
    elif way == "engine":
        engines = {each: engine.execution_options(**options(each)) for each in TENANTS}
        db.session.session_factory.class_.get_bind = lambda *args, bind=None, **kw: (
            bind or engines.get(current(), engine)
        )
    else:

        @sa.event.listens_for(db.session, "after_begin")
        def enter(session, transaction, connection):
            if current() and way == "translate":
                connection.execution_options(**options(current()))
            elif current():
                connection.exec_driver_sql(f"SET LOCAL search_path = org_{current()}")

    try:
        check_apart(app, "public.")
        assert execute(app, "SELECT count(*) FROM org_acme.invoice") == [(2,)]
    finally:
        execute(app, "DROP SCHEMA org_acme, org_globex CASCADE")


def serve_pages(database):
    """Ann may approve only where she has an invoice. She has one in each tenant."""
    config = {"MCP_SIGN_IN": True, "SERVER_NAME": "example.com"}
    app = create_site(database=database, access=authenticated, **config)
    db, Invoice = app.db, app.Invoice

    class Owner(db.Model):
        id = db.Column(db.String(40), primary_key=True)
        invoices = db.relationship(
            Invoice, primaryjoin=lambda: sa.orm.foreign(Invoice.title) == Owner.id
        )

    @app.mcp.user_loader
    def load_user(principal):
        return db.session.get(Owner, principal.id)

    @app.before_request
    def load_menu():
        if request.blueprint == "mcp_pages":
            g.owner = db.session.get(Owner, "ann")
            g.menu = [*g.owner.invoices]

    def has_invoice(ctx, requester):
        return bool(ctx.user.invoices)

    def has_globex_invoice(ctx):
        return any(each.org == "globex" for each in ctx.user.invoices)

    @app.mcp.tool(**USERS, confirm=True, approver=has_invoice)
    def pay(args, ctx):
        return {"orgs": [each.org for each in ctx.user.invoices]}

    @app.mcp.tool(access=has_globex_invoice, scopes="audit")
    def audit(args, ctx):
        return {}

    create_all(fill(app), Owner(id="ann"))
    create_all(app, *(Invoice(org=org, title="ann") for org in TENANTS))
    return app


def check_pages(app, invoices="invoice"):
    browser, wire = app.test_client(), TenantWire(app, "ann@globex")
    browser.post("https://example.com/login", data={"name": "ann"})

    with browser.session_transaction("https://example.com") as session:
        session["org"] = "acme"

    assert 'value="audit"' in browser.get("https://example.com/mcp/connections").text
    link = link_of(wire.call("pay"))
    form = {"csrf_token": Page(browser.get(link).text).csrf_token}
    assert browser.post(link, data=form | {"decision": "approve"}).status_code == 303
    assert wire.value("pay") == {"orgs": ["globex"]}

    execute(app, f"DELETE FROM {invoices} WHERE org = 'globex'")
    assert browser.get(link_of(wire.call("pay"))).status_code == 403


def test_pages_under_loader_criteria(tmp_path, dispose_engines):
    """A rule sees its own tenant's rows, whichever the browser was in."""
    app = serve_pages(f"sqlite:///{tmp_path}/db")
    run_recipes(app, "def current_tenant", "with_loader_criteria")
    check_pages(app)


@on_postgresql
def test_pages_under_set_local(database_url):
    """A page's rules run in the schema of the tenant that they are about."""
    app = serve_pages(database_url)

    for tenant in TENANTS:
        own = f"SELECT * FROM invoice WHERE org = '{tenant}'"
        execute(app, f"CREATE SCHEMA org_{tenant}")
        execute(app, f"CREATE TABLE org_{tenant}.invoice AS {own}")

    run_recipes(app, "def current_tenant", "def set_schema")

    try:
        check_pages(app, "org_globex.invoice")
    finally:
        execute(app, "DROP SCHEMA org_acme, org_globex CASCADE")


@on_postgresql
def test_approval_is_given_back_under_a_search_path(database_url):
    """A failed task leaves its approval, though the pool points at a tenant's copy."""
    config = {"MCP_SIGN_IN": True, "MCP_TASK_TOOLS": True}
    app, queued, fails = create_site("host", database_url, **config), [], [True, False]
    app.mcp.task_runner(queued.append)

    @app.mcp.tool(**USERS, confirm=True, task=True)
    def pay(args, ctx):
        if fails.pop(0):
            raise ToolError("Not now.")

        return {"tenant": ctx.tenant}

    def run():
        task = {"taskId": wire.value("pay")["taskId"]}

        with app.app_context():
            app.mcp.run_task(queued.pop())

        return wire.call("mcp_task_get", task).get("structuredContent")

    browser, wire = fill(app).test_client(), TenantWire(app, "ann")
    browser.post("https://acme.example.com/login", data={"name": "ann"})
    link = link_of(wire.call("pay"))
    form = {"csrf_token": Page(browser.get(link).text).csrf_token}
    assert browser.post(link, data=form | {"decision": "approve"}).status_code == 303
    execute(app, "CREATE SCHEMA org_acme")
    execute(app, "CREATE TABLE org_acme.mcp_approvals (LIKE mcp_approvals)")

    with app.app_context():

        @sa.event.listens_for(app.db.engine, "begin")
        def enter(connection):
            connection.exec_driver_sql("SET LOCAL search_path = org_acme, public")

    try:
        assert (run(), run()) == (None, {"tenant": "acme"})
        assert link_of(wire.call("pay")) != link
    finally:
        execute(app, "DROP SCHEMA org_acme CASCADE")
