"""The page where a user sees and revokes connections, and makes personal tokens."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Any

from flask import redirect, request
from flask.typing import ResponseReturnValue

from ..server.endpoint import Endpoint
from ..server.observability import AuditRecord, has_other_apps, read_audit
from .clients import MAX_NAME_LENGTH, clean_name, known_client, publisher_of
from .connections import (
    MAX_CONNECTIONS,
    PERSONAL,
    Connection,
    below_connection_limit,
    is_used_elsewhere,
    list_connections,
    revoke_connection,
)
from .consent import describe_scopes, describe_unscoped, grantable_scopes, usable_tools
from .pages import (
    PageError,
    Person,
    check_form_token,
    current_person,
    logged_out,
    new_form_token,
    page,
    public_path,
    render,
    send_to_login,
)
from .tokens import MAX_PERSONAL_DAYS, create_personal_token

_FORM = "connections"
_MAX_ACTIVITY = 20
_UNITS = (("day", 86_400), ("hour", 3600), ("minute", 60))


@page
def connections(endpoint: Endpoint) -> ResponseReturnValue:
    person, own_url = (
        current_person(endpoint),
        public_path(endpoint.settings, "connections"),
    )

    if request.method != "POST":
        # "?confirm" is where the token form sends a user whose login is not fresh.
        if person is None or ("confirm" in request.args and not person.fresh):
            return send_to_login(endpoint, person)

        return _render(endpoint, person, revoked="revoked" in request.args)

    if person is None:
        raise logged_out(own_url)

    check_form_token(endpoint, person.principal, _FORM, own_url)

    if "revoke" not in request.form:
        if not person.fresh:
            raise logged_out(f"{own_url}?confirm")

        return _create_token(endpoint, person)

    if not revoke_connection(endpoint, request.form["revoke"], person.principal.id):
        raise PageError(
            404,
            "You have no such connection",
            "It may have expired or been revoked already. Nothing changed.",
            link=("See your connections", own_url),
        )

    return redirect(f"{own_url}?revoked", 303)


def _create_token(endpoint: Endpoint, person: Person) -> ResponseReturnValue:
    principal, name = person.principal, clean_name(request.form.get("name", ""))
    scopes, days = request.form.getlist("scope"), request.form.get("days", 0, int)
    existing = list_connections(endpoint, principal.id)
    errors = {}

    if not name:
        errors["name"] = "Give the token a name."
    elif any(each.kind == PERSONAL and each.name == name for each in existing):
        # This is also what keeps a reload of the page from making a second token.
        errors["name"] = "You already have a token with this name."
    elif not below_connection_limit(endpoint, principal.id):
        errors["name"] = f"You have {MAX_CONNECTIONS} connections. Revoke one first."

    if not 1 <= days <= MAX_PERSONAL_DAYS:
        errors["days"] = f"Choose from 1 to {MAX_PERSONAL_DAYS} days."

    if not set(scopes) <= set(grantable_scopes(endpoint, principal)):
        errors["scope"] = "Choose only from these permissions."

    if errors:
        draft = {"name": name, "days": days, "scopes": scopes}
        return _render(endpoint, person, 400, errors=errors, draft=draft)

    token = create_personal_token(
        endpoint, principal.id, name, scopes, days, login=principal
    )
    return _render(endpoint, person, new_token={"name": name, "value": token})


def _render(
    endpoint: Endpoint, person: Person, status: int = 200, **extra: Any
) -> ResponseReturnValue:
    principal, settings = person.principal, endpoint.settings
    tools = usable_tools(endpoint, principal)
    listed = list_connections(endpoint, principal.id)
    offered = grantable_scopes(endpoint, principal)
    scopes = {*offered, *(scope for each in listed for scope in each.scopes)}
    described = describe_scopes(endpoint, sorted(scopes), tools)
    activity = None

    if settings.audit:
        # A record that names no app may be of another app's user with the same id.
        shared = has_other_apps(endpoint.tables) or is_used_elsewhere(
            endpoint, principal.id
        )
        activity = read_audit(
            endpoint.tables, principal.id, _MAX_ACTIVITY, only_known=shared
        )

    def granted(scopes: Sequence[str]) -> list[Any]:
        return [each for each in described if each.scope in scopes]

    return render(
        endpoint,
        "connections",
        status,
        user_name=person.name,
        server_url=settings.public_url,
        server_name=re.sub(r"[^a-z0-9]+", "-", settings.name.lower()).strip("-")
        or "app",
        clients=[each for each in listed if each.kind != PERSONAL],
        tokens=[each for each in listed if each.kind == PERSONAL],
        client_names=_client_names(endpoint, listed, activity or ()),
        activity=activity,
        permissions=granted(offered),
        unscoped=describe_unscoped(tools),
        can_create=person.fresh,
        max_name_length=MAX_NAME_LENGTH,
        form_token=new_form_token(endpoint, principal, _FORM),
        describe=granted,
        publisher_of=publisher_of,
        ago=_ago,
        **({"revoked": False, "new_token": None, "errors": {}, "draft": None} | extra),
    )


def _client_names(
    endpoint: Endpoint, listed: Sequence[Connection], activity: Sequence[AuditRecord]
) -> dict[str, str]:
    """Name each client in the activity. Users need to see what a revoked one did."""
    names = {each.client_id: each.name for each in listed}

    for record in activity:
        if not (id := record.client_id) or id in names:
            continue

        if id.startswith(f"{PERSONAL}:"):
            names[id] = "A personal token (no longer valid)"
        elif client := known_client(endpoint, id):
            names[id] = f"{client.name} (no longer connected)"
        else:  # It came from the app's own 'token_loader', and may still be valid.
            names[id] = id

    return names


def _ago(time: datetime) -> str:
    seconds = (datetime.now(timezone.utc) - time).total_seconds()

    for unit, length in _UNITS:
        if (count := int(seconds // length)) > 0:
            return f"{count} {unit}{'s' * (count != 1)} ago"

    return "just now"
