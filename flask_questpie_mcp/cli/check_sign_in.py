"""The checks of ``flask mcp check`` for an app with ``MCP_SIGN_IN``."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Mapper, ORMExecuteState, Session

from ..auth.tenants import SAMPLE_TENANT
from ..context import Principal
from ..errors import suggest
from ..server.endpoint import Endpoint
from ..signin.connections import (
    PASSWORD_NAMES,
    list_connections,
    password_columns,
    passwords_of,
)
from ..signin.pages import (
    NO_LOGIN,
    NO_LOGIN_FIX,
    has_login,
    has_login_page,
    issuer_metadata_paths,
    public_url,
    rule_path,
)
from ..subrequest import call_in_context
from ..transports.inprocess import base_url
from .support import SKIP_HOOK_FIX, Finding, http_request


def check_sign_in(endpoint: Endpoint) -> Iterator[Finding]:
    if endpoint.settings.http:
        yield from _login(endpoint)
        yield from _endpoints(endpoint)

    yield from _credential(endpoint)
    known = endpoint.catalog.scopes()

    for scope in endpoint.settings.scope_descriptions:
        if scope not in known:
            yield Finding(
                "warning",
                "sign-in",
                f"MCP_SCOPE_DESCRIPTIONS describes {scope!r}, which nothing needs."
                f"{suggest(scope, known)}",
                "Correct or remove it. 'flask mcp scopes' lists the scopes.",
            )


def _login(endpoint: Endpoint) -> Iterator[Finding]:
    view, endpoints = endpoint.settings.login_view, endpoint.app.view_functions

    if not has_login(endpoint):
        yield Finding("error", "sign-in", NO_LOGIN, NO_LOGIN_FIX)
    elif view and view not in endpoints:
        yield Finding(
            "error",
            "sign-in",
            f"MCP_LOGIN_VIEW is {view!r}, which is not an endpoint."
            f"{suggest(view, endpoints)}",
            "Name the login view as you would to 'url_for'.",
        )
    elif not has_login_page(endpoint):
        yield Finding(
            "error",
            "sign-in",
            "A visitor who is not logged in can't be sent to a login page.",
            "Set MCP_LOGIN_VIEW, or Flask-Login's 'login_view', to its endpoint.",
        )


def _credential(endpoint: Endpoint) -> Iterator[Finding]:
    if endpoint.declared.loaders.credential is not None or not has_login(endpoint):
        return

    with endpoint.app.app_context():
        context = endpoint.app.test_request_context(base_url=base_url(endpoint))
        has_password = call_in_context(context, partial(_users_have_password, endpoint))

    if has_password is False:
        yield Finding(
            "warning",
            "sign-in",
            f"Users have none of the columns {', '.join(PASSWORD_NAMES)}, so their"
            " connections outlast a change of password.",
            "Register an '@mcp.credential_loader' that returns the password's hash, or"
            " another value that should end a user's connections when it changes.",
        )


def _users_have_password(endpoint: Endpoint) -> bool | None:
    """Try the user loader, and look at the user or else the models that it reads."""
    if (load_user := endpoint.callers.load_user) is None:
        return False

    ids = ["1", "00000000-0000-0000-0000-000000000001"]
    mappers: list[Mapper[Any]] = []

    def record(execution: ORMExecuteState) -> None:
        mappers.extend(execution.all_mappers)

    with suppress(Exception):  # A missing table is another finding.
        ids[:0] = [each.principal_id for each in list_connections(endpoint, None)[:1]]

    sa.event.listen(Session, "do_orm_execute", record)

    try:
        for id in ids:
            with suppress(Exception):
                if user := load_user(Principal(id)):
                    return bool(passwords_of(user))
    finally:
        sa.event.remove(Session, "do_orm_execute", record)
        endpoint.database.return_connection()

    return any(map(password_columns, mappers)) if mappers else None


def _endpoints(endpoint: Endpoint) -> Iterator[Finding]:
    """Request the metadata, and a token with no grant type. Neither stores anything."""
    settings = endpoint.settings.at(SAMPLE_TENANT)
    metadata, token = issuer_metadata_paths(settings)[0], rule_path(settings, "token")

    for method, path, member, expected in (
        ("GET", metadata, "token_endpoint", public_url(settings, "token")),
        ("POST", token, "error", "unsupported_grant_type"),
    ):
        status, body = http_request(endpoint, method, path)

        if not isinstance(body, dict) or body.get(member) != expected:
            yield Finding(
                "error",
                "hook",
                f"The app answers {method} {path} itself, with {status}, so clients"
                " can't sign in.",
                f"Remove any route at that path. If it is a hook: {SKIP_HOOK_FIX}",
            )
