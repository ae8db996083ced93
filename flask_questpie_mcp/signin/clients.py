"""OAuth clients: their metadata, and dynamic registration (RFC 7591)."""

from __future__ import annotations

import secrets
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import msgspec
import sqlalchemy as sa

from ..server.state import Endpoint
from ..tables.definitions import DAY, VERSION, clients, digest, now
from . import redirect_uris
from .transactions import begin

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

    if not 1 <= len(uris) <= _MAX_REDIRECT_URIS or not all(
        map(redirect_uris.is_allowed, uris)
    ):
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
