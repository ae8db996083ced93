import pytest

from .blog import open_blog
from .site import Site


@pytest.fixture
def site(database_url):
    """An empty database of each kind."""
    return Site(database_url)


@pytest.fixture
def lite(tmp_path, dispose_engines):
    """SQLite alone, for what no database has a say in."""
    return Site(f"sqlite:///{tmp_path}/test.sqlite")


@pytest.fixture
def blog(site):
    return open_blog(site)
