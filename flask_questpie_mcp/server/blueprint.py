"""The ``mcp`` blueprint: where the app's own request handling meets a visit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from flask import (
    Blueprint,
    Flask,
    Request,
    Response,
    abort,
    got_request_exception,
    jsonify,
    request,
    request_started,
)

from ..auth.challenge import metadata, metadata_paths
from ..errors import ConfigurationError, ToolError, logger
from .flask_request import VISIT_KEY, Visit
from .state import State

#: Every request of the app asks, and each use of the proxy costs four calls.
_current_request: Callable[[], Request] = request._get_current_object  # type: ignore[attr-defined]


def register_blueprint(state: State) -> None:
    app, settings = state.app, state.settings
    blueprint = Blueprint("mcp", __name__, cli_group=None)
    placement = _placement(app, urlsplit(settings.public_url or "").netloc)
    blueprint.add_url_rule(
        settings.url_path,
        "endpoint",
        _serve,
        methods=["GET", "POST", "DELETE"],
        strict_slashes=False,
        **placement,
    )
    blueprint.register_error_handler(ToolError, _refuse)

    def describe() -> Response:
        response = jsonify(metadata(settings, state.runtime.catalog.scopes()))
        # It is public, and a client in a browser reads it before it has any token.
        response.access_control_allow_origin = "*"
        response.headers["Access-Control-Allow-Headers"] = "*"
        return response

    if settings.oauth_issuer and settings.http:
        for path in metadata_paths(settings):
            blueprint.add_url_rule(path, "metadata", describe, **placement)

    app.register_blueprint(blueprint)
    request_started.connect(_begin, app)
    got_request_exception.connect(_note_crash, app)


def _placement(app: Flask, host: str) -> dict[str, Any]:
    """The options that put a rule on the public host, if the app routes by host."""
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


def _visit() -> Visit | None:
    visit: Visit | None = request.environ.get(VISIT_KEY)
    return visit


def _begin(app: Flask, **extra: Any) -> None:
    current = _current_request()

    if visit := current.environ.get(VISIT_KEY):
        visit.begin(current)


def _note_crash(app: Flask, exception: BaseException, **extra: Any) -> None:
    if visit := _visit():
        visit.crash = exception


def _serve() -> Response:
    current = _current_request()
    visit: Visit | None = current.environ.get(VISIT_KEY)

    if visit is None:
        logger.error(
            "A request reached the MCP view without its deadline and limits, and was"
            " refused. Apply middleware that changes the path after 'QuestpieMCP(app)'."
        )
        abort(404)

    return visit.serve(current)


def _refuse(error: ToolError) -> Response:
    visit = _visit()

    if visit is None:
        raise error

    return visit.refuse(error)
