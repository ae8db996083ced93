"""A pytest plugin that decides which run has which tests, and how many run at once."""

import sys
from pathlib import Path

import pytest

#: Fixtures that start a server.
_FIXTURES = {"postgresql_server", "mariadb_server", "redis", "cluster"}
#: Parameters that make a fixture such as ``database_url`` start one.
_PARAMETERS = {"postgresql", "mariadb", "redis"}

#: The folders that test how we talk to a server through a dependency, whose version
#: can change that. The other folders reach their servers through the same code.
_VERSION_SENSITIVE = {
    # SQLAlchemy's dialects and drivers
    *("collections/columns", "collections/reading", "collections/writing"),
    *("db", "db/tables"),
    # The Redis client, gevent and the WSGI servers
    *("availability", "store", "transports"),
}
#: The folders and files that test code which reads annotations, signatures, source or
#: frames, or relies on how threads start. A new Python changes those.
_INTERPRETER_SENSITIVE = {
    *("handlers", "collections/mapping", "auth/test_rules.py"),
    *("auth/test_filter_mistakes.py", "auth/test_sql_mistakes.py"),
    *("cli/test_check_declarations.py", "cli/test_scaffold.py"),
    *("routes/test_declaring.py", "routes/test_frameworks.py"),
    *("schema/test_pydantic.py", "server/test_flask_request.py"),
    *("test_compat.py", "test_concurrency.py", "test_real_apps.py"),
}
#: Those that test SQL which is written for each dialect, or how a server locks.
_DIALECT_SENSITIVE = {
    *("collections/columns", "collections/filters", "collections/reading"),
    *("collections/writing", "db", "db/tables", "signin/test_databases.py"),
}
_TESTS = Path(__file__).parents[1]


def pytest_itemcollected(item):
    if "chromium" in item.fixturenames:
        item.add_marker("interop")

    params = item.callspec.params.values() if hasattr(item, "callspec") else ()

    if (
        item.get_closest_marker("interop")
        or _FIXTURES.intersection(item.fixturenames)
        or _PARAMETERS.intersection(each for each in params if isinstance(each, str))
    ):
        item.add_marker("integration")

    if _runs_on_lowest(item):
        item.add_marker("lowest")

    if _runs_on_newest(item, params):
        item.add_marker("newest")


def _runs_on_lowest(item):
    if not item.get_closest_marker("integration"):
        return True

    folder = item.path.parent.relative_to(_TESTS).as_posix()
    return folder in _VERSION_SENSITIVE and not item.get_closest_marker("interop")


def _runs_on_newest(item, params):
    path = item.path.relative_to(_TESTS)
    places = {path.as_posix(), path.parent.as_posix()}

    if not item.get_closest_marker("integration"):
        return bool(places & _INTERPRETER_SENSITIVE)

    on_mariadb = any(each == "mariadb" for each in params if isinstance(each, str))
    return on_mariadb and bool(places & _DIALECT_SENSITIVE)


def pytest_collection_modifyitems(config, items):
    """Python 3.10 runs the lowest Flask, so setup.cfg leaves these extensions out."""
    if sys.version_info < (3, 11):
        left_out = [item for item in items if item.get_closest_marker("flask3")]
        items[:] = [item for item in items if not item.get_closest_marker("flask3")]
        config.hook.pytest_deselected(items=left_out)


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Add a worker, because tests of deadlines and leases leave a core idle."""
    return (yield) + 1
