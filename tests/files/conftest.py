import pytest

from flask_questpie_mcp.files import exports

from .app import create_app, prepare


@pytest.fixture
def make(tmp_path, dispose_engines):
    """Makes the app on SQLite, with this config."""
    url = f"sqlite:///{tmp_path}/test.sqlite"
    return lambda **config: prepare(create_app(url, TESTING=True, **config))


@pytest.fixture
def app(database_url):
    """The app on each kind of database."""
    return prepare(create_app(database_url, TESTING=True))


@pytest.fixture
def small_pages(monkeypatch):
    """An export reads four rows at a time."""
    monkeypatch.setattr(exports, "_PAGE_VALUES", 20)
