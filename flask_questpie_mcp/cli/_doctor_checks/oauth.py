"""Check OAuth discovery, and diagnose a refused token."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from time import time
from typing import Any

import httpx2
import jwt
from mcp.client.auth.utils import (
    build_oauth_authorization_server_metadata_discovery_urls as issuer_urls,
)
from mcp.shared.auth import ProtectedResourceMetadata
from mcp.shared.auth_utils import check_resource_allowed
from werkzeug.datastructures import WWWAuthenticate

from ...auth.oauth_discovery import RESOURCE_METADATA_PATH
from ...signin.tokens import is_own
from .._findings import Finding
from .endpoint import check_redirect, describe_response, is_mcp_response
from .target import NoResponse, Response, Target

Document = Mapping[str, Any]

#: RFC 6749, section 5.2.
_TOKEN_ERRORS = (
    "invalid_client",
    "invalid_grant",
    "invalid_request",
    "unauthorized_client",
    "unsupported_grant_type",
)
_SIGN_IN_FIX = (
    "Make the proxy forward the Host header, /.well-known/ and every path under the"
    " endpoint. Let them through the app's request hooks (request.blueprint == 'mcp')."
)


def check_challenge(response: Response) -> Finding:
    if response.status != 401:
        return Finding("ok", "challenge", "None: anonymous callers are allowed.")

    bearer = _bearer(response)

    if bearer is None:
        return Finding(
            "error",
            "challenge",
            "The 401 has no 'WWW-Authenticate: Bearer', so clients won't sign in.",
            "Make the proxy forward that header. Neither the proxy nor a request hook"
            " may require its own login.",
        )

    if bearer.get("resource_metadata"):
        return Finding("ok", "challenge", "The 401 says where to sign in.")

    return Finding("ok", "challenge", "The 401 asks for a token, and offers no OAuth.")


async def check_metadata(
    target: Target, first: Response
) -> tuple[Finding | None, Document | None]:
    """Return the finding and the metadata. Both are ``None`` without OAuth."""
    own, bearer = httpx2.URL(target.url), _bearer(first)
    named = bearer.get("resource_metadata") if bearer is not None else None
    url = named or str(own.join(RESOURCE_METADATA_PATH + own.path.rstrip("/")))
    set_url = f"Set MCP_PUBLIC_URL to {target.quote(target.url)}, or connect to that."

    if not target.is_own(url):
        message = f"The challenge points to another origin: {target.quote(url)}."
        return Finding("error", "metadata", message, set_url), None

    response = await target.fetch("GET", url)
    document = response.json

    if response.status != 200 or not _is_metadata(document):
        status = response.status
        message = f"{target.quote(url)} returns {status}, without the metadata."
        fix = (
            "Route that path to the app, and let it through the app's request hooks"
            " (request.blueprint == 'mcp')."
        )

        # The metadata's URL is the public URL, with the well-known part inserted.
        if not check_resource_allowed(
            target.url, url.replace(RESOURCE_METADATA_PATH, "", 1)
        ):
            fix = set_url

        return Finding("error", "metadata", message, fix) if named else None, None

    resource = target.quote(document["resource"])

    if not check_resource_allowed(target.url, document["resource"]):
        message = f"It names the resource {resource}, so clients refuse this URL."
        return Finding("error", "metadata", message, set_url), document

    return Finding("ok", "metadata", f"It names the resource {resource}."), document


async def check_issuer(target: Target, document: Document) -> AsyncIterator[Finding]:
    named = document["authorization_servers"][0]
    message = f"{target.quote(named)} publishes no metadata for OAuth."
    fix = "Set MCP_OAUTH_ISSUER to the issuer's URL, exactly as its metadata has it."

    if target.is_own(named):
        fix = _SIGN_IN_FIX

    for url in issuer_urls(named, target.url):
        try:
            metadata = (await target.fetch("GET", url)).json
        except NoResponse as error:
            message = str(error)
            break

        if (stated := metadata.get("issuer")) == named:
            yield Finding("ok", "issuer", f"{target.quote(named)} responds.")

            if target.is_own(endpoint := str(metadata.get("token_endpoint"))):
                yield await _check_token_endpoint(target, endpoint)

            return

        if stated is not None:
            message = f"{target.quote(named)} calls itself {target.quote(stated)}."

    yield Finding("error", "issuer", message, fix)


async def _check_token_endpoint(target: Target, url: str) -> Finding:
    """Refresh as an unknown client, which reads the database and stores nothing."""
    form = {"grant_type": "refresh_token", "client_id": "doctor", "refresh_token": "-"}
    response = await target.fetch("POST", url, form=form)

    if response.json.get("error") in _TOKEN_ERRORS:
        return Finding("ok", "sign-in", "The app signs users in, and issues tokens.")

    fix = _SIGN_IN_FIX

    if response.status == 500:
        fix = "Read the app's log. Run 'flask mcp check' to look for missing tables."

    message = f"{target.quote(url)} returns {response.status}, so clients get no token."
    return Finding("error", "sign-in", message, fix)


def check_token(
    target: Target, response: Response, document: Document | None
) -> Finding:
    if (found := check_redirect(target, response)) is not None:
        return found

    if is_mcp_response(response):
        return Finding("ok", "token", "The token is accepted.")

    if response.status != 401:
        fix = "Read the app's log."

        if response.status == 503:
            fix = "Check that the app can reach its issuer's keys. Its log says more."

        message = f"With the token, the URL {describe_response(target, response)}"
        return Finding("error", "token", message, fix)

    bearer = _bearer(response)

    if bearer is None or bearer.get("error") is None:
        return Finding(
            "error",
            "token",
            "The server responds as if no token was sent.",
            "Make the proxy forward the Authorization header. The app needs"
            " MCP_SIGN_IN, MCP_OAUTH_ISSUER or an '@mcp.token_loader' to read it.",
        )

    named = bearer.get("resource_metadata")

    if named and is_own(target.token or "") and _host(named) != _host(target.url):
        public_url = target.quote(named.replace(RESOURCE_METADATA_PATH, "", 1))
        return Finding(
            "error",
            "token",
            "Sign-in accepts its tokens only on the host in MCP_PUBLIC_URL.",
            f"Run this again with {public_url}, or correct MCP_PUBLIC_URL.",
        )

    return _diagnose_jwt(target, document) or Finding(
        "error",
        "token",
        "The token is refused.",
        "Check that it is current, and that its user exists and is active. For a JWT,"
        " the app's log names the cause.",
    )


def _diagnose_jwt(target: Target, document: Document | None) -> Finding | None:
    """Find the cause in the JWT's claims, since the server doesn't give one."""
    try:
        claims = jwt.decode(target.token or "", options={"verify_signature": False})
    except jwt.PyJWTError:
        return None

    expiry, stated, audience = claims.get("exp"), claims.get("iss"), claims.get("aud")

    if isinstance(expiry, int | float) and expiry <= time():
        return Finding("error", "token", "The token has expired.", "Get a new one.")

    if document is None:
        return None

    if stated not in document["authorization_servers"]:
        trusted = target.quote(document["authorization_servers"][0])
        return Finding(
            "error",
            "token",
            f"The token's issuer is {target.quote(stated)}, not {trusted}.",
            "Get a token from that issuer, or correct MCP_OAUTH_ISSUER.",
        )

    if document["resource"] in (audience if isinstance(audience, list) else [audience]):
        return None

    resource = target.quote(document["resource"])
    has = f"is for {target.quote(audience)}" if audience else "has no audience"
    return Finding(
        "error",
        "audience",
        f"The token is refused. It {has}, and the resource is {resource}.",
        f"Ask the issuer for a token with resource={resource}, or set"
        " MCP_OAUTH_AUDIENCE to what the issuer calls this server.",
    )


def _host(url: str) -> str | None:
    try:
        return httpx2.URL(url).host
    except httpx2.InvalidURL:
        return None


def _bearer(response: Response) -> WWWAuthenticate | None:
    header = WWWAuthenticate.from_header(response.headers.get("WWW-Authenticate"))
    return header if header is not None and header.type == "bearer" else None


def _is_metadata(document: Document) -> bool:
    try:
        ProtectedResourceMetadata.model_validate(document)
    except ValueError:
        return False

    return True
