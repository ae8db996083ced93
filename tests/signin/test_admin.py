"""The methods for an admin's page or a script."""

import dataclasses
from types import SimpleNamespace

import pytest
from flask import g, session

from flask_questpie_mcp import ConfigurationError
from tests.cli.running import invoke
from tests.support.apps import User

from .flows import Browser, Client
from .site import READ, WRITE, create_site


@pytest.fixture
def config():
    return {"MCP_AUDIT": True}


@pytest.fixture
def mcp(app):
    app.mcp.tenant_loader(lambda user: {"a": "Acme", "b": "Bolt"})
    return app.mcp


def write(client, token):
    assert (
        not client.call(token, "notes_create", {"data": {}})
        .json["result"]
        .get("isError")
    )


def test_filters_combine(app, mcp, client):
    with app.app_context():
        made = {
            (user, tenant): mcp.create_token(
                user, name="Job", scopes=[WRITE], tenant=tenant
            )
            for user in ("ann", "bob")
            for tenant in "ab"
        }
        (one,) = mcp.connections(app.users["ann"], tenant="b")
        assert (one.principal_id, one.tenant, one.name, one.scopes) == (
            "ann",
            "b",
            "Job",
            [WRITE],
        )
        assert (len(mcp.connections()), len(mcp.connections(tenant="A"))) == (4, 0)

    for token in made.values():
        write(client, token)

    with app.app_context():
        (record,) = mcp.audit_records(connection=one.id)
        assert mcp.audit_records("ann", tenant="b") == [record]
        assert (record.tenant, record.connection_id) == ("b", one.id)
        assert mcp.audit_records("bob", connection=one.id) == []

        assert mcp.revoke_connections("bob", id=one.id) == 0
        assert mcp.revoke_connections(tenant="a", id=one.id) == 0
        assert mcp.revoke_connections(id=one.id) == 1
        assert mcp.revoke_connections(tenant="a") == 2

    assert [key for key in made if client.whoami(made[key])] == [("bob", "b")]

    with pytest.raises(dataclasses.FrozenInstanceError):
        one.tenant = "a"


def test_connection_from_before_there_were_tenants(tmp_path, dispose_engines):
    """It counts as in each tenant that it could go on to act in, and in no other."""
    orgs = {"ann": "a", "bob": "b", "cy": "ab", "di": "a", "gone": "a"}
    old, app = (create_site(f"sqlite:///{tmp_path}/db") for _ in range(2))
    old.users.update({id: User(id) for id in orgs})
    (client := Client(old)).register()
    made = {id: client.connect(Browser(old).log_in(id)) for id in orgs}
    app.users.update(cy=User("cy"), di=SimpleNamespace(id="di", is_active=False))

    @app.mcp.tenant_loader
    def load_tenants(user):
        g.user = session["_user_id"]
        return dict.fromkeys(orgs[g.user], "Org")

    with app.test_request_context():
        g.user = "admin"
        listed = app.mcp.connections(tenant="a")
        assert sorted(each.principal_id for each in listed) == ["ann", "cy", "di"]
        [bobs] = app.mcp.connections("bob")
        assert app.mcp.revoke_connections(tenant="a", id=bobs.id) == 0
        assert app.mcp.revoke_connections(tenant="a") == 3
        assert (g.user, dict(session)) == ("admin", {})

    orgs["cy"], app.users["di"] = "a", User("di")
    assert [id for id in made if Client(app).whoami(made[id])] == ["bob"]


def test_commands_take_a_tenant(app, mcp, client):
    assert invoke(app, "token", "create", "--user", "ann").code != 0

    for tenant in "ab":
        made = invoke(app, "token", "create", "--user", "ann", "--tenant", tenant)
        write(client, made.out.strip())

    for command in (["token", "list"], ["audit"]):
        found = invoke(app, *command, "--tenant", "b", "--json").json
        assert [each["tenant"] for each in found] == ["b"]

    assert "1 connection" in invoke(app, "token", "revoke", "--tenant", "b").out


def test_records_are_paged(database_url):
    """None is skipped or repeated, even among those of one millisecond."""
    app = create_site(database_url, MCP_AUDIT=True)
    client = Client(app)
    client.register()
    ann = Browser(app).log_in()

    for tokens in [client.connect(ann), client.connect(ann)] * 3:
        write(client, tokens)

    with app.app_context():
        table = app.mcp.metadata.tables["mcp_audit"]
        app.db.session.execute(table.update().values(created_at=1))
        app.db.session.commit()
        (connection,) = app.mcp.connections()
        first = app.mcp.audit_records(connection=connection.id, limit=4)
        rest = app.mcp.audit_records(before=first[-1].id)
        assert first + rest == app.mcp.audit_records() and len(rest) == 2
        assert (
            app.mcp.audit_records(before="\x00")
            == app.mcp.audit_records(before="f")
            == []
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"user": "eve"}, "no active user"),
        ({"tenant": None}, "Pass as 'tenant'"),
        ({"tenant": "c"}, "Pass as 'tenant'"),
        ({"scopes": [READ + "s"]}, "no scope"),
        ({"days": 366}, "1 to 365"),
        ({"name": " "}, "name"),
    ],
)
def test_invalid_token(app, mcp, changes, message):
    arguments = {"user": "ann", "name": "Job", "scopes": READ, "tenant": "a"} | changes

    with app.app_context():
        with pytest.raises(ConfigurationError, match=message):
            mcp.create_token(**arguments)

        assert mcp.connections() == []


@pytest.mark.parametrize("arguments", [{}, {"user": None}, {"tenant": 1}])
def test_revoking_needs_a_filter(mcp, arguments):
    with pytest.raises(ConfigurationError):
        mcp.revoke_connections(**arguments)


def test_reading_leaves_the_apps_transaction_alone(database_url):
    app = create_site(database_url, MCP_AUDIT=True)

    with app.app_context():
        app.db.session.add(app.Note(text="pending"))
        app.db.session.flush()
        assert app.mcp.connections("ann") == app.mcp.audit_records("ann") == []
        app.db.session.commit()
        assert app.db.session.query(app.Note).count() == 1
