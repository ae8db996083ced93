import pytest

from tests.collections.batching import open_batches
from tests.collections.conftest import lite, site  # noqa: F401
from tests.signin.conftest import advance  # noqa: F401

from .office import Person, serve_office


@pytest.fixture
def office(lite):  # noqa: F811
    serve_office(open_batches(lite))
    return lite


@pytest.fixture
def ann(office):
    return Person(office.app)
