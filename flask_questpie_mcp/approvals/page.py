"""The page where a person approves or declines, and the list of what waits for them.

Only a login decides, never a token. The person must be in the approval's tenant, pass
its ``approver`` rules or else be the one who asked, and be able to read now all that it
shows. To anyone else but the requester, it doesn't exist. When the call is repeated,
their right to approve it is checked again, with the login that they decided by.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from flask import redirect, request
from flask.typing import ResponseReturnValue

from ..auth.callers import Unauthenticated
from ..concurrency import Deadline
from ..context import Context, identity_of, with_tenant
from ..db.tables import approvals, as_datetime, digest, now
from ..errors import failure
from ..pages import _
from ..protocol.messages import Reply, modern_request
from ..server.call import Call
from ..server.endpoint import Endpoint
from ..server.saved_requests import (
    SavedClient,
    SavedRequest,
    as_message,
    lasting_environ,
)
from ..signin import pages
from ..signin.connections import credential_digest, list_connections
from ..signin.pages import PageError, Person
from ..signin.tokens import current_login
from . import rows
from .change import Change
from .gate import admits, approvers_of, url_of
from .preview import compare
from .rows import Approval

T = TypeVar("T")

_ID = re.compile(r"[0-9a-f]{32}")
_DECISIONS = {"approve": rows.APPROVED, "decline": rows.DECLINED}
_MAX_LISTED = 50


class Standing(NamedTuple):
    """What one person may do with one approval."""

    is_own: bool = False
    may_decide: bool = False
    #: ``None`` unless it waits for them, and they can read all of it.
    change: Change | None = None
    has_changed: bool = False


def approval_page(endpoint: Endpoint, id: str) -> ResponseReturnValue:
    own_url = pages.current_url()

    if (person := pages.current_person(endpoint)) is None:
        if request.method == "POST":
            raise pages.logged_out(own_url)

        return pages.send_to_login(endpoint, person)

    with endpoint.tables.join_or_begin(approvals) as connection:
        is_id = approvals.c.id == id
        found = rows.read(endpoint, connection, is_id) if _ID.fullmatch(id) else []

    standing = None

    if found and (tenant := found[0].requester.tenant) in person.tenants:
        login = _login(endpoint, person, tenant)
        standing = _run_as(endpoint, login, lambda ctx: _standing(ctx, found[0]))

    if standing is None or not (standing.is_own or standing.may_decide):
        raise PageError(
            404,
            _("You have no such request"),
            _("It has expired, or it is for another account or organisation."),
        )

    [approval], subject = found, ["approval", id]
    status = "expired" if approval.is_expired else approval.status

    if request.method == "POST":
        pages.check_form_token(endpoint, person.principal, subject, own_url)

    if status != rows.WAITING:
        code = 410 if status == "expired" else 409 if request.method == "POST" else 200
        return _render(endpoint, approval, standing, code, state=status)

    names = _check_open(endpoint, approval, standing)

    if request.method != "POST":
        token = pages.new_form_token(endpoint, person.principal, subject)
        names["tenant_name"] = person.tenants[approval.requester.tenant]
        form = {"state": status, "form_token": token, "form_action": own_url}
        return _render(endpoint, approval, standing, 200, **form | names)

    if (decision := _DECISIONS.get(request.form.get("decision", ""))) is None:
        raise pages.start_again(400, _("Choose to approve or decline"), own_url)

    identity = endpoint.callers.from_principal(login.principal)
    login = replace(login, data=credential_digest(endpoint, identity, id))
    # If another decision came first, the page shows that one.
    rows.decide(endpoint, approval, decision, login)
    return redirect(own_url, 303)


def may_still_approve(call: Call, approval: Approval) -> bool:
    """Whether the person who approved has the same account, tenant and right now."""
    endpoint, sealed = call.endpoint, approval.login

    if not (login := sealed and SavedRequest.open(endpoint.app, approval.id, sealed)):
        return False

    def check(ctx: Context) -> bool:
        credential = credential_digest(endpoint, identity_of(ctx), approval.id)
        return credential == login.data and _standing(ctx, approval).may_decide

    return bool(_run_as(endpoint, login, check, call.signal))


def waiting(endpoint: Endpoint) -> list[dict[str, Any]]:
    """Return what the logged-in person may decide, newest first."""
    if (person := pages.current_person(endpoint)) is None:
        return []

    columns, own = approvals.c, endpoint.tables.key(person.principal.id)
    keys = [digest(tenant) for tenant in person.tenants if tenant is not None]
    listed: list[Approval] = []

    with endpoint.tables.join_or_begin(approvals) as connection:
        candidates = rows.read(
            endpoint,
            connection,
            columns.status == rows.WAITING,
            columns.expires_at > now(),
            columns.tenant_key.in_(keys) if keys else columns.tenant_key.is_(None),
            (columns.user_key == own) | columns.has_approver,
        )

    def keep_open(ctx: Context) -> None:
        own = (each for each in candidates if each.requester.tenant == ctx.tenant)
        listed.extend(islice((e for e in own if _standing(ctx, e).change), _MAX_LISTED))

    for tenant in person.tenants.keys() & {e.requester.tenant for e in candidates}:
        _run_as(endpoint, _login(endpoint, person, tenant), keep_open)

    listed.sort(key=lambda each: (-each.created_at, each.id))
    endpoint.database.return_connection()
    return [
        {
            "request": each.request,
            "url": url_of(endpoint, each.requester.tenant, each.id),
            "created_at": as_datetime(each.created_at),
        }
        for each in listed[:_MAX_LISTED]
        if not endpoint.callers.is_revoked(each.requester)
    ]


def _login(endpoint: Endpoint, person: Person, tenant: str | None) -> SavedRequest:
    """Return the request that the person's own token would make in a tenant."""
    path = endpoint.settings.at(tenant).url_path
    environ = lasting_environ(request.environ) | {
        "REQUEST_METHOD": "POST",
        "PATH_INFO": unquote(path, "latin-1"),
        "QUERY_STRING": "",
        "CONTENT_TYPE": "application/json",
    }
    environ.pop("HTTP_COOKIE", None)
    login = current_login(endpoint, with_tenant(person.principal, tenant))
    return replace(login, environ=environ)


def _run_as(
    endpoint: Endpoint,
    login: SavedRequest,
    function: Callable[[Context], T],
    signal: Deadline | None = None,
) -> T | None:
    """Return ``function(ctx)``, or ``None`` if the loaders or hooks refuse the login.

    It runs in a request of its own, after the app's hooks. What they have put in ``g``
    for the current one may be about another tenant, or another person.
    """
    results: list[T] = []

    def handler(call: Call) -> Reply:
        results.append(function(call.context))
        return call.reply({})

    sent = modern_request(0, "server/discover", {}, {})
    call = Call(client := SavedClient(endpoint, login), as_message(sent), handler)
    call.signal = signal or call.signal

    with endpoint.database.suspend_session():
        reply = client.run(call)

    call.finish()

    if not results and isinstance(reply, Reply) and reply.code != "access_denied":
        raise failure("busy" if reply.code in ("busy", "timeout") else "internal")

    return results[0] if results else None


def _standing(ctx: Context, approval: Approval) -> Standing:
    endpoint, requester, asked = ctx._endpoint, approval.requester, approval.request
    is_own = ctx.principal is not None and ctx.principal.id == requester.id

    try:
        approvers = approvers_of(endpoint, asked.tool, asked.collections)
    except KeyError:  # The app no longer has the tool.
        return Standing(is_own)

    if not all(admits(each, ctx, requester) for each in approvers):
        return Standing(is_own)

    if approval.status != rows.WAITING or approval.is_expired:
        return Standing(is_own, may_decide=True)

    with endpoint.tables.join_or_begin(approvals) as connection:
        change = rows.read_change(endpoint, connection, approval.id)

    state = change and compare(change, ctx, is_own=is_own)
    # Only the requester is known to have had the right to read the earlier values.
    is_shown = state == "same" or (state == "changed" and is_own)
    return Standing(is_own, True, change if is_shown else None, state == "changed")


def _check_open(
    endpoint: Endpoint, approval: Approval, standing: Standing
) -> dict[str, Any]:
    """Raise unless the person can decide now. Return the names of those who ask."""
    callers, requester, identity = endpoint.callers, approval.requester, None

    with suppress(Unauthenticated):
        identity = callers.from_principal(requester)

    name = identity and pages.name_of(identity.user)
    endpoint.database.return_connection()

    if identity is None or callers.is_revoked(requester):
        raise PageError(
            410,
            _("This request was withdrawn"),
            _("The connection that made it has been revoked. Nothing changed."),
        )

    if not standing.may_decide:
        raise PageError(
            403,
            _("Someone else must approve this"),
            _("Send them this page's address. It is on their connections page too."),
        )

    if standing.change is None:
        raise PageError(
            403,
            _("This change can't be shown to you"),
            _(
                "Its records have changed since, or you can't read all of them. The"
                " assistant can ask again."
            ),
        )

    clients = {c.client_id: c.name for c in list_connections(endpoint, requester.id)}
    return {
        "client_name": clients.get(requester.client_id or "", requester.client_id),
        "requester_name": None if standing.is_own else name or requester.id,
    }


def _render(
    endpoint: Endpoint,
    approval: Approval,
    standing: Standing,
    code: int,
    **context: Any,
) -> ResponseReturnValue:
    return pages.render(
        endpoint,
        "approval",
        code,
        asked=approval.request,
        is_own=standing.is_own,
        change=standing.change,
        has_changed=standing.has_changed,
        expires_at=as_datetime(approval.expires_at),
        **context,
    )
