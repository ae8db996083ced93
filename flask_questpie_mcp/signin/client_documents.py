"""Clients whose id is the URL of a client ID metadata document."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from urllib.parse import unquote

import msgspec
import sqlalchemy as sa

from ..errors import ConfigurationError, logger
from ..server.state import Endpoint
from ..settings import Settings
from ..store.rates import Rate
from ..tables.definitions import clients, digest, now
from .clients import (
    UNUSED_LIFETIME,
    InvalidMetadata,
    OAuthClient,
    add_client,
    clean_name,
    is_document_url,
    parse_metadata,
    publisher_of,
    stored_client,
)
from .transactions import begin

#: HTTPS and a path, with no user, port, query or fragment.
_URL = re.compile(
    r"https://(?:[A-Za-z0-9-]{1,63}\.)+[A-Za-z][A-Za-z0-9-]{0,62}"
    r"(?P<path>/[\w.~:/@!$&'()*+,;=%-]+)",
    re.A,
)
_MAX_URL_LENGTH = 2048
_MIN_CACHE_SECONDS, _DEFAULT_CACHE_SECONDS, _MAX_CACHE_SECONDS = 300, 3600, 86_400
_USER_RATES, _HOST_RATES = [Rate(10, 60)], [Rate(60, 60)]
_MAX_FETCHES = 4


class DocumentUnavailable(Exception):
    """A document can't be fetched right now. The client may still be valid."""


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
        logger.warning("The client document %s can't be fetched: %s", client_id, error)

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
    from .document_fetcher import FetchError, fetch_document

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
    except FetchError as error:
        raise DocumentUnavailable(str(error)) from error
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
