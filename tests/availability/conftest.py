from contextlib import ExitStack

import pytest


@pytest.fixture
def stack():
    """Closes a test's clients and servers."""
    with ExitStack() as stack:
        yield stack
