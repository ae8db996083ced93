"""The checks of ``flask mcp check`` for an app with ``MCP_SIGN_IN``."""

from __future__ import annotations

from collections.abc import Iterator

from ...errors import suggest
from ...server.state import State
from ...signin.people import NO_LOGIN, NO_LOGIN_FIX, has_login, has_login_page
from ...signin.urls import metadata_paths, public_url, rule_path
from .._findings import Finding
from .._requests import SKIP_HOOK_FIX, http_request


def check_sign_in(state: State) -> Iterator[Finding]:
    if state.settings.http:
        yield from _login(state)
        yield from _endpoints(state)

    known = state.runtime.catalog.scopes()

    for scope in state.settings.scope_descriptions:
        if scope not in known:
            yield Finding(
                "warning",
                "sign-in",
                f"MCP_SCOPE_DESCRIPTIONS describes {scope!r}, which nothing needs."
                f"{suggest(scope, known)}",
                "Correct or remove it. 'flask mcp scopes' lists the scopes.",
            )


def _login(state: State) -> Iterator[Finding]:
    view, endpoints = state.settings.login_view, state.app.view_functions

    if not has_login(state):
        yield Finding("error", "sign-in", NO_LOGIN, NO_LOGIN_FIX)
    elif view and view not in endpoints:
        yield Finding(
            "error",
            "sign-in",
            f"MCP_LOGIN_VIEW is {view!r}, which is not an endpoint."
            f"{suggest(view, endpoints)}",
            "Name the login view as you would to 'url_for'.",
        )
    elif not has_login_page(state):
        yield Finding(
            "error",
            "sign-in",
            "A visitor who is not logged in can't be sent to a login page.",
            "Set MCP_LOGIN_VIEW, or Flask-Login's 'login_view', to its endpoint.",
        )


def _endpoints(state: State) -> Iterator[Finding]:
    """Request the metadata, and a token with no grant type. Neither stores anything."""
    settings = state.settings
    metadata, token = metadata_paths(settings)[0], rule_path(settings, "token")

    for method, path, member, expected in (
        ("GET", metadata, "token_endpoint", public_url(settings, "token")),
        ("POST", token, "error", "unsupported_grant_type"),
    ):
        status, body = http_request(state, method, path)

        if not isinstance(body, dict) or body.get(member) != expected:
            yield Finding(
                "error",
                "hook",
                f"The app answers {method} {path} itself, with {status}, so clients"
                " can't sign in.",
                f"Remove any route at that path. If it is a hook: {SKIP_HOOK_FIX}",
            )
