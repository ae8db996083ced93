"""The views that clients call. They read no cookie, so any origin may call them."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from math import ceil
from typing import Any

from flask import Response, current_app, jsonify, request
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge

from ..auth.oauth_discovery import advertised_scopes
from ..errors import ToolError, logger, new_correlation_id
from ..server.state import Endpoint, endpoint_of
from ..store.rates import Rate
from .clients import (
    AUTH_METHODS,
    GRANT_TYPES,
    InvalidMetadata,
    parse_metadata,
    register_client,
)
from .urls import OPENID_METADATA, public_url

#: For each address. A hosted client registers for all of its users from a few.
REGISTRATION_RATES = [Rate(60, 60), Rate(600, 3600)]


def _endpoint(view: Callable[[Endpoint], Response]) -> Callable[[], Response]:
    @wraps(view)
    def wrapper() -> Response:
        try:
            if request.method == "OPTIONS":
                response = Response(status=204)
            else:
                response = view(endpoint_of(current_app))
        except RequestEntityTooLarge:
            response = _error(413, "invalid_request", "The request is too large.")
        except HTTPException:
            raise
        except Exception as error:
            response = _unexpected_error(error)

        response.headers["Cache-Control"] = "no-store"
        response.headers["Access-Control-Allow-Origin"] = "*"
        # The wildcard doesn't cover this header.
        response.headers["Access-Control-Allow-Headers"] = "Authorization, *"
        return response

    # Flask would answer a preflight itself, without these headers.
    wrapper.provide_automatic_options = False  # type: ignore[attr-defined]
    wrapper.required_methods = {"OPTIONS"}  # type: ignore[attr-defined]
    return wrapper


@_endpoint
def server_metadata(endpoint: Endpoint) -> Response:
    settings = endpoint.settings
    document: dict[str, Any] = {
        "issuer": settings.issuer,
        "authorization_endpoint": public_url(settings, "authorize"),
        "token_endpoint": public_url(settings, "token"),
        "registration_endpoint": public_url(settings, "register"),
        "revocation_endpoint": public_url(settings, "revoke"),
        "response_types_supported": ["code"],
        "response_modes_supported": ["query"],
        "grant_types_supported": GRANT_TYPES,
        "code_challenge_methods_supported": ["S256"],
        "token_endpoint_auth_methods_supported": AUTH_METHODS,
        "revocation_endpoint_auth_methods_supported": AUTH_METHODS,
        "authorization_response_iss_parameter_supported": True,
        "client_id_metadata_document_supported": settings.client_documents is not None,
    }

    if scopes := advertised_scopes(endpoint.catalog.scopes()):
        document["scopes_supported"] = scopes

    if request.path == OPENID_METADATA:  # Clients require these members there.
        document["jwks_uri"] = public_url(settings, "keys")
        document["subject_types_supported"] = ["public"]
        document["id_token_signing_alg_values_supported"] = []

    return jsonify(document)


@_endpoint
def keys(endpoint: Endpoint) -> Response:
    """Return an empty key set. Tokens are opaque, so nothing is signed."""
    return jsonify(keys=[])


@_endpoint
def register(endpoint: Endpoint) -> Response:
    bucket = f"sign-in:registrations:{request.remote_addr}"

    if (seconds := endpoint.store.throttle(bucket, REGISTRATION_RATES)) is not None:
        response = _error(429, "temporarily_unavailable", "Too many registrations.")
        response.headers["Retry-After"] = str(ceil(seconds))
        return response

    try:
        response = jsonify(
            register_client(endpoint, parse_metadata(request.get_data()))
        )
    except InvalidMetadata as error:
        return _error(400, error.error, str(error))

    response.status_code = 201
    return response


@_endpoint
def token(endpoint: Endpoint) -> Response:
    from .authorization_server import token_response

    return token_response(endpoint)


@_endpoint
def revoke(endpoint: Endpoint) -> Response:
    from .authorization_server import revocation_response

    return revocation_response(endpoint)


def _unexpected_error(error: Exception) -> Response:
    """Return an OAuth error, since a client can't read the app's error page."""
    if isinstance(error, ToolError) and error.code == "busy":
        return _error(503, "temporarily_unavailable", error.message)

    id = new_correlation_id()
    logger.error("%s failed (correlation id %s).", request.endpoint, id, exc_info=error)
    return _error(500, "server_error", f"The server failed (correlation id {id}).")


def _error(status: int, error: str, description: str) -> Response:
    response = jsonify(error=error, error_description=description)
    response.status_code = status
    return response
