"""``flask mcp doctor``, which connects to a running server as a client would.

:func:`run_checks` goes in a client's order: the URL, OAuth discovery, the allowed
origins and the token. Then the official client lists the tools, by the modern and the
legacy protocol.

The server may be anyone's, so requests go through :class:`Target`. Each has a deadline
and a size limit, no redirect is followed, and the token is sent only to the endpoint's
origin. Text from a response must be printed through :meth:`Target.quote`.
"""

from __future__ import annotations

import asyncio
import logging
import re
import sys
from collections.abc import AsyncIterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from ssl import SSLContext
from time import time
from typing import Any
from urllib.parse import quote as percent_encode
from urllib.parse import urlsplit

import click
import httpx2
import jwt
import msgspec
from mcp import Client
from mcp.client.auth.utils import (
    build_oauth_authorization_server_metadata_discovery_urls as issuer_urls,
)
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.auth import ProtectedResourceMetadata
from mcp.shared.auth_utils import check_resource_allowed
from mcp_types import DEFAULT_NEGOTIATED_VERSION
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from werkzeug.datastructures import WWWAuthenticate

from ..auth.callers import RESOURCE_METADATA_PATH
from ..config import is_loopback, origin_of
from ..signin.tokens import is_own
from .support import (
    SKIP_HOOK_FIX,
    Finding,
    endpoint_url,
    exit_on_findings,
    format_findings,
    format_json,
    json_option,
    pluralize,
    result_writer,
    strict_option,
)


def _token(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    if value is None:
        return None

    given = sys.stdin.readline() if value == "-" else value
    match = re.fullmatch(r"(?:bearer +)?([!-~]+)", given.strip(), re.I | re.A)

    if match is None:
        raise click.BadParameter("A token is printable ASCII, without spaces.")

    return match[1]


@click.command()
@click.argument("url", callback=endpoint_url)
@click.option(
    "--token",
    callback=_token,
    allow_from_autoenv=False,  # It would be sent to any URL given.
    help="A bearer token, or - to read one from standard input.",
)
@click.option("--origin", callback=endpoint_url, help="A browser origin to test.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 3600, min_open=True),
    default=10,
    show_default=True,
    help="Timeout for each step, in seconds.",
)
@strict_option
@json_option
def doctor(
    url: str,
    token: str | None,
    origin: str | None,
    timeout: float,
    strict: bool,
    as_json: bool,
) -> None:
    """Connect to a running server and diagnose problems.

    The JSON has findings, as for 'check', with the level ok for a step that passed. The
    steps are connect, redirect, challenge, metadata, issuer, sign-in, origin, token,
    audience, modern and legacy.
    """
    with result_writer() as write:
        findings = run_checks(url, token, origin, timeout)
        found = [asdict(finding) for finding in findings]
        write(
            format_json({"findings": found}) if as_json else format_findings(findings)
        )

    exit_on_findings(findings, strict)


def run_checks(
    url: str, token: str | None, origin: str | None, timeout: float
) -> list[Finding]:
    async def collect() -> list[Finding]:
        return [each async for each in _steps(Target(url, token, timeout), origin)]

    # The client logs what the server sent, and a server may echo the token.
    disabled = logging.root.manager.disable
    logging.disable()

    try:
        return asyncio.run(collect())
    finally:
        logging.disable(disabled)


async def _steps(target: Target, origin: str | None) -> AsyncIterator[Finding]:
    try:
        first = await target.initialize()
        yield (reached := with_path_hint(target, check_connection(target, first)))

        if reached.level == "error":
            return

        yield with_path_hint(target, check_challenge(first))
        found, document = await check_metadata(target, first)

        if found is not None:
            yield found

        if document is not None:
            async for finding in check_issuer(target, document):
                yield finding

        async for finding in check_origins(target, origin):
            yield finding

        if target.token is not None:
            response = await target.initialize(with_token=True)
            yield (checked := check_token(target, response, document))

            if checked.level == "error":
                return
        elif first.status == 401:
            message = "The server requires a token, so no client was tried."
            yield Finding("warning", "token", message, "Run this again with --token.")
            return

        async for finding in check_clients(target):
            yield finding
    except NoResponse as error:
        fix = "Check the address and its certificate, and that the server is running."
        yield Finding("error", "connect", str(error), fix)


_MAX_BYTES = 1 << 20
_MAX_QUOTE_LENGTH = 300
_ACCEPT = {"Accept": "application/json, text/event-stream"}
_INITIALIZE = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {
        "protocolVersion": DEFAULT_NEGOTIATED_VERSION,
        "capabilities": {},
        "clientInfo": {"name": "flask-mcp-doctor", "version": "1"},
    },
}


class NoResponse(Exception):
    """A request got no reply. The text is safe to print."""


@dataclass(frozen=True)
class Response:
    status: int
    headers: Mapping[str, str]
    #: Empty unless the body is a JSON object.
    json: Mapping[str, Any]


@dataclass(frozen=True)
class Target:
    url: str
    token: str | None = field(repr=False)
    timeout: float

    @cached_property
    def _certificates(self) -> SSLContext:
        """Loading them takes longer than most requests do."""
        return httpx2.create_ssl_context()

    def is_own(self, url: str | httpx2.URL) -> bool:
        """Whether a URL has the endpoint's origin."""
        try:
            own, other = httpx2.URL(self.url), httpx2.URL(url)
        except httpx2.InvalidURL:
            return False

        return (own.scheme, own.netloc) == (other.scheme, other.netloc)

    def client(self, *, with_token: bool) -> httpx2.AsyncClient:
        async def authorize(request: httpx2.Request) -> None:
            # A redirected request starts as a copy of the one before.
            request.headers.pop("Authorization", None)

            if with_token and self.token and self.is_own(request.url):
                request.headers["Authorization"] = f"Bearer {self.token}"

        return httpx2.AsyncClient(
            timeout=None,
            follow_redirects=False,
            event_hooks={"request": [authorize]},
            verify=self._certificates,
            # A proxy's loopback is not this machine's.
            trust_env=not is_loopback(urlsplit(self.url).hostname),
        )

    async def initialize(
        self, headers: Mapping[str, str] | None = None, *, with_token: bool = False
    ) -> Response:
        """Send an ``initialize`` request."""
        headers = _ACCEPT | dict(headers or {})
        return await self.fetch("POST", self.url, headers, _INITIALIZE, with_token)

    async def fetch(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str] | None = None,
        body: Any = None,
        with_token: bool = False,
        form: Mapping[str, str] | None = None,
    ) -> Response:
        async def exchange() -> Response:
            async with (
                self.client(with_token=with_token) as http,
                http.stream(
                    method, url, headers=headers, json=body, data=form
                ) as response,
            ):
                json = await _read_json(response)
                return Response(response.status_code, response.headers, json)

        try:
            return await asyncio.wait_for(exchange(), self.timeout)
        except (
            asyncio.TimeoutError,
            httpx2.HTTPError,
            httpx2.InvalidURL,
            ValueError,
        ) as error:
            message = f"{self.quote(url)} did not answer: {self.explain(error)}"
            raise NoResponse(message) from None

    def explain(self, error: BaseException) -> str:
        while inner := getattr(error, "exceptions", None):
            error = inner[0]

        if isinstance(error, asyncio.TimeoutError):
            return f"Timed out after {self.timeout:g} s."

        return self.quote(str(error) or type(error).__name__).rstrip(".") + "."

    def quote(self, value: object) -> str:
        """Make remote text safe to print: truncated, printable, without the token."""
        text = str(value)

        if self.token is not None:
            for form in (self.token, percent_encode(self.token, safe="")):
                text = text.replace(form, "[token]")

        return "".join(c if c.isprintable() else " " for c in text[:_MAX_QUOTE_LENGTH])


async def _read_json(response: httpx2.Response) -> dict[str, Any]:
    if "json" not in response.headers.get("Content-Type", ""):
        return {}

    data = bytearray()

    async for chunk in response.aiter_bytes():
        data += chunk

        if len(data) > _MAX_BYTES:
            return {}

    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError):
        return {}


#: Only ever sent in a header.
_FOREIGN_ORIGIN = "https://doctor.invalid"

_WRONG_URL_FIX = (
    "Use the endpoint's full URL, which ends in MCP_URL_PATH ('/mcp'). Check that"
    " QuestpieMCP(app) comes above any app.run(), that MCP_HTTP is not False, and that"
    " the proxy forwards the path."
)
_FIXES = {
    400: "Check that the proxy forwards Host, and that TRUSTED_HOSTS has it.",
    403: "Let the path through the proxy, the firewall and the app's request hooks.",
    429: "Try again later, or raise the rate limit.",
}


def check_connection(target: Target, response: Response) -> Finding:
    if (found := check_redirect(target, response)) is not None:
        return found

    if response.status == 401 or is_mcp_response(response):
        return Finding("ok", "connect", f"{target.quote(target.url)} responds.")

    fix = _FIXES.get(response.status, _WRONG_URL_FIX)

    if response.status >= 500:
        fix = "Read the logs of the app and of the proxy in front of it."

    return Finding(
        "error", "connect", f"The URL {describe_response(target, response)}", fix
    )


def with_path_hint(target: Target, finding: Finding) -> Finding:
    """Suggest adding the path when a URL without one fails."""
    parts = urlsplit(target.url)

    if finding.level != "error" or parts.path.strip("/"):
        return finding

    full_url = target.quote(f"{parts.scheme}://{parts.netloc}/mcp")
    fix = f"The URL has no path. Add the endpoint's, as in {full_url}."
    return replace(finding, fix=f"{fix} Otherwise: {finding.fix}")


def is_mcp_response(response: Response) -> bool:
    streams = response.headers.get("Content-Type", "").startswith("text/event-stream")
    return response.status == 200 and (streams or "result" in response.json)


def describe_response(target: Target, response: Response) -> str:
    match response.json:
        case {"error": {"message": message}}:
            return f"returns {response.status}: {target.quote(message)}"

    kind = response.headers.get("Content-Type", "no content type").partition(";")[0]
    return f"returns {response.status} with {target.quote(kind)}, which is not MCP."


def check_redirect(target: Target, response: Response) -> Finding | None:
    if not 300 <= response.status < 400 or "Location" not in response.headers:
        return None

    own = httpx2.URL(target.url)

    try:
        other = own.join(response.headers["Location"])
    except httpx2.InvalidURL:
        return None

    # Omit the query, which may contain private state.
    shown = target.quote(other.copy_with(userinfo=b"", query=None, fragment=None))
    fix = (
        f"If that is a login page, a request hook sends clients there. {SKIP_HOOK_FIX}"
    )

    if other == own:
        fix = "Make the proxy forward the scheme and host, as with ProxyFix."
    elif other.path.rstrip("/").endswith(own.path.rstrip("/") or "/"):
        fix = f"Give clients {shown}, and set MCP_PUBLIC_URL to it."

    message = (
        f"The URL redirects ({response.status}) to {shown}. Clients stop there, or lose"
        " their token on the way."
    )
    return Finding("error", "redirect", message, fix)


async def check_origins(target: Target, wanted: str | None) -> AsyncIterator[Finding]:
    own = str(httpx2.URL(target.url).copy_with(path="", query=None, fragment=None))

    if (await target.initialize({"Origin": _FOREIGN_ORIGIN})).status != 403:
        yield Finding(
            "error",
            "origin",
            "A request from an unknown web page is not refused with 403.",
            "Make the proxy forward the Origin header unchanged.",
        )
    elif (await target.initialize({"Origin": own})).status == 403:
        yield Finding(
            "warning",
            "origin",
            f"The server refuses its own origin, {own}, which some clients send.",
            f"Set MCP_PUBLIC_URL to {target.quote(target.url)}.",
        )
    else:
        yield Finding("ok", "origin", "Unknown web pages are refused.")

    if wanted is not None:
        yield await _check_preflight(target, origin_of(wanted))


async def _check_preflight(target: Target, origin: str) -> Finding:
    headers = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization, content-type",
    }
    response = await target.fetch("OPTIONS", target.url, headers)
    allowed = response.headers.get("Access-Control-Allow-Origin") in (origin, "*")

    if response.status < 300 and (allowed or target.is_own(origin)):
        return Finding("ok", "origin", f"A page at {origin} may call.")

    return Finding(
        "error",
        "origin",
        f"A browser would not let a page at {origin} call.",
        f"Add {origin!r} to MCP_ALLOWED_ORIGINS, and let OPTIONS through the proxy.",
    )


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


#: For each check, the client's mode and the headers that it depends on.
_CLIENT_MODES = {
    "modern": (MODERN_PROTOCOL_VERSIONS[-1], "MCP-Protocol-Version and Mcp-Method"),
    "legacy": ("legacy", "MCP-Protocol-Version and Mcp-Session-Id"),
}


async def check_clients(target: Target) -> AsyncIterator[Finding]:
    for check, (mode, headers) in _CLIENT_MODES.items():
        try:
            version, count = await asyncio.wait_for(_list(target, mode), target.timeout)
        except Exception as error:
            yield Finding(
                "error",
                check,
                f"The client could not list the tools: {target.explain(error)}",
                "If the cause is unclear, run 'flask mcp check', and make the proxy"
                f" forward {headers}.",
            )
            continue

        message = f"The client lists {pluralize(count, 'tool')} in revision {version}."

        if count:
            yield Finding("ok", check, message)
        else:
            fix = "'flask mcp tools --all' says why each is hidden."
            yield Finding("warning", check, message, fix)


async def _list(target: Target, mode: str) -> tuple[str, int]:
    async with target.client(with_token=True) as http:
        transport = streamable_http_client(target.url, http_client=http)

        async with Client(transport, mode=mode) as client:
            listed = await client.list_tools()
            return target.quote(client.protocol_version), len(listed.tools)
