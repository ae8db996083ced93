"""The authorization endpoint, where a user allows or denies a client.

Start at :func:`authorize`. A person can grant only scopes that they hold. The page puts
each in plain words, and names only the tools that their rules allow.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from urllib.parse import urlencode

from flask import Response, redirect, request
from flask.typing import ResponseReturnValue

from ..auth.rules import umbrella
from ..context import Context, Principal
from ..operation import Tool
from ..server.endpoint import Endpoint
from . import clients
from .clients import (
    DocumentUnavailable,
    InvalidMetadata,
    OAuthClient,
    current_client,
    publisher_of,
)
from .connections import MAX_CONNECTIONS, below_connection_limit
from .pages import (
    PageError,
    check_form_token,
    current_person,
    logged_out,
    new_form_token,
    page,
    public_path,
    render,
    send_to_login,
)

_RESUME_SECONDS = 3600
#: A browser keeps cookies of up to 4 KB, and a server takes a header of up to 8.
_RESUME_COOKIES, _COOKIE_LENGTH = ("mcp_resume", "mcp_resume_2"), 3500

_INVALID_REQUEST = "This sign-in request is not valid"
_NOTHING_SHARED = "Nothing was shared. Go back to your client and connect again."


@page
def authorize(endpoint: Endpoint) -> ResponseReturnValue:
    query = urlencode(list(request.args.items(multi=True)))
    own_url = f"{public_path(endpoint.settings, 'authorize')}?{query}"
    person = current_person(endpoint)

    if person is None or not person.fresh:
        if request.method == "POST":
            raise logged_out(own_url)

        return _save_for_after_login(endpoint, query)

    from .oauth import Authorization, AuthorizationRefused

    principal = person.principal

    if request.method == "POST":
        check_form_token(endpoint, principal, query, own_url)

    client = _find_client(endpoint, principal)

    try:
        authorization = Authorization(endpoint, client, principal)
    except AuthorizationRefused as error:
        return _refuse(str(error), error.location)

    uri = authorization.redirect_uri
    offered = grantable_scopes(
        endpoint, principal, " ".join(request.args.getlist("scope"))
    )

    if request.method != "POST":
        caller = Principal(
            principal.id, scopes=offered, client_id=client.id, claims=principal.claims
        )
        tools = usable_tools(endpoint, caller)
        return render(
            endpoint,
            "consent",
            user_name=person.name,
            client_name=client.name,
            publisher=publisher_of(client.id),
            destination=clients.destination(uri),
            is_local=clients.is_local(uri),
            permissions=describe_scopes(endpoint, offered, tools),
            unscoped=describe_unscoped(tools),
            form_action=own_url,
            form_token=new_form_token(endpoint, principal, query),
        )

    match request.form.getlist("decision"):
        case ["allow"]:
            _check_connection_limit(endpoint, principal)
            scopes = consented_scopes(offered, request.form.getlist("scope"))
            return _return_to_client(
                endpoint, client, authorization.allow(scopes), allowed=True
            )
        case ["deny"]:
            return _return_to_client(
                endpoint, client, authorization.deny(), allowed=False
            )

    raise PageError(
        400, "Choose Allow or Deny", "Nothing changed.", link=("Start again", own_url)
    )


@page
def resume(endpoint: Endpoint, key: str) -> ResponseReturnValue:
    """Take a visitor to the login and, when they return, back to their request."""
    signed = "".join(request.cookies.get(name, "") for name in _RESUME_COOKIES)
    query = endpoint.signer.read(signed, "resume", key, _RESUME_SECONDS)

    if query is None:
        raise PageError(
            400,
            "This sign-in request has expired",
            f"It may also have begun in another browser. {_NOTHING_SHARED}",
        )

    person = current_person(endpoint)

    if person is None or not person.fresh:
        return send_to_login(endpoint, person)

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
        detail = "The request is too long."
        raise PageError(400, _INVALID_REQUEST, _NOTHING_SHARED, detail=detail)

    response = redirect(path, 303)

    for name, part in zip(_RESUME_COOKIES, parts, strict=False):
        response.set_cookie(
            name,
            part,
            _RESUME_SECONDS,
            path=path,
            secure=str(endpoint.settings.issuer).startswith("https:"),
            httponly=True,
            samesite="Lax",
        )

    return response


def _find_client(endpoint: Endpoint, principal: Principal) -> OAuthClient:
    try:
        client = current_client(
            endpoint, request.args.get("client_id", ""), principal.id
        )
    except InvalidMetadata as error:
        raise PageError(
            400, "This client can't be used", _NOTHING_SHARED, detail=str(error)
        ) from None
    except DocumentUnavailable:
        # The cause is only logged, since it could reveal the private network.
        raise PageError(
            502,
            "This client can't be identified",
            "Its description could not be fetched. Nothing was shared. Try again in a"
            " few minutes.",
        ) from None

    if client is None:
        raise PageError(
            400,
            "This client is not registered",
            "Nothing was shared. Remove this server from your client, and add it"
            " again.",
            detail="The 'client_id' is missing, unknown or expired.",
        )

    return client


def _check_connection_limit(endpoint: Endpoint, principal: Principal) -> None:
    if not below_connection_limit(endpoint, principal.id):
        raise PageError(
            409,
            "You have too many connections",
            f"The limit is {MAX_CONNECTIONS}. Revoke one, then connect again.",
            link=(
                "See your connections",
                public_path(endpoint.settings, "connections"),
            ),
        )


def _refuse(detail: str, location: str | None) -> ResponseReturnValue:
    """Report an invalid request.

    Anyone can register a redirect URI, so a browser is given a link to it. Redirecting
    would let a link to this site lead anywhere (RFC 9700, section 4.11.2).
    """
    if location is None:
        raise PageError(400, _INVALID_REQUEST, _NOTHING_SHARED, detail=detail)

    if not _is_navigation():
        return redirect(location, 303)

    link = (f"Return to {clients.destination(location)}", location)
    raise PageError(400, _INVALID_REQUEST, _NOTHING_SHARED, detail=detail, link=link)


def _return_to_client(
    endpoint: Endpoint, client: OAuthClient, location: str, *, allowed: bool
) -> ResponseReturnValue:
    """Deliver the decision to the client, by a GET.

    A browser applies the CSP's ``form-action`` to every redirect that follows a form,
    and the app or its proxy may set one. So a browser gets a page that refreshes.
    """
    if not _is_navigation():
        return redirect(location, 303)

    response: Response = render(
        endpoint,
        "redirect",
        client_name=client.name,
        location=location,
        allowed=allowed,
    )
    response.headers["Refresh"] = f"0; url={location}"
    return response


def _is_navigation() -> bool:
    return request.headers.get("Sec-Fetch-Mode") == "navigate"


_VERBS = {"read": "Read", "write": "Create and change", "delete": "Delete"}
_WRITE_VERBS: dict[tuple[str, ...], str] = {
    ("create",): "Create",
    ("update",): "Change",
}
_UMBRELLAS = {
    "collections:read": "Read every kind of record",
    "collections:write": "Create and change every kind of record",
    "globals:read": "Read all settings",
    "globals:write": "Change all settings",
}


@dataclass(frozen=True)
class Permission:
    """A scope, as a page shows it."""

    scope: str
    description: str
    #: The tools that need it, of those that the person may use.
    tools: Sequence[str]
    #: Whether a tool that needs it may change data.
    writes: bool
    #: Whether it covers narrower scopes, including future ones.
    broad: bool


def grantable_scopes(
    endpoint: Endpoint, principal: Principal, asked: str = ""
) -> list[str]:
    """Return the scopes that were asked for, or else all, that the person holds."""
    known = endpoint.catalog.scopes()
    wanted = set(asked.split()).intersection(known) or known
    held = principal.scopes
    return [
        scope
        for scope in known
        if scope in wanted and (held is False or {scope, umbrella(scope)} & held)
    ]


def consented_scopes(offered: Sequence[str], ticked: Collection[str]) -> list[str]:
    """Return the ticked scopes, without any broad one that covers an unticked one."""
    withheld = {umbrella(scope) for scope in offered if scope not in ticked}
    return [scope for scope in offered if scope in ticked and scope not in withheld]


def usable_tools(endpoint: Endpoint, principal: Principal) -> list[Tool]:
    """Return the tools that the rules allow. A page must not reveal the others."""
    ctx = Context(endpoint, endpoint.callers.from_principal(principal))
    tools = ctx._flags.select(endpoint.catalog.single_tools())
    return [tool for tool in tools if tool.operation.access.rules_allow(ctx)]


def describe_unscoped(usable: Iterable[Tool]) -> Permission | None:
    """Describe the tools that need no scope, which every token can use."""
    tools = [tool for tool in usable if not tool.operation.access.scopes.needed]

    if not tools:
        return None

    return Permission(
        "",
        "Tools that need no permission",
        tools=[tool.name for tool in tools],
        writes=any(not tool.operation.read_only for tool in tools),
        broad=False,
    )


def describe_scopes(
    endpoint: Endpoint, scopes: Iterable[str], usable: Iterable[Tool]
) -> list[Permission]:
    """Describe scopes, from the mildest to the most far-reaching."""
    catalog, visible = endpoint.catalog, {tool.name for tool in usable}
    by_name = {tool.name: tool for tool in catalog.single_tools()}
    uses, permissions = catalog.scopes(), []

    for scope in scopes:
        tools = [by_name[name] for name in uses.get(scope, ()) if name in by_name]
        shown = [tool for tool in tools if tool.name in visible]
        broad = scope in _UMBRELLAS
        permissions.append(
            Permission(
                scope,
                endpoint.settings.scope_descriptions.get(scope)
                or _generate_description(scope, tools, shown),
                tools=[] if broad else [tool.name for tool in shown],
                writes=any(not tool.operation.read_only for tool in tools),
                broad=broad,
            )
        )

    return sorted(
        permissions, key=lambda p: (p.broad, p.writes, p.scope.endswith(":delete"))
    )


def _generate_description(scope: str, tools: list[Tool], shown: list[Tool]) -> str:
    verbs = tuple(sorted({tool.verb for tool in tools}))

    match scope.split(":"):
        case _ if scope in _UMBRELLAS:
            return _UMBRELLAS[scope]
        case ["globals", name, "read" | "write" as verb]:
            noun = f"{_words(name).removesuffix('settings').strip()} settings"
            return f"{'Read' if verb == 'read' else 'Change'} {noun.strip()}"
        case ["collections", name, verb] | [name, verb] if verb in _VERBS:
            return f"{_WRITE_VERBS.get(verbs, _VERBS[verb])} {_words(name)}"
        case ["routes", name, "invoke"]:
            title = shown[0].definition.get("title") if shown else None
            return f"Use “{title or _words(name)}”"

    return _words(scope).capitalize() or scope


def _words(name: str) -> str:
    return " ".join(re.findall(r"[A-Za-z0-9]+", name))
