import pytest

from tests.support.issuer import Issuer, running


@pytest.fixture
def issuer():
    with running(Issuer()) as issuer:
        yield issuer
