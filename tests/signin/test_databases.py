"""What depends on the database: races, comparisons, the pool and migrations."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from flask_migrate import Migrate

from tests.support.apps import User
from tests.support.forks import run_forked
from tests.support.waiting import eventually

from .flows import Browser, Client
from .site import create_site


@pytest.fixture
def config(database_url):
    return {"database": database_url, "MCP_AUDIT": True}


def race(client, *actions):
    """Run the actions at once, each with its own copy of the client."""
    barrier = threading.Barrier(len(actions))

    def run(action):
        own = Client(client.app)
        own.id = client.id
        barrier.wait()
        return action(own)

    with ThreadPoolExecutor(len(actions)) as pool:
        return list(pool.map(run, actions))


def test_races(app, client, ann):
    """A code works once, refreshes all work, and no token survives a revocation."""
    code = client.code(ann)
    responses = race(client, *[lambda own: own.exchange(code)] * 6)
    assert sorted(each.status_code for each in responses) == [200, *[400] * 5]
    (replayed,) = [each.json for each in responses if each.status_code == 200]
    assert client.whoami(replayed) is None

    tokens = client.connect(ann)
    refreshes = [lambda own: own.refresh(tokens)] * 5
    assert all(client.whoami(each.json) for each in race(client, *refreshes))

    count, *late = race(
        client, lambda own: app.mcp.revoke_connections("ann"), *refreshes
    )
    assert count == 1
    assert {each.status_code for each in late} <= {200, 400}
    assert not any(client.whoami(each.json) for each in late if each.status_code == 200)


def test_text_is_kept_and_compared_exactly(app, client, ann, advance):
    app.users["ANN"] = User("ANN")
    client.register(client_name="Čaj 🍵")
    first = client.connect(ann)
    client.call(first, "notes_create", {"data": {}})
    assert ann.get("/mcp/connections").text.count("<bdi>Čaj 🍵</bdi>") == 2
    assert Browser(app).log_in("ANN").connections().connection_ids == []
    assert app.mcp.revoke_connections("ANN") == 0
    assert client.refresh(first, client_id=client.id.upper()).status_code == 401

    second = client.refresh(first).json
    advance(601)
    assert client.refresh(first).status_code == 400
    assert client.whoami(second) is None


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_one_connection_is_enough(database_url):
    """No request holds the session's connection while it waits for another."""
    pool = {"pool_size": 1, "max_overflow": 0, "pool_timeout": 1}
    app = create_site(database_url, SQLALCHEMY_ENGINE_OPTIONS=pool, MCP_AUDIT=True)

    @app.login_manager.user_loader
    def load_user(id):
        app.db.session.get(app.Note, 1)
        return app.users.get(id)

    client, ann = Client(app), Browser(app).log_in()
    client.register()
    assert client.whoami(client.refresh(client.connect(ann)).json)
    assert ann.submit(name="Script", days=1).status_code == 200
    assert ann.submit(revoke=ann.connections().connection_ids[0]).status_code == 303


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_long_write_delays_no_read(database_url):
    """The last use is recorded by a later call instead."""
    app = create_site(f"{database_url}?timeout=600", MCP_TIMEOUT_MS=20_000)
    client, ann = Client(app), Browser(app).log_in()
    client.register()
    tokens = client.connect(ann)

    with app.app_context(), app.db.engine.begin() as writer:
        writer.execute(app.Note.__table__.insert())
        assert client.whoami(tokens)

    assert "Never used" in ann.get("/mcp/connections").text
    failed = client.call(tokens, "notes_delete", {"id": 9})
    assert "not_found" in failed.text and "mayHaveCommitted" not in failed.text
    assert "Never used" not in ann.get("/mcp/connections").text


def migrate(database_url):
    app = create_site(database_url, create_tables=False)
    Migrate(app, app.db)

    with app.app_context():
        for command in ("init", "migrate", "upgrade"):
            result = app.test_cli_runner().invoke(app.cli.commands["db"], [command])
            assert result.exit_code == 0, result.output


def test_migration_creates_the_tables(database_url, tmp_path):
    code, _, errors = run_forked(tmp_path, migrate, database_url)
    assert code == 0, errors
    client = Client(create_site(database_url, create_tables=False))
    client.register()
    assert client.whoami(client.connect(Browser(client.app).log_in()))


@pytest.mark.parametrize("database_url", ["mariadb"], indirect=True)
@pytest.mark.parametrize(
    ("then", "others", "count"),
    [("UPDATE {} SET expires_at = expires_at + 1", 0, 1), ("DELETE FROM {}", 5, 0)],
)
def test_revoking_waits_for_a_locked_connection(app, client, ann, then, others, count):
    """A refresh or a revocation that holds the row can go on, without a deadlock."""
    tokens = client.connect(ann)

    # The number of other users' rows decides which index MariaDB searches.
    for _ in range(others):
        client.connect(Browser(app).log_in("bob"))

    with app.app_context():
        engine = app.db.engine

    (id,) = ann.connections().connection_ids
    own = f" WHERE id = '{id}'"
    waited = "time > 0" if engine.dialect.name == "mysql" else "time_ms > 50"
    waiting = (
        "SELECT count(*) FROM information_schema.processlist"
        f" WHERE db = database() AND info LIKE 'DELETE%%' AND {waited}"
    )

    with ThreadPoolExecutor(1) as pool, engine.begin() as other:
        other.exec_driver_sql(f"SELECT 1 FROM mcp_connections{own} FOR UPDATE")
        revoked = pool.submit(app.mcp.revoke_connections, "ann")
        eventually(lambda: other.exec_driver_sql(waiting).scalar())
        other.exec_driver_sql(then.format("mcp_connections") + own)

    assert revoked.result() == count
    assert client.whoami(tokens) is None
