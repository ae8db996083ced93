"""Adds sign-in's pages, endpoints and token verifier to an app."""

from __future__ import annotations

from importlib.metadata import PackageNotFoundError, version
from typing import Any

from flask import Blueprint, abort, request, request_finished

from ..errors import ConfigurationError
from ..server.blueprint import rule_placement
from ..server.state import Endpoint
from . import connections_page, consent, endpoints, pages
from .client_documents import check_pinned_documents
from .urls import check_public_host, metadata_paths, rule_path
from .users import watch_users
from .verifier import token_verifier

#: Room for every scope of a large catalog.
_MAX_BODY_BYTES = 65_536
_MIN_AUTHLIB = (1, 10)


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
    pages_blueprint = Blueprint(
        pages.BLUEPRINT, __name__, template_folder="templates", cli_group=None
    )
    own_views = set()

    def add(blueprint: Blueprint, path: str, view: Any, *methods: str) -> None:
        own_views.add(f"{blueprint.name}.{view.__name__}")
        # A redirect that adds or removes a slash would turn a POST into a GET.
        blueprint.add_url_rule(
            path, None, view, methods=methods, strict_slashes=False, **placement
        )

    def path(name: str) -> str:
        return rule_path(settings, name)

    for each in metadata_paths(settings):
        add(mcp_blueprint, each, endpoints.server_metadata, "GET")

    if settings.path_prefix:
        add(mcp_blueprint, path("keys"), endpoints.keys, "GET")

    add(mcp_blueprint, path("register"), endpoints.register, "POST")
    add(mcp_blueprint, path("token"), endpoints.token, "POST")
    add(mcp_blueprint, path("revoke"), endpoints.revoke, "POST")
    add(mcp_blueprint, path("stylesheet"), pages.stylesheet, "GET")
    add(pages_blueprint, path("authorize"), consent.authorize, "GET", "POST")
    add(pages_blueprint, f"{path('resume')}/<key>", consent.resume, "GET")
    add(
        pages_blueprint,
        path("connections"),
        connections_page.connections,
        "GET",
        "POST",
    )

    def before_hooks(endpoint: str | None, values: Any) -> None:
        if endpoint not in own_views:
            return

        request.max_content_length = _MAX_BODY_BYTES

        # The endpoints read no cookie, and the pages check a token of their own.
        if csrf := app.extensions.get("csrf"):
            csrf.exempt(mcp_blueprint)
            csrf.exempt(pages_blueprint)

    def require_public_host() -> None:
        if request.endpoint in own_views and not check_public_host(settings):
            abort(404, f"Sign-in is available only at {settings.issuer}.")

    for blueprint in (mcp_blueprint, pages_blueprint):
        blueprint.url_value_preprocessor(before_hooks)
        blueprint.before_request(require_public_host)

    app.register_blueprint(pages_blueprint)
    # Sent after the app's 'after_request' functions, which may replace headers.
    request_finished.connect(pages.protect_response, app)


def _check_requirements(endpoint: Endpoint) -> None:
    try:
        installed = tuple(map(int, version("authlib").split(".")[:2]))
    except PackageNotFoundError:
        installed = ()

    if installed < _MIN_AUTHLIB:
        raise ConfigurationError(
            "MCP_SIGN_IN needs Python 3.11 and an extra. Run:"
            " pip install 'flask-questpie-mcp[oauth]'"
        )

    if not endpoint.app.secret_key:
        raise ConfigurationError(
            "MCP_SIGN_IN needs SECRET_KEY, to protect its forms. Set it before"
            " 'QuestpieMCP(app)' or 'mcp.init_app(app)'."
        )

    check_pinned_documents(endpoint.settings)
