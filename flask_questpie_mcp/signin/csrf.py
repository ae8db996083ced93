"""CSRF tokens for the pages' forms. They work with or without Flask-WTF."""

from __future__ import annotations

import secrets

from flask import (
    request,
    session,
)

from ..config_readers import origin_of
from ..context import Principal
from ..server.state import Endpoint
from .pages import PageError

SESSION_KEY = "_mcp_csrf"
_SECONDS = 3600


def new_form_token(endpoint: Endpoint, principal: Principal, subject: object) -> str:
    """Return a CSRF token for this user, this browser and what the form is about."""
    nonce = session.setdefault(SESSION_KEY, secrets.token_urlsafe(16))
    return endpoint.signer.sign(True, "form", [principal.id, nonce, subject])


def check_form_token(
    endpoint: Endpoint, principal: Principal, subject: object, page_url: str
) -> None:
    bound_to = [principal.id, session.get(SESSION_KEY), subject]
    token = request.form.get("csrf_token")
    # The origin is "null" under a proxy's 'Referrer-Policy: no-referrer'.
    origins = (None, "null", origin_of(endpoint.settings.public_url or ""))

    if not (
        request.origin in origins
        and request.headers.get("Sec-Fetch-Site") in (None, "same-origin")
        and endpoint.signer.read(token, "form", bound_to, _SECONDS)
    ):
        raise PageError(
            403,
            "That form can't be accepted",
            "It has expired, or it didn't come from this site. Nothing changed.",
            link=("Start again", page_url),
        )
