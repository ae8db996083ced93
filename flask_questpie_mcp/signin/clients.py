"""Identify an OAuth client, and decide where its codes may be sent.

A client either registers (RFC 7591), or has the URL of a metadata document as its id.
Anyone can do either, so its name proves nothing, and a client that no user has allowed
expires. A redirect URI must match a registered one exactly, but for a loopback port.

A document's URL is untrusted, and must not reach the private network.
:func:`current_client` fetches one only for a logged-in user, at a limited rate.
:func:`fetch_document` looks the host up once, requires all of its addresses to be
public, and connects to those very addresses. It follows no redirect, and limits the
time and size of the whole response.
"""

from __future__ import annotations

import re
import secrets
import socket
import ssl
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, replace
from http.client import HTTPException, HTTPResponse
from io import BufferedReader, RawIOBase
from ipaddress import ip_address, ip_network
from time import monotonic
from typing import Any, cast
from urllib.parse import unquote, urlsplit

import msgspec
import sqlalchemy as sa
from werkzeug.datastructures import ResponseCacheControl
from werkzeug.http import parse_cache_control_header

from ..config import Settings
from ..db.tables import DAY, VERSION, clients, digest, now
from ..errors import ConfigurationError, logger
from ..server.endpoint import Endpoint
from ..store.memory import Rate
from .connections import begin

AUTH_METHODS = ("none", "client_secret_basic", "client_secret_post")
GRANT_TYPES = ("authorization_code", "refresh_token")

MAX_METADATA_BYTES = 16_384
MAX_NAME_LENGTH = 80
#: A client that no user has allowed expires. One that has had a grant never does.
UNUSED_LIFETIME = 7 * DAY
MAX_UNUSED = 10_000
_MAX_REDIRECT_URIS = 20


class InvalidMetadata(Exception):
    """A client's metadata is refused. The message is for its developer."""

    def __init__(self, message: str, error: str = "invalid_client_metadata") -> None:
        super().__init__(message)
        self.error = error


class Metadata(msgspec.Struct, frozen=True):
    """The members that are read. Clients send many others, which are ignored."""

    redirect_uris: list[str]
    client_id: str | None = None
    client_name: str | None = None
    grant_types: list[str] | None = None
    token_endpoint_auth_method: str | None = None
    token_endpoint_auth_methods_supported: list[str] | None = None

    def auth_method(self, default: str) -> str:
        if "none" in (self.token_endpoint_auth_methods_supported or ()):
            return "none"

        return self.token_endpoint_auth_method or default


@dataclass(frozen=True)
class OAuthClient:
    id: str
    #: What the client calls itself. Nothing verifies it.
    name: str
    redirect_uris: tuple[str, ...]
    #: ``None`` for a public client.
    secret_hash: str | None = None
    #: When the stored copy of its metadata document must be fetched again.
    stale_at: int | None = None


def is_document_url(client_id: str) -> bool:
    return client_id.startswith("https://")


def publisher_of(client_id: str) -> str | None:
    """Return the host that serves a client's metadata document, if it has one."""
    return urlsplit(client_id).hostname if is_document_url(client_id) else None


def clean_name(name: str) -> str:
    """Return a name as one short line, with no control or text-direction characters."""
    text = "".join(filter(str.isprintable, " ".join(name.split())))
    return text[:MAX_NAME_LENGTH].strip()


def parse_metadata(body: bytes) -> Metadata:
    """Read a registration request or a metadata document."""
    if len(body) > MAX_METADATA_BYTES:
        raise InvalidMetadata(f"The metadata is over {MAX_METADATA_BYTES} bytes.")

    try:
        metadata = msgspec.json.decode(body, type=Metadata)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidMetadata(f"The metadata is not valid. {error}.") from None

    uris = metadata.redirect_uris

    if not 1 <= len(uris) <= _MAX_REDIRECT_URIS or not all(map(is_allowed, uris)):
        raise InvalidMetadata(
            f"'redirect_uris' must have 1 to {_MAX_REDIRECT_URIS} URIs. Each must be"
            " HTTPS, HTTP on localhost or under the app's own scheme, with no user or"
            " fragment.",
            "invalid_redirect_uri",
        )

    if metadata.grant_types and "authorization_code" not in metadata.grant_types:
        raise InvalidMetadata("'grant_types' must include 'authorization_code'.")

    return metadata


def register_client(endpoint: Endpoint, metadata: Metadata) -> dict[str, Any]:
    """Store a new client, and return the registration response."""
    method = metadata.auth_method(default="client_secret_basic")

    if method not in AUTH_METHODS:
        raise InvalidMetadata(
            f"'token_endpoint_auth_method' must be one of: {', '.join(AUTH_METHODS)}."
        )

    secret = None if method == "none" else secrets.token_urlsafe(32)
    client = OAuthClient(
        id=secrets.token_hex(16),
        name=clean_name(metadata.client_name or "") or "Unnamed client",
        redirect_uris=tuple(metadata.redirect_uris),
        secret_hash=secret and digest(secret),
    )
    add_client(endpoint, client)
    response = {
        "client_id": client.id,
        "client_id_issued_at": now() // 1000,
        "client_name": client.name,
        "redirect_uris": client.redirect_uris,
        "token_endpoint_auth_method": method,
        "grant_types": GRANT_TYPES,
        "response_types": ["code"],
    }

    if secret is not None:
        response |= {"client_secret": secret, "client_secret_expires_at": 0}

    return response


def add_client(endpoint: Endpoint, client: OAuthClient) -> None:
    with begin(endpoint, clients) as connection:
        endpoint.tables.insert(
            connection,
            clients,
            id=digest(client.id),
            version=1,
            expires_at=now() + UNUSED_LIFETIME,
            client_id=client.id,
            name=client.name,
            redirect_uris=client.redirect_uris,
            secret_hash=client.secret_hash,
            stale_at=client.stale_at,
        )

    # The oldest are deleted, because refusing new ones would let a flood stop sign-in.
    unused = clients.c.expires_at.is_not(None)
    own = sa.select(clients.c.id).where(unused, endpoint.tables.may_own(clients))
    newest = own.order_by(clients.c.expires_at.desc())

    with begin(endpoint, clients) as connection:
        if ids := connection.scalars(newest.offset(MAX_UNUSED).limit(100)).all():
            connection.execute(clients.delete().where(clients.c.id.in_(ids), unused))


def stored_client(endpoint: Endpoint, client_id: str) -> OAuthClient | None:
    statement = clients.select().where(
        clients.c.id == digest(client_id), clients.c.version <= VERSION
    )

    with begin(endpoint, clients) as connection:
        row = connection.execute(statement).first()

    if row is None or (row.expires_at is not None and row.expires_at <= now()):
        return None

    uris = tuple(row.redirect_uris)
    return OAuthClient(row.client_id, row.name, uris, row.secret_hash, row.stale_at)


_MAX_URL_LENGTH = 2048
#: RFC 3986's characters, less "#". Without a backslash or white space, a browser finds
#: the same host as 'urlsplit' does.
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:/[\w.~:/?\[\]@!$&'()*+,;=%-]*", re.A)
_HOST = re.compile(r"([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?", re.A | re.I)
_LOOPBACK = re.compile(
    r"http://(localhost|127\.0\.0\.1|\[::1\])(?::\d{1,5})?(?=[/?]|\Z)", re.A
)
#: Schemes that a browser or the system handles itself. Any other belongs to an app.
_UNSAFE_SCHEME = re.compile(
    r"about|blob|chrome.*|data|file|filesystem|ftps?|intent|jar|javascript|mailto"
    r"|microsoft-edge|ms-.*|search-ms|smb|vbscript|view-source|wss?"
    # These hand the URL to a web site.
    r"|.+https?|firefox.*|googlechrome.*|web\+.*"
)


def is_allowed(uri: str) -> bool:
    """Whether a URI is HTTPS, HTTP on loopback, or has an app's own scheme."""
    if len(uri) > _MAX_URL_LENGTH or not _URI.fullmatch(uri):
        return False

    try:
        parts = urlsplit(uri)
        _ = parts.port
    except ValueError:
        return False

    if parts.scheme == "https":
        return bool(_HOST.fullmatch(parts.netloc))

    if parts.scheme == "http":
        return bool(_LOOPBACK.match(uri))

    return not _UNSAFE_SCHEME.fullmatch(parts.scheme)


def matches(uri: str, registered: str) -> bool:
    """Compare exactly, but for a loopback port, which a native app picks as it runs."""
    return is_allowed(uri) and _without_port(uri) == _without_port(registered)


def is_local(uri: str) -> bool:
    """Whether an allowed URI leads to a program on the user's own device."""
    return urlsplit(uri).scheme != "https"


def destination(uri: str) -> str:
    """Return what to show a user of an allowed URI: its host, or an app's scheme."""
    parts = urlsplit(uri)

    if parts.scheme in ("http", "https"):
        return parts.netloc.lower()

    # Under an app's scheme the host means nothing, and could pose as a web site.
    return f"{parts.scheme}://"


def _without_port(uri: str) -> str:
    found = _LOOPBACK.match(uri)
    return f"http://{found[1]}{uri[found.end() :]}" if found else uri


#: HTTPS and a path, with no user, port, query or fragment.
_URL = re.compile(
    r"https://(?:[A-Za-z0-9-]{1,63}\.)+[A-Za-z][A-Za-z0-9-]{0,62}"
    r"(?P<path>/[\w.~:/@!$&'()*+,;=%-]+)",
    re.A,
)
_MIN_CACHE_SECONDS, _DEFAULT_CACHE_SECONDS, _MAX_CACHE_SECONDS = 300, 3600, 86_400
_USER_RATES, _HOST_RATES = [Rate(10, 60)], [Rate(60, 60)]
_MAX_FETCHES = 4


class DocumentUnavailable(Exception):
    """A document can't be fetched now, but may be valid. The message is for the log."""


def known_client(endpoint: Endpoint, client_id: str) -> OAuthClient | None:
    """Return a registered, pinned or already fetched client. Never fetches."""
    if is_document_url(client_id):
        if (pinned := endpoint.settings.client_documents) is None:
            return None

        if client_id in pinned:
            return _parse(client_id, msgspec.json.encode(pinned[client_id]))

    return stored_client(endpoint, client_id)


def current_client(
    endpoint: Endpoint, client_id: str, user_id: str
) -> OAuthClient | None:
    """Return a client for a logged-in user, fetching its document if need be.

    A document is cached as its Cache-Control says, from five minutes to a day. If a
    fetch fails, the last good copy is used.

    :raise InvalidMetadata: If the document is invalid or has been withdrawn.
    :raise DocumentUnavailable: If it can't be fetched, and there is no copy.
    """
    known = known_client(endpoint, client_id)

    if not is_document_url(client_id) or endpoint.settings.client_documents is None:
        return known

    if known is not None and (known.stale_at is None or known.stale_at > now()):
        return known

    _check_url(client_id)

    try:
        client = _fetch(endpoint, client_id, user_id)
    except DocumentUnavailable as error:
        logger.warning(
            "The client document %s can't be fetched: %s. If this server can't reach"
            " it, pin a copy with MCP_CLIENT_DOCUMENTS = {%r: document}, or set that"
            " key to False, so that clients register instead.",
            client_id,
            str(error).rstrip("."),
            client_id,
        )

        if known is None:
            raise

        return known

    _store(endpoint, client)
    return client


def check_pinned_documents(settings: Settings) -> None:
    for url, document in (settings.client_documents or {}).items():
        try:
            _check_url(url)
            _parse(url, msgspec.json.encode(document))
        except (InvalidMetadata, TypeError) as error:
            raise ConfigurationError(
                f"MCP_CLIENT_DOCUMENTS[{url!r}]: {error}"
            ) from None


def _check_url(url: str) -> None:
    found = _URL.fullmatch(url) if len(url) <= _MAX_URL_LENGTH else None

    if found is None or {".", ".."} & set(unquote(found["path"]).split("/")):
        raise InvalidMetadata(
            "A document's URL must be HTTPS, with a domain name and a path, and with no"
            " user, port, query, fragment or dot segment."
        )


def _parse(url: str, body: bytes) -> OAuthClient:
    metadata = parse_metadata(body)

    if metadata.client_id != url:
        raise InvalidMetadata("The document's 'client_id' must be its own URL.")

    if not (name := clean_name(metadata.client_name or "")):
        raise InvalidMetadata("The document must have a 'client_name'.")

    if metadata.auth_method(default="none") != "none":
        raise InvalidMetadata(
            "The document must allow 'none' as its 'token_endpoint_auth_method'."
        )

    return OAuthClient(url, name, tuple(metadata.redirect_uris))


def _fetch(endpoint: Endpoint, url: str, user_id: str) -> OAuthClient:

    for bucket, rates in (
        (f"sign-in:documents:user:{user_id}", _USER_RATES),
        (f"sign-in:documents:host:{publisher_of(url)}", _HOST_RATES),
    ):
        if endpoint.store.throttle(bucket, rates) is not None:
            raise DocumentUnavailable("Too many documents were fetched just now.")

    if not (release := endpoint.permits.acquire("documents", _MAX_FETCHES)):
        raise DocumentUnavailable("Too many documents are being fetched.")

    try:
        response = fetch_document(url)
    finally:
        release()

    if response.status in (404, 410):
        raise InvalidMetadata("There is no document at that URL.")

    if response.status != 200:
        raise DocumentUnavailable(f"The response has the status {response.status}.")

    seconds = _DEFAULT_CACHE_SECONDS if response.max_age is None else response.max_age
    seconds = min(max(seconds, _MIN_CACHE_SECONDS), _MAX_CACHE_SECONDS)
    return replace(_parse(url, response.body), stale_at=now() + seconds * 1000)


def _store(endpoint: Endpoint, client: OAuthClient) -> None:
    unused = clients.c.expires_at.is_not(None)
    statement = (
        clients.update()
        .where(clients.c.id == digest(client.id))
        .values(
            name=client.name,
            redirect_uris=client.redirect_uris,
            stale_at=client.stale_at,
            expires_at=sa.case((unused, now() + UNUSED_LIFETIME)),
        )
    )

    with begin(endpoint, clients) as connection:
        if connection.execute(statement).rowcount:
            return

    with suppress(sa.exc.IntegrityError):  # Another worker has just stored it.
        add_client(endpoint, client)


PORT = 443
TIMEOUT_SECONDS = 5.0
_MAX_RESPONSE_BYTES = 4 * MAX_METADATA_BYTES

_IPV6_UNICAST = ip_network("2000::/3")
#: Special-use ranges that 'is_global' admits, in some versions of Python.
_SPECIAL = [
    ip_network(each)
    for each in (
        *("192.0.0.0/24", "192.88.99.0/24", "224.0.0.0/4"),
        *("2001::/23", "2002::/16", "3fff::/20"),
    )
]


@dataclass(frozen=True)
class Response:
    status: int
    #: Cut off one byte past the limit.
    body: bytes
    #: For how many seconds it may be cached, if it says.
    max_age: int | None


def is_public(address: str) -> bool:
    ip = ip_address(address)
    return (
        ip.is_global
        and (ip.version == 4 or ip in _IPV6_UNICAST)
        and not any(ip in network for network in _SPECIAL)
    )


def fetch_document(url: str) -> Response:
    """GET a validated HTTPS URL within one deadline. No redirect is followed."""
    parts, deadline = urlsplit(url), monotonic() + TIMEOUT_SECONDS
    host = parts.hostname or ""
    request = (
        f"GET {parts.path} HTTP/1.1\r\nHost: {host}\r\nAccept: application/json\r\n"
        "Accept-Encoding: identity\r\nUser-Agent: flask-questpie-mcp\r\n"
        "Connection: close\r\n\r\n"
    )

    try:
        context = ssl.create_default_context()

        with _connect(_resolve(host, deadline), deadline) as plain:
            plain.settimeout(_remaining(deadline))

            with context.wrap_socket(plain, server_hostname=host) as secure:
                secure.sendall(request.encode("ascii"))
                return _read(_BoundedReader(secure, deadline))
    except (OSError, HTTPException, ValueError) as error:
        raise DocumentUnavailable(repr(error)[:200]) from error


def _resolve(host: str, deadline: float) -> list[str]:
    """Look the name up once, so that it can't change between check and connection."""
    resolver = futures.ThreadPoolExecutor(1)  # 'getaddrinfo' takes no timeout.

    try:
        lookup = resolver.submit(socket.getaddrinfo, host, PORT, 0, socket.SOCK_STREAM)
        addresses = [str(each[4][0]) for each in lookup.result(_remaining(deadline))]
    except futures.TimeoutError:  # Not an OSError before Python 3.11.
        raise TimeoutError("timed out") from None
    finally:
        resolver.shutdown(wait=False)

    if not addresses or not all(map(is_public, addresses)):
        raise DocumentUnavailable("The host has an address that is not public.")

    return addresses


def _connect(addresses: list[str], deadline: float) -> socket.socket:
    for address in addresses[:-1]:
        try:
            return socket.create_connection((address, PORT), _remaining(deadline) / 2)
        except OSError:
            continue

    return socket.create_connection((addresses[-1], PORT), _remaining(deadline))


def _read(reader: _BoundedReader) -> Response:
    with HTTPResponse(cast(socket.socket, reader)) as response:
        response.begin()
        body = response.read(MAX_METADATA_BYTES + 1) if response.status == 200 else b""
        header = response.getheader("Cache-Control")

    cache = parse_cache_control_header(header, cls=ResponseCacheControl)
    max_age = 0 if cache.no_store or cache.no_cache else cache.max_age
    return Response(response.status, body, max_age)


def _remaining(deadline: float) -> float:
    if (seconds := deadline - monotonic()) <= 0:
        raise TimeoutError("timed out")

    return seconds


class _BoundedReader(RawIOBase):
    """Limits a whole response's time and size. A socket's timeout is for one read."""

    def __init__(self, sock: socket.socket, deadline: float) -> None:
        self._socket = sock
        self._deadline = deadline
        self._received = 0

    def makefile(self, mode: str) -> BufferedReader:
        return BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._received > _MAX_RESPONSE_BYTES:
            raise DocumentUnavailable("The response is too large.")

        self._socket.settimeout(_remaining(self._deadline))
        count = self._socket.recv_into(buffer)
        self._received += count
        return count
