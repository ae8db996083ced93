"""Temporary PostgreSQL and MariaDB servers, from the programs on this machine.

``python -m tests.support.databases COMMAND...`` starts both and runs the command with
their URLs in its environment, so that all of pytest's workers share them.

If ``TEST_MYSQLD`` is the path of MySQL's ``mysqld``, that takes MariaDB's place.
"""

import glob
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import pytest
import sqlalchemy as sa

KINDS = ["sqlite", "postgresql", "mariadb"]

# Distributions keep a server's programs off the PATH.
_PLACES = [
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/sbin",
    "/usr/libexec",
]
_START_SECONDS = 90


def kind_of(bind):
    """Which of ``KINDS`` an engine or a connection is. MySQL counts as MariaDB."""
    return "mariadb" if bind.dialect.name == "mysql" else bind.dialect.name


class Server:
    """A running server. A subclass says how to ``_discard`` a database."""

    def __init__(self, url):
        self.url = url
        self._admin = _engine(url)

    @contextmanager
    def database(self):
        """The URL of an empty database with a new name, until the block ends."""
        name = f"test_{secrets.token_hex(6)}"
        self._create(name)

        try:
            yield self._admin.url.set(database=name).render_as_string(False)
        finally:
            self._discard(name)

    def answers(self):
        try:
            self._admin.connect().close()
        except sa.exc.OperationalError:
            return False

        return True

    def _create(self, name):
        _execute(self._admin, f"CREATE DATABASE {name}")


class PostgreSQL(Server):
    """Empties a database and renames it, at a third of the cost of creating one.

    A thread that an earlier test left running can't connect under the old name.
    """

    def __init__(self, url):
        super().__init__(url)
        self._emptied = []

    def close(self):
        while self._emptied:
            _execute(self._admin, f"DROP DATABASE {self._emptied.pop()} WITH (FORCE)")

    def _create(self, name):
        if not self._emptied:
            return super()._create(name)

        old = self._emptied.pop()
        _execute(
            self._admin, self._disconnect(old), f"ALTER DATABASE {old} RENAME TO {name}"
        )

    def _discard(self, name):
        _execute(
            _engine(self._admin.url.set(database=name)),
            self._disconnect(name),
            "DROP SCHEMA public CASCADE",
            "CREATE SCHEMA public",
            f"ALTER DATABASE {name} RESET ALL",
        )
        self._emptied.append(name)

    def _disconnect(self, name):
        return (
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
            f" WHERE datname = '{name}' AND pid <> pg_backend_pid()"
        )


class MariaDB(Server):
    def _discard(self, name):
        with self._admin.connect() as connection:
            # A transaction that a test left open would block the drop.
            users = f"SELECT id FROM information_schema.processlist WHERE db = '{name}'"

            for (thread,) in connection.exec_driver_sql(users).all():
                with suppress(sa.exc.OperationalError):
                    connection.exec_driver_sql(f"KILL {thread}")

            connection.exec_driver_sql(f"DROP DATABASE {name}")


def _engine(url):
    return sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)


def _execute(engine, *statements):
    with engine.connect() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)


@contextmanager
def postgresql():
    pytest.importorskip("psycopg")

    if url := os.environ.get("TEST_POSTGRESQL_URL"):
        with closing(PostgreSQL(url)) as server:
            yield server

        return

    initdb = _find("initdb", "PostgreSQL")
    postgres = Path(initdb).resolve().with_name("postgres")
    port = _free_port()

    with _home() as home:
        data = ["-D", home / "data"]
        _prepare(
            home,
            [initdb, *data, "--username=test", "--auth=trust", "--no-sync"]
            + ["--encoding=UTF8", "--locale=C"],
        )
        command = [postgres, *data, "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        command += ["-F", "--synchronous_commit=off", "--full_page_writes=off"]
        command += ["--shared_buffers=64MB", "--max_connections=500"]
        url = f"postgresql+psycopg://test@127.0.0.1:{port}/postgres"

        with _running(home, command, PostgreSQL(url), signal.SIGQUIT) as server:
            yield server


@contextmanager
def mariadb(*options):
    """With options for ``mariadbd``, the server is the caller's own."""
    pytest.importorskip("pymysql")

    if not options and (url := os.environ.get("TEST_MARIADB_URL")):
        yield MariaDB(url)
        return

    if mysqld := os.environ.get("TEST_MYSQLD"):
        dialect, install = "mysql", [mysqld, "--initialize-insecure"]
        own = ["--mysqlx=off", "--skip-log-bin", "--skip-performance-schema"]
        own += ["--innodb-doublewrite=off", "--innodb-flush-method=nosync"]
    else:
        mysqld = _find("mariadbd", "MariaDB")
        dialect, install = "mariadb", [_find("mariadb-install-db", "MariaDB")]
        install += ["--auth-root-authentication-method=normal", "--skip-test-db"]
        own = ["--debug-no-sync", "--skip-name-resolve"]

    port = _free_port()

    with _home() as home:
        common = ["--no-defaults", f"--datadir={home}/data", f"--tmpdir={home}"]
        common += ["--innodb-log-file-size=16M", "--innodb-flush-log-at-trx-commit=0"]
        _prepare(home, [install[0], *common, *install[1:]])
        command = [mysqld, *common, *own, "--bind-address=127.0.0.1", f"--port={port}"]
        command += [f"--socket={home}/socket", f"--pid-file={home}/pid"]
        command += ["--character-set-server=utf8mb4", "--innodb-file-per-table=0"]
        command += ["--max-connections=500", *options]
        url = f"{dialect}+pymysql://root@127.0.0.1:{port}/?charset=utf8mb4"
        # Or PyMySQL would load the system's certificates for each connection.
        url += "&ssl_disabled=true"

        with _running(home, command, MariaDB(url), signal.SIGKILL) as server:
            yield server


def _find(program, product):
    places = [p for pattern in _PLACES for p in sorted(glob.glob(pattern))[::-1]]
    path = os.pathsep.join([os.environ.get("PATH", ""), *places])
    return shutil.which(program, path=path) or pytest.skip(
        f"{product} is not installed: there is no {program!r}."
    )


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _account():
    """Who runs a server. PostgreSQL won't be run by root."""
    return {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}


@contextmanager
def _home():
    # Not under pytest's own directory, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="database-") as home:
        if account := _account():
            shutil.chown(home, account["user"])

        yield Path(home)


def _prepare(home, command):
    done = subprocess.run(
        command, cwd=home, capture_output=True, text=True, **_account()
    )
    assert done.returncode == 0, done.stdout + done.stderr


@contextmanager
def _running(home, command, server, stop):
    log = home / "log"

    with log.open("wb") as output:
        process = subprocess.Popen(
            command, cwd=home, stdout=output, stderr=output, **_account()
        )

    try:
        until = time.monotonic() + _START_SECONDS

        # A server gives no sign that it is ready, other than answering.
        while not server.answers():
            assert process.poll() is None and time.monotonic() < until, log.read_text()
            time.sleep(0.05)

        yield server
    finally:
        process.send_signal(stop)
        process.wait()


def _run_with_servers(command):
    env = dict(os.environ)

    with ExitStack() as stack:
        for start in postgresql, mariadb:
            # If it is not installed, the tests that need it will say so.
            with suppress(pytest.skip.Exception):
                server = stack.enter_context(start())
                env[f"TEST_{start.__name__.upper()}_URL"] = server.url

        # Ctrl-C reaches the command too. Wait for it to exit, and then clean up.
        signal.signal(signal.SIGINT, lambda number, frame: None)
        return subprocess.call(command, env=env)


if __name__ == "__main__":
    sys.exit(_run_with_servers(sys.argv[1:]))
