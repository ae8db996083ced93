import pytest

from .program import create_app


@pytest.fixture
def make_app(tmp_path, dispose_engines):
    return lambda **config: create_app(f"sqlite:///{tmp_path}/library", **config)
