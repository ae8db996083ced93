import pytest

from .site import Site


@pytest.fixture
def site(database_url):
    return Site(database_url)


@pytest.fixture
def sqlite_url(tmp_path, dispose_engines):
    return f"sqlite:///{tmp_path}/site.sqlite"
