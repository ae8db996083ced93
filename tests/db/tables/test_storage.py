import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from flask import Flask
from flask_migrate import Migrate
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy.orm import sessionmaker

from flask_questpie_mcp import Principal, QuestpieMCP, public_error_code
from tests.cli.running import forked, invoke, only
from tests.support.apps import bare_app, create_all

pytestmark = pytest.mark.usefixtures("dispose_engines")


def unextended(tmp_path, **config):
    """For tests of how the two extensions are added."""
    app = Flask(__name__, instance_path=str(tmp_path / "instance"))
    app.config.update(SQLALCHEMY_DATABASE_URI=f"sqlite:///{tmp_path}/a", **config)
    return app


def audited(tmp_path, **options):
    return bare_app(instance_path=tmp_path / "instance", MCP_AUDIT=True, **options)


def caller(app, mcp):
    mcp.tool("touch", access=True, scopes=False)(lambda args, ctx: {})
    return lambda: mcp.test_client(app, Principal("1")).call_tool("touch")


def table_names(app, db):
    with app.app_context():
        db.create_all()
        return set(sa.inspect(db.engine).get_table_names())


def test_no_tables_by_default(tmp_path):
    app, mcp = bare_app(database=f"sqlite:///{tmp_path}/a")
    assert not caller(app, mcp)().is_error
    assert table_names(app, app.db) == set()


@pytest.mark.parametrize("key", ["MCP_TABLES", "MCP_AUDIT"])
@pytest.mark.parametrize("database_first", [True, False])
def test_create_all(tmp_path, key, database_first):
    app = unextended(tmp_path, **{key: True})
    db, mcp = SQLAlchemy(), QuestpieMCP()

    for extension in (db, mcp) if database_first else (mcp, db):
        extension.init_app(app)

    assert table_names(app, db) == set(mcp.metadata.tables) >= {"mcp_audit"}


def test_metadata_shared_by_apps_and_with_a_schema(tmp_path):
    db = SQLAlchemy(metadata=sa.MetaData(schema="shop"))

    for _ in range(2):
        app = unextended(tmp_path, MCP_AUDIT=True)
        db.init_app(app)
        call = caller(app, QuestpieMCP(app))

    assert "mcp_audit" in table_names(app, db)
    assert not call().is_error


APP = """
import sqlalchemy as sa
from flask import Flask
from flask_migrate import Migrate
from flask_sqlalchemy import SQLAlchemy
from flask_questpie_mcp import QuestpieMCP

app = Flask(__name__)
app.config.update(SQLALCHEMY_DATABASE_URI={url!r}, MCP_TABLES=True)
db = SQLAlchemy(app)
Migrate(app, db)
QuestpieMCP(app)
"""


def test_flask_migrate(database_url, tmp_path):
    """The migration imports nothing of ours, and leaves nothing more to migrate."""
    (tmp_path / "app.py").write_text(APP.format(url=database_url))

    for command in ("init", "migrate", "upgrade", "check"):
        ran = forked(tmp_path, "db", command)
        assert ran.code == 0, ran.err

    (migration,) = tmp_path.glob("migrations/versions/*.py")
    assert "questpie" not in migration.read_text()
    assert forked(tmp_path, "mcp", "init-db").out == "The tables exist.\n"


def test_missing_table_names_the_command(database_url, tmp_path, caplog):
    app, mcp = audited(
        tmp_path, db_session=sessionmaker(sa.create_engine(database_url))
    )
    call = caller(app, mcp)
    assert public_error_code(call()) == "internal"
    assert "flask mcp init-db" in caplog.text
    finding = only(invoke(app, "check", "--json").json["findings"], "tables")
    assert "mcp_audit" in finding["message"]

    assert "mcp_audit" in invoke(app, "init-db").out
    assert not call().is_error
    findings = invoke(app, "check", "--json").json["findings"]
    assert "tables" not in [finding["check"] for finding in findings]


def test_missing_column(database_url, tmp_path):
    engine = sa.create_engine(database_url)
    app, _ = audited(tmp_path, db_session=sessionmaker(engine))
    assert invoke(app, "init-db").code == 0

    with engine.begin() as connection:
        connection.exec_driver_sql("ALTER TABLE mcp_audit DROP COLUMN outcome")

    finding = only(invoke(app, "check", "--json").json["findings"], "tables")
    assert finding["level"] == "error" and "mcp_audit.outcome." in finding["message"]
    ran = invoke(app, "init-db")
    assert (ran.code, ran.out) == (1, "")
    assert "mcp_audit.outcome" in ran.err


@pytest.mark.parametrize(
    ("extensions", "advice"),
    [
        (0, ["init-db"]),
        (1, ["init-db", "create_all"]),
        (2, ["flask db migrate"]),
    ],
)
def test_advice_fits_the_app(tmp_path, caplog, extensions, advice):
    """The apps have plain SQLAlchemy, Flask-SQLAlchemy, and Flask-Migrate too."""
    url = f"sqlite:///{tmp_path}/a"

    if extensions:
        app, mcp = audited(tmp_path, database=url)
    else:
        app, mcp = audited(tmp_path, db_session=sessionmaker(sa.create_engine(url)))

    if extensions == 2:
        Migrate(app, app.db)

    assert caller(app, mcp)().is_error
    fix = only(invoke(app, "check", "--json").json["findings"], "tables")["fix"]
    commands = ("init-db", "create_all", "flask db migrate")
    assert [each for each in commands if each in fix] == advice
    assert fix in caplog.text


def test_no_database(tmp_path):
    app, mcp = audited(tmp_path)
    call, file = caller(app, mcp), tmp_path / "instance/mcp.sqlite"
    assert not file.exists()
    assert not call().is_error
    assert file.stat().st_mode & 0o077 == 0
    assert len(invoke(app, "audit", "--json").json) == 1


def test_expired_rows_go(database_url, tmp_path, monkeypatch):
    def deploy():
        app, mcp = audited(tmp_path, database=database_url, MCP_AUDIT_DAYS=1)
        create_all(app)
        return app, caller(app, mcp)

    def go_to_day(day):
        monkeypatch.setattr(time, "time", lambda: today + day * 86_400)

    today = time.time()
    app, call = deploy()
    call(), call()
    go_to_day(1.1)
    assert invoke(app, "audit", "--json").json == []
    assert "mcp_audit 2" in invoke(app, "prune").rows

    call()
    go_to_day(2.2)
    app, call = deploy()
    call()
    assert "mcp_audit 0" in invoke(app, "prune").rows
    assert len(invoke(app, "audit", "--json").json) == 1


@pytest.mark.parametrize("database_url", ["postgresql", "mariadb"], indirect=True)
def test_workers_that_prune_at_once_store_their_rows(database_url, tmp_path):
    """They insert together, and lock the expired rows together."""
    apps, calls, together = [], [], threading.Barrier(2)

    def meet(connection, cursor, sql, *rest):
        if re.match(r"INSERT INTO \S*mcp_audit", sql) or "FOR UPDATE" in sql:
            together.wait(30)

    engines = [sa.create_engine(database_url) for _ in range(3)]

    for engine in engines:
        app, mcp = audited(tmp_path, db_session=sessionmaker(engine))
        apps.append(app)
        calls.append(caller(app, mcp))

    invoke(apps[0], "init-db")
    earlier = calls.pop(0)

    for _ in range(30):
        earlier()

    with engines.pop(0).begin() as connection:
        connection.exec_driver_sql("UPDATE mcp_audit SET expires_at = 1")

    for engine in engines:
        sa.event.listen(engine, "before_cursor_execute", meet)

    with ThreadPoolExecutor(2) as pool:
        assert not any(pool.map(lambda call: call().is_error, calls))

    assert "mcp_audit 0" in invoke(apps[0], "prune").rows
    assert len(invoke(apps[0], "audit", "--json").json) == 2


def test_pruning_spares_a_row_that_was_just_renewed(tmp_path):
    """SQLite has no row locks, so another worker can write just before the DELETE."""
    app, mcp = audited(tmp_path, database=f"sqlite:///{tmp_path}/a")
    call = caller(app, mcp)
    create_all(app)
    call()
    other_worker = sa.create_engine(app.config["SQLALCHEMY_DATABASE_URI"])

    def expire_at(time):
        with other_worker.begin() as connection:
            connection.exec_driver_sql(f"UPDATE mcp_audit SET expires_at = {time}")

    def renew(connection, cursor, sql, *rest):
        if re.match(r"DELETE FROM \S*mcp_audit", sql):
            expire_at(2**62)

    expire_at(1)

    with app.app_context():
        sa.event.listen(app.db.engine, "before_cursor_execute", renew)

    assert "mcp_audit 0" in invoke(app, "prune").rows
    assert len(invoke(app, "audit", "--json").json) == 1
