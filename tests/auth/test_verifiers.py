"""A bearer token goes to each verifier in turn."""

import pytest
from flask import Flask

from flask_questpie_mcp import Principal
from flask_questpie_mcp.auth.callers import (
    Callers,
    Loaders,
    TokenVerifier,
    Unauthenticated,
)
from flask_questpie_mcp.config import Settings


@pytest.fixture
def callers():
    def verify(token):
        if token == "own-revoked":
            raise Unauthenticated(bad_token=True)

        return Principal("first", scopes=[]) if token.startswith("own-") else None

    loaders = Loaders(token=lambda token: Principal("loader", scopes=[]))
    settings = Settings.from_config({}, "app")
    return Callers(Flask("app"), settings, loaders, [TokenVerifier(verify)])


@pytest.mark.parametrize(("token", "id"), [("own-good", "first"), ("other", "loader")])
def test_unrecognised_token_goes_on(callers, token, id):
    assert callers.from_token(token).principal.id == id


def test_rejected_token_goes_no_further(callers):
    with pytest.raises(Unauthenticated):
        callers.from_token("own-revoked")
