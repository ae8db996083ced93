"""Add sign-in's pages, endpoints and token verifier to an app.

:func:`init_sign_in` lists the URLs. The views here are those that clients call. They
read no cookie, so any origin may call them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from importlib.metadata import PackageNotFoundError, version
from math import ceil
from typing import Any

from flask import (
    Blueprint,
    Response,
    abort,
    current_app,
    jsonify,
    make_response,
    request,
    request_finished,
)
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge

from ..auth.callers import advertised_scopes
from ..auth.tenants import here, hide_tenant_variable
from ..compat import exempt_from_csrf, limit_body
from ..errors import ConfigurationError, ToolError, logger, new_correlation_id
from ..pages import init_pages, stylesheet
from ..server.endpoint import Endpoint, endpoint_of
from ..server.flask_request import rule_placement
from ..store.memory import Rate
from . import consent, pages
from .clients import (
    AUTH_METHODS,
    GRANT_TYPES,
    InvalidMetadata,
    check_pinned_documents,
    parse_metadata,
    register_client,
)
from .connections import watch_users
from .connections_page import connections
from .pages import (
    OPENID_METADATA,
    check_public_host,
    issuer_metadata_paths,
    public_url,
    rule_path,
)
from .tokens import token_verifier

#: Room for every scope of a large catalog.
_MAX_BODY_BYTES = 65_536
_MIN_AUTHLIB = (1, 6)


def init_sign_in(endpoint: Endpoint, mcp_blueprint: Blueprint) -> None:
    """Set up sign-in. Call this before ``mcp_blueprint`` is registered.

    What clients call joins that blueprint, which apps exempt from their login hooks.
    The pages have their own, so that those hooks still guard them.
    """
    _check_requirements(endpoint)
    endpoint.verifiers.append(token_verifier(endpoint))
    watch_users(endpoint)

    if not endpoint.settings.http:
        return

    app, settings = endpoint.app, endpoint.settings
    placement = rule_placement(endpoint)
    pages_blueprint = Blueprint(pages.BLUEPRINT, __name__, cli_group=None)
    own_views = set()

    def add(blueprint: Blueprint, path: str, view: Any, *methods: str) -> None:
        own_views.add(f"{blueprint.name}.{view.__name__}")
        # A redirect that adds or removes a slash would turn a POST into a GET.
        blueprint.add_url_rule(
            path, None, view, methods=methods, strict_slashes=False, **placement
        )

    def path(name: str) -> str:
        return rule_path(settings, name)

    for each in issuer_metadata_paths(settings):
        add(mcp_blueprint, each, server_metadata, "GET")

    if settings.path_prefix:
        add(mcp_blueprint, path("keys"), keys, "GET")

    add(mcp_blueprint, path("register"), register, "POST")
    add(mcp_blueprint, path("token"), token, "POST")
    add(mcp_blueprint, path("revoke"), revoke, "POST")
    add(mcp_blueprint, path("stylesheet"), stylesheet, "GET")
    add(pages_blueprint, f"{path('approvals')}/<id>", approval, "GET", "POST")
    pages_blueprint.context_processor(lambda: {"waiting_approvals": _waiting_approvals})
    add(pages_blueprint, path("authorize"), consent.authorize, "GET", "POST")
    add(pages_blueprint, f"{path('resume')}/<key>", consent.resume, "GET")
    add(pages_blueprint, path("connections"), connections, "GET", "POST")

    def before_hooks(endpoint: str | None, values: Any) -> None:
        if endpoint not in own_views:
            return

        limit_body(_MAX_BODY_BYTES)

        # The endpoints read no cookie, and the pages check a token of their own.
        exempt_from_csrf(app, mcp_blueprint.name, pages_blueprint.name)

    def require_public_host() -> None:
        if request.endpoint in own_views and not check_public_host(settings):
            abort(404, f"Sign-in is available only at {settings.issuer}.")

    hide_tenant_variable(pages_blueprint, settings)

    for blueprint in (mcp_blueprint, pages_blueprint):
        blueprint.url_value_preprocessor(before_hooks)
        blueprint.before_request(require_public_host)

    pages_blueprint.after_app_request(pages.return_after_login)
    init_pages(app)
    app.register_blueprint(pages_blueprint)
    # Sent after the app's 'after_request' functions, which may replace headers.
    request_finished.connect(pages.protect_response, app)


@pages.page
def approval(endpoint: Endpoint, id: str) -> Any:
    if (approvals := endpoint.declared.approvals) is None:
        abort(404)

    return approvals.page(endpoint, id)


def _waiting_approvals() -> list[Any]:
    endpoint = endpoint_of(current_app)
    approvals = endpoint.declared.approvals
    return [] if approvals is None else approvals.waiting(endpoint)


def _check_requirements(endpoint: Endpoint) -> None:
    try:
        installed = tuple(map(int, version("authlib").split(".")[:2]))
    except PackageNotFoundError:
        installed = ()

    if installed < _MIN_AUTHLIB:
        raise ConfigurationError(
            "MCP_SIGN_IN needs Authlib 1.6 or later. Run:"
            " pip install 'flask-questpie-mcp[oauth]'"
        )

    if not endpoint.app.secret_key:
        raise ConfigurationError(
            "MCP_SIGN_IN needs SECRET_KEY, to protect its forms. Set it before"
            " 'QuestpieMCP(app)' or 'mcp.init_app(app)'."
        )

    check_pinned_documents(endpoint.settings)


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
    settings = here(endpoint.settings)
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

    if request.path.endswith(OPENID_METADATA):  # Clients require these members there.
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
        registered = register_client(endpoint, parse_metadata(request.get_data()))
    except InvalidMetadata as error:
        return _error(400, error.error, str(error))

    return make_response(registered, 201)


@_endpoint
def token(endpoint: Endpoint) -> Response:
    from .oauth import token_response

    return token_response(endpoint)


@_endpoint
def revoke(endpoint: Endpoint) -> Response:
    from .oauth import revocation_response

    return revocation_response(endpoint)


def _unexpected_error(error: Exception) -> Response:
    """Return an OAuth error, since a client can't read the app's error page."""
    if isinstance(error, ToolError) and error.code == "busy":
        return _error(503, "temporarily_unavailable", error.message)

    id = new_correlation_id()
    logger.error("%s failed (correlation id %s).", request.endpoint, id, exc_info=error)
    return _error(500, "server_error", f"The server failed (correlation id {id}).")


def _error(status: int, error: str, description: str) -> Response:
    return make_response({"error": error, "error_description": description}, status)
