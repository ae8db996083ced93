"""The authorization endpoint, where a user allows or denies a client.

Start at :func:`authorize`. The page offers what the client asks for and what the user
has already granted it, ticked as they left it. Their answer then limits every token of
that client, in that tenant.

The rules decide what is offered, and run in the page's request. Unknown scopes are
dropped, and a client that asks for none is offered all. "Not you?" logs the user out of
Flask-Login, and clears the session.
"""

from __future__ import annotations

import secrets
from dataclasses import replace
from typing import Any
from urllib.parse import urlencode

from flask import Response, make_response, redirect, request
from flask.typing import ResponseReturnValue

from ..context import Principal
from ..pages import _
from ..server.endpoint import Endpoint
from . import clients
from .clients import (
    DocumentUnavailable,
    InvalidMetadata,
    OAuthClient,
    current_client,
    publisher_of,
)
from .connections import (
    MAX_CONNECTIONS,
    below_connection_limit,
    set_permissions,
    sign_ins_of,
)
from .pages import (
    PageError,
    Person,
    check_form_token,
    current_person,
    current_url,
    if_busy,
    is_logged_in,
    logged_out,
    new_form_token,
    page,
    public_path,
    render,
    send_to_login,
    set_cookie,
    start_again,
)
from .permissions import Offer, chosen_scopes, covers, offer, with_ticks

_RESUME_SECONDS = 3600
#: A browser keeps cookies of up to 4 KB, and a server takes a header of up to 8.
_RESUME_COOKIES, _COOKIE_LENGTH = ("mcp_resume", "mcp_resume_2"), 3500
#: These carry the choices in a form that failed to its next try. They can only untick.
_KEPT, _ONLY_READ = "mcp_ticked", "mcp_only_read"
_MAX_KEPT_LENGTH = 2000


@page
def authorize(endpoint: Endpoint) -> ResponseReturnValue:
    with if_busy(_("Nothing was shared. Try again in a moment."), _retry_url()):
        return _authorize(endpoint)


def _authorize(endpoint: Endpoint) -> ResponseReturnValue:
    query = urlencode(list(request.args.items(multi=True)))
    person = current_person(endpoint)

    if person is None or not person.fresh:
        if request.method == "POST":
            raise logged_out(_retry_url())

        return _save_for_after_login(endpoint, query)

    from .oauth import Authorization, AuthorizationRefused

    if request.method == "POST":
        check_form_token(endpoint, person.principal, query, _retry_url())

    client, placed = _find_client(endpoint, person.principal), person.choose_tenant()

    try:
        authorization = Authorization(endpoint, client, placed or person.principal)
    except AuthorizationRefused as error:
        return _refuse(str(error), error.location)

    offered = _offer(endpoint, person, client)

    def show(status: int = 200, **extra: Any) -> Response:
        context = {
            "client_name": client.name,
            "publisher": publisher_of(client.id),
            "destination": clients.destination(authorization.redirect_uri),
            "is_local": clients.is_local(authorization.redirect_uri),
            "tenants": person.tenants,
            "permissions": offered.permissions,
            "unscoped": offered.unscoped,
            "form_action": current_url(),
            "form_token": new_form_token(endpoint, person.principal, query),
            "errors": {},
        }
        return render(endpoint, "consent", status, **context | extra)

    if request.method != "POST":
        return show()

    scopes = chosen_scopes(offered.permissions)

    match request.form.getlist("decision"):
        case ["allow"] if placed is None:
            return show(
                400,
                errors={"tenant": _("Choose an organisation.")},
                permissions=with_ticks(offered.permissions, scopes),
            )
        case ["allow"] if placed is not None:
            caller = Principal(
                placed.id, scopes=scopes, client_id=client.id, tenant=placed.tenant
            )
            _check_connection_limit(endpoint, caller)
            location = authorization.allow(scopes)
            set_permissions(endpoint, caller, [p.scope for p in offered.permissions])
            return _return_to_client(endpoint, client, location, allowed=True)
        case ["deny"]:
            return _return_to_client(
                endpoint, client, authorization.deny(), allowed=False
            )

    raise start_again(400, _("Choose Allow or Deny"), _retry_url())


def _offer(endpoint: Endpoint, person: Person, client: OAuthClient) -> Offer:
    """Return what the client asks for or has, ticked as the user last left it."""
    known = endpoint.catalog.scopes()
    asked = known.keys() & " ".join(request.args.getlist("scope")).split() or known
    rows = sign_ins_of(endpoint, person.principal.id, client.id)
    rows = [row for row in rows if person.sees(row.tenant)]
    granted = {scope for row in rows for scope in row.scopes.split()}
    withheld = {scope for row in rows for scope in (row.withheld_scopes or "").split()}
    possible = offer(endpoint, person, person.tenants, client.id)
    changes = [each.scope for each in possible.permissions if each.writes]
    only_reads = request.args.get(_ONLY_READ) == "1" or (
        withheld & set(changes) and not any(covers(granted, s) for s in changes)
    )
    kept = set(request.args.get(_KEPT, " ".join(known)).split())
    permissions = [
        replace(
            each,
            ticked=each.scope in kept
            and each.scope not in withheld
            and not (only_reads and each.writes),
            is_new=bool(rows) and not covers(granted | withheld, each.scope),
            was_withheld=each.scope in withheld,
        )
        for each in possible.permissions
        if covers(asked, each.scope) or covers(granted, each.scope)
    ]
    return replace(possible, permissions=permissions)


def _retry_url() -> str:
    """Return the URL of this page, with no more ticked than the form that was sent."""
    if request.method != "POST":
        return current_url()

    ticked = " ".join(request.form.getlist("scope"))
    query = request.args.copy()
    query[_KEPT] = ticked if len(ticked) <= _MAX_KEPT_LENGTH else ""
    query[_ONLY_READ] = str(int(request.form.get("access") == "read"))
    path = current_url().partition("?")[0]
    return f"{path}?{urlencode(list(query.items(multi=True)))}"


@page
def resume(endpoint: Endpoint, key: str) -> ResponseReturnValue:
    """Take a visitor to the login and, when they return, back to their request."""
    signed = "".join(request.cookies.get(name, "") for name in _RESUME_COOKIES)
    query = endpoint.signer.read(signed, "resume", key, _RESUME_SECONDS)

    if query is None:
        raise PageError(
            400,
            _("This sign-in request has expired"),
            _(
                "It may also have begun in another browser. Nothing was shared. Go back"
                " to your client and connect again."
            ),
        )

    if not is_logged_in(endpoint):
        return send_to_login(endpoint, current_person(endpoint))

    return redirect(f"{public_path(endpoint.settings, 'authorize')}?{query}", 303)


def _save_for_after_login(endpoint: Endpoint, query: str) -> ResponseReturnValue:
    """Move the request into cookies, so that the login's ``next`` is a short path.

    They are not the session's, which a login may clear, and are sent to one URL only.
    """
    key = secrets.token_hex(8)
    path = f"{public_path(endpoint.settings, 'resume')}/{key}"
    signed = endpoint.signer.sign(query, "resume", key)
    parts = [
        signed[n : n + _COOKIE_LENGTH] for n in range(0, len(signed), _COOKIE_LENGTH)
    ]

    if len(parts) > len(_RESUME_COOKIES):
        raise _invalid("The request is too long.")

    response = make_response(redirect(path, 303))

    for name, part in zip(_RESUME_COOKIES, parts, strict=False):
        set_cookie(endpoint, response, name, part, _RESUME_SECONDS, path)

    return response


def _find_client(endpoint: Endpoint, principal: Principal) -> OAuthClient:
    try:
        client = current_client(
            endpoint, request.args.get("client_id", ""), principal.id
        )
    except InvalidMetadata as error:
        raise _invalid(str(error), _("This client can't be used")) from None
    except DocumentUnavailable:
        # The cause is only logged, since it could reveal the private network.
        raise PageError(
            502,
            _("This client can't be identified"),
            _(
                "Its description could not be fetched. Nothing was shared. Try again in"
                " a few minutes."
            ),
            link=(_("Try again"), _retry_url()),
        ) from None

    if client is None:
        raise PageError(
            400,
            _("This client is not registered"),
            _(
                "Nothing was shared. Remove this server from your client, and add it"
                " again."
            ),
            detail="The 'client_id' is missing, unknown or expired.",
        )

    return client


def _check_connection_limit(endpoint: Endpoint, caller: Principal) -> None:
    if not below_connection_limit(endpoint, caller):
        raise PageError(
            409,
            _("You have too many connections"),
            _(
                "The limit is %(limit)d. Revoke one, then connect again.",
                limit=MAX_CONNECTIONS,
            ),
        )


def _refuse(detail: str, location: str | None) -> ResponseReturnValue:
    """Report an invalid request.

    Anyone can register a redirect URI, so a browser is given a link to it. Redirecting
    would let a link to this site lead anywhere (RFC 9700, section 4.11.2).
    """
    if location is None:
        raise _invalid(detail)

    if not _is_navigation():
        return redirect(location, 303)

    label = _("Return to %(site)s", site=clients.destination(location))
    raise _invalid(detail, link=(label, location))


def _invalid(
    detail: str, title: str | None = None, link: tuple[str, str] | None = None
) -> PageError:
    title = title or _("This sign-in request is not valid")
    message = _("Nothing was shared. Go back to your client and connect again.")
    return PageError(400, title, message, detail=detail, link=link)


def _return_to_client(
    endpoint: Endpoint, client: OAuthClient, location: str, *, allowed: bool
) -> ResponseReturnValue:
    """Deliver the decision to the client, by a GET.

    A browser applies the CSP's ``form-action`` to every redirect that follows a form,
    and the app or its proxy may set one. So a browser gets a page that refreshes.
    """
    if not _is_navigation():
        return redirect(location, 303)

    context = {"client_name": client.name, "location": location, "allowed": allowed}
    response = render(endpoint, "redirect", 200, **context)
    response.headers["Refresh"] = f"0; url={location}"
    return response


def _is_navigation() -> bool:
    return request.headers.get("Sec-Fetch-Mode") == "navigate"
