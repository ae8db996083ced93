"""A pytest plugin that decides which tests need ``--all``, and how many run at once."""

import pytest

#: Fixtures that start a server.
_FIXTURES = {"postgresql_server", "mariadb_server", "redis", "cluster"}
#: Parameters that make a fixture such as ``database_url`` start one.
_PARAMETERS = {"postgresql", "mariadb", "redis"}


def pytest_itemcollected(item):
    params = item.callspec.params.values() if hasattr(item, "callspec") else ()

    if (
        item.get_closest_marker("interop")
        or _FIXTURES.intersection(item.fixturenames)
        or _PARAMETERS.intersection(each for each in params if isinstance(each, str))
    ):
        item.add_marker("integration")


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Add a worker, because tests of deadlines and leases leave a core idle."""
    return (yield) + 1
