"""The page where a user sees, changes and revokes connections, and what they did.

``?connection=<id>`` is the page of one connection, and ``?before=<id>`` older activity.

A form may arrive twice, by a double click, a reload or Back. It then has no second
effect, and the reply, which is the only one that the user sees, says what is true.
"""

from __future__ import annotations

import hmac
import json
import re
from base64 import urlsafe_b64encode
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

import sqlalchemy as sa
from flask import Response, redirect, request, session
from flask.typing import ResponseReturnValue

from ..auth.tenants import here
from ..context import Principal
from ..db.tables import audit, digest, now, tokens
from ..db.tables import connections as connections_table
from ..operation import Tool
from ..pages import _, ngettext
from ..server.endpoint import Endpoint
from ..server.observability import AuditRecord, has_other_apps, read_audit
from .clients import MAX_NAME_LENGTH, clean_name, known_client, publisher_of
from .connections import (
    MAX_CONNECTIONS,
    PERSONAL,
    Connection,
    begin,
    below_connection_limit,
    is_used_elsewhere,
    list_connections,
    revoke,
    set_permissions,
)
from .pages import (
    NOTICE_KEY,
    Person,
    check_form_token,
    current_person,
    current_url,
    if_busy,
    logged_out,
    name_of,
    new_form_token,
    page,
    public_path,
    render,
    send_to_login,
)
from .permissions import (
    chosen_scopes,
    covers,
    describe,
    in_words,
    offer,
    settings_name,
    with_ticks,
)
from .tokens import MAX_PERSONAL_DAYS, current_login, save_personal_token

_FORM = "connections"
_PAGE_SIZE = 20
#: For how long a repeated form shows its token again, in milliseconds.
_SHOW_AGAIN = 60_000


@page
def connections(endpoint: Endpoint) -> ResponseReturnValue:
    own_url = public_path(endpoint.settings, "connections")

    if request.method == "POST" and "revoke" in request.form:
        with if_busy(_("It was not revoked, and still has access."), own_url):
            return _revoke(endpoint, _sender(endpoint, own_url), own_url)

    if request.method == "POST":
        person = _sender(endpoint, current_url())

        if "change" in request.form:
            return _change(endpoint, person, own_url)

        if not person.fresh:
            raise logged_out(f"{own_url}?confirm")

        return _create_token(endpoint, person)

    visitor = current_person(endpoint)

    # "?confirm" is where a form that grants sends a user whose login is not fresh.
    if visitor is None or ("confirm" in request.args and not visitor.fresh):
        return send_to_login(endpoint, visitor)

    if "connection" in request.args:
        return _render_one(endpoint, visitor, request.args["connection"])

    return _render(endpoint, visitor)


def _sender(endpoint: Endpoint, retry_url: str) -> Person:
    if (person := current_person(endpoint)) is None:
        raise logged_out(retry_url)

    check_form_token(endpoint, person.principal, _FORM, retry_url)
    return person


def _listed(endpoint: Endpoint, person: Person) -> dict[str, Connection]:
    endpoint.database.return_connection()
    found = list_connections(endpoint, person.principal.id)
    return {each.id: each for each in found if person.sees(each.tenant)}


def _revoke(endpoint: Endpoint, person: Person, own_url: str) -> ResponseReturnValue:
    if (id := request.form["revoke"]) not in _listed(endpoint, person):
        return _render(endpoint, person, 404, notice="gone")

    revoke(endpoint, person.principal.id, id=id)
    session[NOTICE_KEY] = "revoked"
    return redirect(own_url, 303)


def _change(endpoint: Endpoint, person: Person, own_url: str) -> ResponseReturnValue:
    if (found := _listed(endpoint, person).get(request.form["change"])) is None:
        return _render(endpoint, person, 404, notice="gone")

    offered = offer(endpoint, person, [found.tenant], found.client_id).permissions
    scopes = chosen_scopes(offered)

    if not person.fresh and not all(covers(found.scopes, each) for each in scopes):
        raise logged_out(f"{own_url}?confirm")

    caller = Principal(
        found.principal_id,
        scopes=scopes,
        client_id=found.client_id,
        tenant=found.tenant,
    )
    set_permissions(endpoint, caller, [p.scope for p in offered], widen=person.fresh)
    session[NOTICE_KEY] = "changed"
    return redirect(f"{own_url}?connection={found.id}", 303)


def _create_token(endpoint: Endpoint, person: Person) -> ResponseReturnValue:
    name = clean_name(request.form.get("name", ""))
    days = request.form.get("days", 0, int)
    offered = offer(endpoint, person, person.tenants).permissions
    scopes, principal, errors = chosen_scopes(offered), person.choose_tenant(), {}
    tenant = principal and principal.tenant

    if not name:
        errors["name"] = _("Give the token a name.")
    elif any(
        (each.kind, each.name, each.tenant) == (PERSONAL, name, tenant)
        for each in _listed(endpoint, person).values()
    ):
        errors["name"] = _("You already have a token with this name.")
    elif not below_connection_limit(endpoint, person.principal):
        errors["name"] = _(
            "You have %(limit)d connections. Revoke one first.", limit=MAX_CONNECTIONS
        )

    if not 1 <= days <= MAX_PERSONAL_DAYS:
        errors["days"] = _("Choose from 1 to %(limit)d days.", limit=MAX_PERSONAL_DAYS)

    if not set(request.form.getlist("scope")) <= {each.scope for each in offered}:
        errors["scope"] = _("Choose only from these permissions.")

    if principal is None:
        errors["tenant"] = _("Choose an organisation.")

    token = _token_of_form(endpoint, name, days, scopes, tenant)

    if principal is not None and not errors:
        login = current_login(endpoint, principal)

        with suppress(sa.exc.IntegrityError):  # This form has made it already.
            save_personal_token(endpoint, token, login, name, scopes, days)

    find = (
        sa.select(tokens.c.created_at, connections_table.c.id)
        .outerjoin(connections_table, tokens.c.connection_id == connections_table.c.id)
        .where(tokens.c.id == digest(token))
    )

    with begin(endpoint, tokens, connections_table) as connection:
        made = connection.execute(find).first()

    if made is None:
        draft = {"name": name, "days": days, "scopes": scopes, "tenant": tenant}
        return _render(endpoint, person, 400, errors=errors, draft=draft)

    if made.id is None:
        return _render(endpoint, person, 409, notice="not_made_again")

    if made.created_at < now() - _SHOW_AGAIN:
        return _render(endpoint, person, 409, notice="not_shown_again")

    return _render(endpoint, person, new_token={"name": name, "value": token})


def _token_of_form(endpoint: Endpoint, *fields: Any) -> str:
    """Derive a token from the form's random CSRF token, so that one form makes one."""
    key: Any = endpoint.app.secret_key
    message = json.dumps(["personal token", request.form["csrf_token"], *fields])
    key = key.encode() if isinstance(key, str) else key
    secret = urlsafe_b64encode(hmac.digest(key, message.encode(), "sha256"))
    return f"qmcp_access_{secret.decode().rstrip('=')}"


def _render(
    endpoint: Endpoint, person: Person, status: int = 200, **extra: Any
) -> Response:
    settings, offered = here(endpoint.settings), offer(endpoint, person, person.tenants)
    permissions = offered.permissions

    if draft := extra.get("draft"):
        permissions = with_ticks(permissions, draft["scopes"])

    listed = list(_listed(endpoint, person).values())
    scopes = sorted({scope for each in listed for scope in each.scopes})
    described = describe(endpoint, scopes)
    context: dict[str, Any] = _shared_context(endpoint, person, listed) | {
        "server_url": settings.public_url,
        "server_name": re.sub(r"[^a-z0-9]+", "-", settings.name.lower()).strip("-")
        or "app",
        "clients": [each for each in listed if each.kind != PERSONAL],
        "tokens": [each for each in listed if each.kind == PERSONAL],
        "permissions": permissions,
        "unscoped": offered.unscoped,
        "max_name_length": MAX_NAME_LENGTH,
        "describe": lambda held: [each for each in described if each.scope in held],
        "new_token": None,
        "errors": {},
        "draft": None,
    }
    template = "activity" if "before" in request.args else "connections"
    return render(endpoint, template, status, **context | extra)


def _render_one(endpoint: Endpoint, person: Person, id: str) -> Response:
    if (found := _listed(endpoint, person).get(id)) is None:
        return _render(endpoint, person, 404, notice="gone")

    offered = offer(endpoint, person, [found.tenant], found.client_id)
    return render(
        endpoint,
        "activity" if "before" in request.args else "connection",
        permissions=with_ticks(offered.permissions, found.scopes),
        unscoped=offered.unscoped,
        **_shared_context(endpoint, person, [found], found),
    )


def _shared_context(
    endpoint: Endpoint,
    person: Person,
    listed: Sequence[Connection],
    only: Connection | None = None,
) -> dict[str, Any]:
    records = (
        _read_activity(endpoint, person, only) if endpoint.settings.audit else None
    )
    shown = records and records[:_PAGE_SIZE]
    tools = {tool.name: tool for tool in endpoint.catalog.single_tools()}
    return {
        "connection": only,
        "notice": session.pop(NOTICE_KEY, None),
        "principal_id": person.principal.id,
        "tenants": person.tenants,
        "activity": shown,
        "has_older": len(records or ()) > _PAGE_SIZE,
        "summarize": lambda record: _summarize(tools.get(record.tool), record),
        "client_names": _client_names(endpoint, listed, shown or ()),
        "approver_names": _approver_names(endpoint, person, shown or ()),
        "can_create": person.fresh,
        "form_token": new_form_token(endpoint, person.principal, _FORM),
        "publisher_of": publisher_of,
        "in_words": in_words,
        "ago": _ago,
    }


def _read_activity(
    endpoint: Endpoint, person: Person, only: Connection | None
) -> list[AuditRecord]:
    """Return a page of records, and the first of the next."""
    id, columns, where = person.principal.id, audit.c, []

    if None not in person.tenants:
        keys = [digest(str(tenant)) for tenant in person.tenants]
        where.append(columns.tenant_key.in_(keys) | columns.tenant_key.is_(None))

    if only is not None:  # A record of format 1 names only its client.
        is_old = columns.app_key.is_(None) & (columns.client_id == only.client_id)
        where.append((columns.connection_id == only.id) | is_old)

    endpoint.database.return_connection()
    # A record that names no app may be of another app's user with the same id.
    shared = has_other_apps(endpoint.tables) or is_used_elsewhere(endpoint, id)
    before = request.args.get("before") or None
    return read_audit(
        endpoint.tables, id, _PAGE_SIZE + 1, *where, before=before, only_known=shared
    )


def _summarize(tool: Tool | None, record: AuditRecord) -> str:
    """Say what a call did, or else what it tried."""
    count = sum(map(len, record.writes.values()))

    if tool is not None and tool.kind == "global":
        name = settings_name(str(tool.entity))
        tried = _("Tried to change %(name)s", name=name)
        done = _("Changed %(name)s", name=name)
    elif tool is not None and tool.kind == "collection":
        name = in_words(str(tool.entity))

        if tool.verb.startswith("create"):
            tried = _("Tried to add to %(name)s", name=name)
            done = ngettext(
                "Added %(num)d record to %(name)s",
                "Added %(num)d records to %(name)s",
                count,
                name=name,
            )
        elif tool.verb == "export":
            tried = _("Tried to download %(name)s", name=name)
            # Making the link has a record too, and nobody may have opened that.
            done = _("Asked to download %(name)s", name=name)
        elif tool.verb.startswith("delete"):
            tried = _("Tried to delete from %(name)s", name=name)
            done = ngettext(
                "Deleted %(num)d record from %(name)s",
                "Deleted %(num)d records from %(name)s",
                count,
                name=name,
            )
        else:
            tried = _("Tried to change %(name)s", name=name)
            done = ngettext(
                "Changed %(num)d record in %(name)s",
                "Changed %(num)d records in %(name)s",
                count,
                name=name,
            )
    elif tool is None and (count or record.tool == "collections_write"):
        # A batch, or a tool that the app no longer has.
        tried = _("Tried to change records")
        done = ngettext("Changed %(num)d record", "Changed %(num)d records", count)
    else:
        name = (tool and tool.definition.get("title")) or in_words(record.tool)
        tried = _("Tried to use “%(name)s”", name=name)
        done = _("Used “%(name)s”", name=name)
    return done if record.outcome == "ok" else tried


def _client_names(
    endpoint: Endpoint, listed: Sequence[Connection], activity: Sequence[AuditRecord]
) -> dict[str, str]:
    """Name each client in the activity. Users need to see what a revoked one did."""
    names = {each.client_id: each.name for each in listed}

    for record in activity:
        if not (id := record.client_id) or id in names:
            continue

        if id.startswith(f"{PERSONAL}:"):
            names[id] = _("A personal token (no longer valid)")
        elif client := known_client(endpoint, id):
            names[id] = _("%(name)s (no longer connected)", name=client.name)
        else:  # It came from the app's own 'token_loader', and may still be valid.
            names[id] = id

    return names


def _approver_names(
    endpoint: Endpoint, person: Person, activity: Sequence[AuditRecord]
) -> dict[str, str]:
    """Name the others who approved a call, or else give their id."""
    tenants = {each.approved_by: each.tenant for each in activity if each.approved_by}
    names, load_user = {id: id for id in tenants}, endpoint.callers.load_user

    if load_user is None:
        return names

    for id in tenants.keys() - {person.principal.id}:
        # A loader that fails must not keep a user from the page that revokes.
        with suppress(Exception):
            names[id] = name_of(load_user(Principal(id, tenant=tenants[id]))) or id

        endpoint.database.return_connection()

    return names


def _ago(time: datetime) -> str:
    minutes = int((datetime.now(timezone.utc) - time).total_seconds() // 60)

    if minutes >= 1440:
        return ngettext("%(num)d day ago", "%(num)d days ago", minutes // 1440)

    if minutes >= 60:
        return ngettext("%(num)d hour ago", "%(num)d hours ago", minutes // 60)

    if minutes >= 1:
        return ngettext("%(num)d minute ago", "%(num)d minutes ago", minutes)

    return _("just now")
