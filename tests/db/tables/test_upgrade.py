"""Tables of format 1, as its last release left them, are upgraded and keep working."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from flask_questpie_mcp import Principal
from flask_questpie_mcp.db import tables
from tests.cli.running import forked, invoke, only
from tests.signin.flows import Browser, Client
from tests.support.apps import bare_app
from tests.support.databases import kind_of

from .record import RECORDED
from .site import (
    BATCH,
    activity,
    connect,
    create_own_tables,
    create_site,
    run_task,
    value,
)

OLD = json.loads(RECORDED.read_text())
TOKENS = OLD["tokens"]
APP = """
from flask_migrate import Migrate
from tests.db.tables.site import create_site

app = create_site({url!r})
Migrate(app, app.db)
"""

pytestmark = pytest.mark.usefixtures("dispose_engines")


@pytest.fixture(autouse=True)
def at_the_time_of_recording(monkeypatch):
    offset = OLD["time"] - time.time()
    clock = SimpleNamespace(time=lambda: time.time() + offset)
    monkeypatch.setattr(tables, "time", clock)


def restore(url):
    with sa.create_engine(url).begin() as connection:
        for statement in OLD["schema"][kind_of(connection)]:
            connection.exec_driver_sql(statement)

        for name, rows in OLD["rows"].items():
            for row in rows:
                connection.execute(tables.metadata.tables[name].insert(), row)


@pytest.fixture
def app(database_url):
    restore(database_url)
    app = create_site(database_url)
    create_own_tables(app)
    return app


def old_client(app):
    client = Client(app)
    client.id = OLD["client_id"]
    return client


def findings(app):
    found = invoke(app, "check", "--json").json["findings"]
    return [each for each in found if each["check"] == "tables"]


@pytest.mark.parametrize("way", ["init-db", "migrate"])
def test_old_rows_keep_working(app, database_url, tmp_path, way):
    if way == "init-db":
        assert "Added mcp_audit.app_key." in invoke(app, "init-db").rows
    else:
        (tmp_path / "app.py").write_text(APP.format(url=database_url))

        for command in ("init", "migrate", "upgrade", "check"):
            ran = forked(tmp_path, "db", command)
            assert ran.code == 0, ran.err

    assert invoke(app, "init-db").out == "The tables exist.\n"
    assert findings(app) == []

    records = invoke(app, "audit", "--json", "--user", "ann").json
    assert [{key: each[key] for key in OLD["audit"][0]} for each in records] == (
        OLD["audit"]
    )
    assert activity(Browser(app).log_in()) == len(OLD["audit"])

    client = old_client(app)
    refreshed, exchanged = client.refresh(TOKENS), client.exchange(OLD["code"])

    for token in (TOKENS, OLD["personal"], refreshed.json, exchanged.json):
        assert client.whoami(token) == {"user": "ann"}

    replayed = value(client, TOKENS, "collections_write", BATCH)
    assert replayed == {"results": [{"id": 1}], "replayed": True}

    run_task(app, OLD["waiting_task"])

    for task_id in (OLD["ended_task"], OLD["waiting_task"]):
        result = value(client, TOKENS, "mcp_task_get", {"taskId": task_id})
        assert result == {"user": "ann", "host": "notes.example"}

    # The client's two sign-ins are one connection, beside the personal token.
    assert len(Browser(app).log_in().connections().connection_ids) == 2
    assert app.mcp.revoke_connections("ann") == 2
    assert client.whoami(TOKENS) is client.whoami(OLD["personal"]) is None
    assert client.whoami(client.connect(Browser(app).log_in())) == {"user": "ann"}


def test_check_and_the_log_name_the_command_until_it_has_run(app, caplog):
    finding = only(findings(app), "tables")
    assert (finding["level"], finding["fix"]) == ("error", "Run 'flask mcp init-db'.")
    assert "mcp_audit.app_key, " in finding["message"]
    assert "mcp_audit.ix_mcp_audit_app, " in finding["message"]

    client = old_client(app)
    assert '"code":"internal"' in client.call(TOKENS).text
    assert finding["fix"] in caplog.text
    invoke(app, "init-db")
    assert client.whoami(TOKENS) == {"user": "ann"}


@pytest.mark.parametrize("failing", ["ADD fetched_at", "INDEX ix_mcp_audit_tenant"])
def test_an_upgrade_that_failed_is_resumed(app, failing):
    def spoil(connection, cursor, sql, parameters, *rest):
        return sql.replace(failing, "no such thing"), parameters

    with app.app_context():
        engine = app.db.engine

    sa.event.listen(engine, "before_cursor_execute", spoil, retval=True)
    first = invoke(app, "init-db")
    assert first.code == 1 and "run this command again" in first.err
    sa.event.remove(engine, "before_cursor_execute", spoil)

    second = invoke(app, "init-db")
    assert failing.split()[1] in second.rows[0]
    assert first.rows and set(first.rows).isdisjoint(second.rows)
    assert findings(app) == []


def test_old_records_are_no_users_where_apps_share_the_tables(app, database_url):
    """They may be of the other app's user. The command's operator still sees them."""
    invoke(app, "init-db")
    origin = "https://shop.example"
    shop = create_site(database_url, MCP_PUBLIC_URL=f"{origin}/mcp")
    connect(shop, origin)
    assert activity(Browser(shop, origin).log_in()) == 0
    assert len(invoke(app, "audit", "--json").json) == len(OLD["audit"])


def test_the_embedded_file_upgrades_itself(tmp_path):
    """Each of these apps stands for a worker, and they start together."""
    restore(f"sqlite:///{tmp_path}/mcp.sqlite")

    def start():
        app, mcp = bare_app("site", instance_path=tmp_path, MCP_AUDIT=True)
        mcp.tool("touch", access=True, scopes=False)(lambda args, ctx: {})
        return app, mcp.test_client(app, Principal("ann"))

    apps, clients = zip(*(start() for _ in range(4)), strict=True)

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda client: client.call_tool("touch"), clients)
        assert not any(result.is_error for result in results)

    assert findings(apps[0]) == []
    assert len(invoke(apps[0], "audit", "--json").json) == len(OLD["audit"]) + 4


@pytest.mark.parametrize("by", ["orm", "sql"])
def test_a_new_password_ends_an_old_connection(app, by):
    """Format 1 kept no credential. The ORM's change is seen, and SQL's after a use."""
    invoke(app, "init-db")
    client = old_client(app)

    if by == "sql":
        assert client.whoami(TOKENS) == {"user": "ann"}

    with app.app_context():
        if by == "sql":
            app.db.session.execute(sa.update(app.User).values(password_hash="second"))
        else:
            app.db.session.get(app.User, "ann").password_hash = "second"

        app.db.session.commit()

    assert client.whoami(TOKENS) is None
    assert client.refresh(TOKENS).status_code == 400


def test_a_tenants_admin_ends_an_unused_old_connection(app):
    """It has no tenant yet, and would take its user's."""
    app.mcp.tenant_loader(lambda user: {"acme": "Acme"})
    invoke(app, "init-db")
    assert app.mcp.revoke_connections(tenant="globex") == 0
    assert app.mcp.revoke_connections(tenant="acme")
    assert old_client(app).whoami(TOKENS) is None


def test_old_sign_ins_are_one_connection(app):
    """They take their user's only tenant, and a new consent limits them all."""
    app.mcp.tenant_loader(lambda user: {"acme": "Acme"})
    invoke(app, "init-db")
    client, ann = old_client(app), Browser(app).log_in()
    second = client.exchange(OLD["code"]).json

    for token in (TOKENS, second):
        value(client, token, "notes_create", {"data": {}})

    ann.decide(client.url(), access="read")

    with app.app_context():
        listed = app.mcp.connections(tenant="acme")
        (own,) = (each for each in listed if each.client_id == client.id)
        assert len(app.mcp.audit_records(connection=own.id)) == 2

    for token in (TOKENS, second):
        assert client.call(token, "notes_create", {"data": {}}).status_code == 403

    ann.submit(revoke=own.id)
    assert client.whoami(TOKENS) is client.whoami(second) is None
