import threading

import pytest

from tests.support.waiting import eventually

from .app import make_site


@pytest.fixture
def sqlite_url(tmp_path, dispose_engines):
    return f"sqlite:///{tmp_path}/site.sqlite"


@pytest.fixture
def new_site(request):
    """Makes sites: on each database if the test uses ``database_url``, else SQLite."""
    on_each = "database_url" in request.fixturenames
    url = request.getfixturevalue("database_url" if on_each else "sqlite_url")
    sites, threads = [], []

    def make(**options):
        sites.append(site := make_site(url, **options).create_tables())

        def run_in_background():
            threads.append(thread := threading.Thread(target=site.run))
            thread.start()
            site.wait_until_started()
            return thread

        site.run_in_background = run_in_background
        return site

    yield make

    for site in sites:
        site.resume.set()

    for thread in threads:
        thread.join()

    for site in sites:
        unfinished = "SELECT id FROM mcp_tasks WHERE status IN ('queued', 'running')"

        if site.mcp._declared.task_runner is None:
            eventually(lambda: not site.sql(unfinished))  # noqa: B023
            # A worker still deletes its lease after its task has ended.
            pool = site.mcp._endpoint_of(site.app).tasks.pool.get()
            eventually(lambda: not pool._workers)  # noqa: B023
