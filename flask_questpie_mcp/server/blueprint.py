"""The ``mcp`` blueprint: the endpoint and its OAuth metadata."""

from __future__ import annotations

from typing import Any
from urllib.parse import urlsplit

from flask import Blueprint, Response, jsonify

from ..auth.oauth_discovery import metadata, metadata_paths
from ..errors import ConfigurationError, ToolError
from .flask_request import endpoint_view, error_view
from .state import Endpoint


def create_blueprint(endpoint: Endpoint) -> Blueprint:
    settings = endpoint.settings
    blueprint = Blueprint("mcp", __name__, cli_group=None)
    placement = rule_placement(endpoint)
    blueprint.add_url_rule(
        settings.url_path,
        "endpoint",
        endpoint_view,
        methods=["GET", "POST", "DELETE"],
        strict_slashes=False,
        **placement,
    )
    blueprint.register_error_handler(ToolError, error_view)

    def describe() -> Response:
        response = jsonify(metadata(settings, endpoint.catalog.scopes()))
        # It is public, and a client in a browser reads it before it has any token.
        response.access_control_allow_origin = "*"
        response.headers["Access-Control-Allow-Headers"] = "*"
        return response

    if settings.issuer and settings.http:
        for path in metadata_paths(settings):
            blueprint.add_url_rule(path, "metadata", describe, **placement)

    return blueprint


def rule_placement(endpoint: Endpoint) -> dict[str, Any]:
    """The options that put a rule on the public host, if the app routes by host."""
    app, host = endpoint.app, urlsplit(endpoint.settings.public_url or "").netloc

    if app.url_map.host_matching:
        if not host:
            raise ConfigurationError(
                "An app with 'host_matching' needs MCP_PUBLIC_URL, to say on which host"
                " the endpoint is."
            )

        return {"host": host.lower()}

    domain = f".{app.config['SERVER_NAME']}"

    if app.subdomain_matching and host.endswith(domain):
        return {"subdomain": host.removesuffix(domain)}

    return {}
