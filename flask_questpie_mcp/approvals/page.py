"""The page where a person approves or declines, and the list of what waits for them.

Only a login decides, never a token. The person must be in the approval's tenant, pass
its ``approver`` rules or else be the one who asked, and be able to read now all that it
shows. To anyone else but the requester, it doesn't exist. When the call is repeated,
their right to approve it is checked again, with the login that they decided by.
"""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from flask import redirect, request
from flask.typing import ResponseReturnValue

from ..auth.callers import Unauthenticated, set_current_user
from ..context import with_tenant
from ..db.tables import approvals, as_datetime, digest, now
from ..pages import _
from ..server.endpoint import Endpoint
from ..server.saved_requests import SavedRequest
from ..signin import pages
from ..signin.connections import call_with_login, credential_digest, list_connections
from ..signin.pages import PageError, Person
from ..signin.tokens import current_login
from . import rows
from .change import Change
from .gate import admits, approvers_of, url_of
from .preview import compare
from .rows import Approval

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

    standing = _standing(endpoint, person, found[0]) if found else Standing()

    if not (standing.is_own or standing.may_decide):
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

    principal = with_tenant(person.principal, approval.requester.tenant)
    identity = endpoint.callers.from_principal(principal)
    credential = credential_digest(endpoint, identity, id)
    login = replace(current_login(endpoint, principal), data=credential)
    # If another decision came first, the page shows that one.
    rows.decide(endpoint, approval, decision, login)
    return redirect(own_url, 303)


def may_still_approve(endpoint: Endpoint, approval: Approval) -> bool:
    """Whether the person who approved has the same account, tenant and right now."""
    sealed, asked = approval.login, approval.request

    if not (login := sealed and SavedRequest.open(endpoint.app, approval.id, sealed)):
        return False

    def check() -> bool:
        try:
            identity = endpoint.callers.from_principal(login.principal)
        except Unauthenticated:
            return False

        if credential_digest(endpoint, identity, approval.id) != login.data:
            return False

        set_current_user(identity.user if identity.load_user else None)
        approvers = approvers_of(endpoint, asked.tool, asked.collections)

        with pages.acting_as(endpoint, identity) as ctx:
            return all(admits(each, ctx, approval.requester) for each in approvers)

    return call_with_login(endpoint, login, check)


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

    for each in candidates:
        if len(listed) < _MAX_LISTED and _standing(endpoint, person, each).change:
            listed.append(each)

    endpoint.database.return_connection()
    return [
        {
            "request": each.request,
            "url": url_of(endpoint, each.requester.tenant, each.id),
            "created_at": as_datetime(each.created_at),
        }
        for each in listed
        if not endpoint.callers.is_revoked(each.requester)
    ]


def _standing(endpoint: Endpoint, person: Person, approval: Approval) -> Standing:
    requester, asked = approval.requester, approval.request
    is_own = person.principal.id == requester.id

    if requester.tenant not in person.tenants:
        return Standing()

    principal = with_tenant(person.principal, requester.tenant)

    with pages.acting_as(endpoint, endpoint.callers.from_principal(principal)) as ctx:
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
