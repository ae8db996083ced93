import gc
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import Engine

from tests.support import databases, wire

MEMORY = "/dev/shm"

pytest_plugins = [
    "tests.store.fixtures",
    "tests.support.browser",
    "tests.support.clock",
    "tests.support.selection",
]


def pytest_configure():
    # With the defaults, collecting garbage takes a tenth of the tests' time.
    gc.set_threshold(20_000)

    # On a disk, SQLite waits for a sync after each table and index that a test creates.
    if os.path.isdir(MEMORY) and shutil.disk_usage(MEMORY).free > 2**31:
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", MEMORY)


def pytest_collection_finish():
    """The modules and the tests live to the end, so the collector can skip them."""
    # Hypothesis's first run looks for its own module through the collector.
    given(st.none())(lambda _: None)()
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def check_messages():
    """A message that its revision's schema rejects fails the test that receives it."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        wire.check_test_clients(monkeypatch)
        yield


@pytest.fixture(scope="session")
def postgresql_server():
    with databases.postgresql() as server:
        yield server


@pytest.fixture(scope="session")
def mariadb_server():
    with databases.mariadb() as server:
        yield server


@pytest.fixture
def dispose_engines(monkeypatch):
    """Closes the connections of every engine that the test used."""
    engines, connect = set(), Engine.raw_connection

    def record(engine):
        engines.add(engine)
        return connect(engine)

    # Not with a listener, which would turn events on for all engines. The guards must
    # be tested as they run in an app that has none.
    monkeypatch.setattr(Engine, "raw_connection", record)
    yield

    for engine in engines:
        engine.dispose()


@pytest.fixture(params=databases.KINDS)
def database_url(request, tmp_path, dispose_engines):
    """An empty database of each kind. To have only some, parametrise it indirectly."""
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path}/test.sqlite"
        return

    with request.getfixturevalue(f"{request.param}_server").database() as url:
        yield url


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


def _fail_if_skipped(report):
    """Where every program is installed, a skip would only hide a test."""
    if (
        os.environ.get("FAIL_ON_SKIP") == "1"
        and report.skipped
        and not hasattr(report, "wasxfail")
    ):
        report.outcome = "failed"
        report.longrepr = f"FAIL_ON_SKIP is set. {report.longrepr[2]}"

    return report
