"""Take a call through the Flask app as one whole request, on any transport.

Start at :func:`run_flask_request`. The hooks, the view and the teardown all run in the
worker. So the app's hooks can refuse a call, and whatever they set up is there for its
handler.

A caller with credentials, such as a token, is identified before the hooks, and no
session cookie counts or is set. Any other is found after them, by the app's own login.
The hooks run even if authentication fails, because the app's ``after_request``
functions may rely on its ``before_request`` ones. They can't override the refusal.

The ``mcp`` blueprint has the endpoint and its OAuth metadata. :func:`view_context` lets
the app's ordinary views use the same collections and rules.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from io import BytesIO
from typing import Any
from urllib.parse import urlsplit

from flask import Blueprint, Flask, Request, Response, abort, jsonify
from sqlalchemy.exc import SQLAlchemyError
from werkzeug.exceptions import HTTPException

from ..auth.callers import (
    Callers,
    Unauthenticated,
    current_context,
    metadata,
    metadata_paths,
    sign_in_scopes,
)
from ..auth.tenants import NO_TENANT_KEY, here, hide_tenant_variable, url_tenant
from ..compat import current_request
from ..context import Context, Identity
from ..db.transaction import Guard
from ..errors import DEFAULT_TEXTS, ConfigurationError, ToolError, failure, logger
from ..operation import MemberDenied
from ..protocol.errors import INTERNAL_ERROR, INVALID_REQUEST, RPCError
from ..protocol.messages import Reply, error_reply
from ..subrequest import Environ, StartResponse, Subrequest, UnsavedSession
from .call import Call, Denied, Handler, Outcome, Unknown
from .endpoint import Endpoint

_KEY = "questpie_mcp.call"


@dataclass(slots=True)
class _Visit:
    """One request of a call. The environ carries it to the view, and back."""

    call: Call
    handler: Handler
    #: The environ before any middleware or hook changed it.
    environ: Environ
    #: The authentication error to report after the hooks have run.
    auth_error: Exception | None = None
    #: What the view answered, if it was reached.
    outcome: Outcome | None = None


def run_flask_request(
    call: Call, environ: Environ, handler: Handler | None = None
) -> Outcome:
    """Make the request that runs :func:`endpoint_view`, and return its outcome.

    :param handler: What the view runs in place of the call's own handler.
    """
    endpoint, data = call.endpoint, call.message.data

    # Beside a bearer token, no session cookie counts, or is set.
    if "HTTP_COOKIE" in environ and call.client.has_credentials and call.client.header:
        environ = {key: environ[key] for key in environ if key != "HTTP_COOKIE"}

    visit = _Visit(call, handler or call.handler, environ)
    environ = environ | {
        _KEY: visit,
        "wsgi.input": BytesIO(data),
        "CONTENT_LENGTH": str(len(data)),
    }
    environ.pop("HTTP_TRANSFER_ENCODING", None)
    request = Subrequest(_authenticate)

    try:
        with Guard(call.signal) as call.guard:
            request.send(endpoint.app, endpoint.wsgi_app, environ)
    finally:
        if not endpoint.settings.inline:
            endpoint.database.release()

    if call.runs_again:
        call.runs_again, call.before_commit = False, []
        return run_flask_request(call, visit.environ, handler)

    return _read_response(visit, request)


def entry_environ() -> Environ:
    """Return the current call's environ, before any middleware or hook changed it."""
    visit: _Visit = current_request().environ[_KEY]
    return visit.environ


def _authenticate(request: Request) -> None:
    """Identify a caller who has credentials. Runs before the app's hooks."""
    visit: _Visit = request.environ[_KEY]
    call = visit.call

    if not call.client.has_credentials:
        return

    UnsavedSession.install()

    try:
        _read_url_tenant(call, request)
        identity = call.guard.run_strict(call.client.authenticate, call)
    except Exception as error:
        # The hooks still run, anonymously, because the app's 'after_request' functions
        # may rely on its 'before_request' ones.
        visit.auth_error = _cause(call, error)
        identity = call.endpoint.callers.anonymous()

    set_caller(call, identity, request)


def _authenticate_by_login(call: Call, request: Request) -> Exception | None:
    """After the app's hooks, identify a caller without credentials, or say why not."""
    try:
        _read_url_tenant(call, request)
        identity = call.guard.run_strict(Callers.from_request, call.endpoint.callers)
    except Exception as error:
        return _cause(call, error)

    if identity.principal is None and not call.endpoint.settings.allow_anonymous:
        return _sign_in_error(call)

    set_caller(call, identity, request)
    return None


def _read_url_tenant(call: Call, request: Request) -> None:
    if not (settings := call.endpoint.settings).has_tenant:
        return

    call.url_tenant = url_tenant(settings)

    if call.url_tenant is None and NO_TENANT_KEY not in request.environ:
        text = f"This URL names no organisation. Use {settings.public_url}."
        raise RPCError(INVALID_REQUEST, text, "not_found", status=404)


def endpoint_view() -> Response:
    request = current_request()
    visit: _Visit | None = request.environ.get(_KEY)

    if visit is None:
        logger.error(
            "A request reached the MCP view without its deadline and limits, and was"
            " refused. Apply middleware that changes the path after 'QuestpieMCP(app)'."
        )
        abort(404)

    call = visit.call

    if not call.client.has_credentials:
        visit.auth_error = _authenticate_by_login(call, request)

    if (auth_error := visit.auth_error) is not None:
        # The app's error handlers see a loader's crash too, but can't replace the
        # reply.
        if not _is_crash(auth_error):
            visit.auth_error = None

        raise auth_error

    try:
        call.signal.check()
        return _make_response(visit, call.guard.run_strict(visit.handler, call))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # Even 'sys.exit()' fails only its own call.
        return _make_response(visit, _fail(call, error))


def error_view(error: ToolError) -> Response:
    """Handle a ``ToolError`` from authentication or from one of the app's hooks."""
    visit: _Visit | None = current_request().environ.get(_KEY)

    if visit is None:
        raise error

    return _make_response(visit, visit.call.fail(error))


def _sign_in_error(call: Call) -> Unauthenticated:
    scopes = call.endpoint.catalog.scopes() if call.endpoint.settings.issuer else ()
    return Unauthenticated(scopes=sign_in_scopes(scopes))


def _cause(call: Call, error: Exception) -> Exception:
    """A loader whose query was interrupted has timed out, not crashed."""
    if isinstance(error, SQLAlchemyError):
        try:
            call.signal.check()
        except ToolError as stopped:
            return stopped

    return error


def _is_crash(error: Exception) -> bool:
    if isinstance(error, HTTPException):
        return error.code == 500

    return not isinstance(error, ToolError) or error.code == "internal"


def _auth_error_reply(call: Call, error: Exception) -> Reply:
    reply = _fail(call, error)

    if reply.code != "internal" or call.transport != "http":
        return reply

    # A 200 would tell the client that it is signed in, and a 401 to drop its token.
    public = RPCError(INTERNAL_ERROR, "", "internal", status=500)
    return error_reply(
        public, call.message, call.endpoint.settings, call.correlation_id
    )


def set_caller(call: Call, identity: Identity, request: Request) -> None:
    call.identify(identity, call.client.bucket(identity.principal, request))
    call.endpoint.callers.enter(call.context, request.environ)


def _fail(call: Call, error: BaseException) -> Reply:
    """Fail the call. An interrupted query, or the rule that it broke, is a timeout."""
    if isinstance(error, SQLAlchemyError | Denied | MemberDenied | RPCError):
        try:
            call.signal.check()
        except ToolError as stopped:
            error = stopped

    # A host offers to sign in only after a 401.
    if isinstance(error, Unknown | MemberDenied) and call.endpoint.settings.issuer:
        if call.transport == "http" and call.context.principal is None:
            error = _sign_in_error(call)

    return call.fail(error)


class _PlainResponse(Response):
    """Skips Werkzeug's copying and wrapping, about a twentieth of a small request.

    They are needed only if the app's hooks replace the body, change the status, add a
    location or ask to be called on close.
    """

    #: The body that can be sent as it is.
    plain_body: object = None

    def call_on_close(self, func: Callable[[], Any]) -> Callable[[], Any]:
        self.plain_body = None
        return super().call_on_close(func)

    def __call__(
        self, environ: Environ, start_response: StartResponse
    ) -> Iterable[bytes]:
        if self.response is not self.plain_body or self.status_code != 200:
            return super().__call__(environ, start_response)

        headers = self.headers.to_wsgi_list()

        for name, _ in headers:
            if name.lower().endswith("location"):
                return super().__call__(environ, start_response)

        start_response(self.status, headers)
        return self.response  # type: ignore[return-value]


def _make_response(visit: _Visit, outcome: Outcome) -> Response:
    visit.outcome = outcome
    reply = outcome if isinstance(outcome, Reply) else Reply()
    own = visit.call.endpoint.app.response_class
    response = (_PlainResponse if own is Response else own)(
        reply.body, reply.status, reply.headers, content_type="application/json"
    )

    if isinstance(response, _PlainResponse):
        response.plain_body = response.response

    return response


def _read_response(visit: _Visit, request: Subrequest) -> Outcome:
    call, outcome = visit.call, visit.outcome
    status, headers = int(request.status[:3]), request.headers

    if visit.auth_error is not None:  # This overrides what a hook or a handler said.
        return _auth_error_reply(call, visit.auth_error)

    if request.error is not None or status == 500:
        crash = request.error or RuntimeError("The app answered with the status 500.")
        return _fail(call, crash)

    if outcome is None:  # A hook answered in the view's place.
        code = "busy" if status in (429, 503) else "access_denied"
        outcome = call.fail(failure(code))

        if status == 429 and "limiter" in call.endpoint.app.extensions:
            _warn_of_limiter(call.endpoint.app)

            # Flask-Limiter's own page, which would tell a model nothing.
            if dict(headers).get("Content-Type", "").startswith("text/html"):
                return outcome

    if isinstance(outcome, Reply):
        if call.client.has_credentials:
            headers = [each for each in headers if each[0].lower() != "set-cookie"]

        outcome.http_response = (request.status, headers, bytes(request.body))

    return outcome


STATUSES = {
    "access_denied": 403,
    "not_found": 404,
    "conflict": 409,
    "input_too_large": 413,
    "busy": 429,
    "internal": 500,
    "output_too_large": 500,
    "cancelled": 503,
    "timeout": 504,
}


@lru_cache(maxsize=1)  # Once, not for each refused request.
def _warn_of_limiter(app: Flask) -> None:
    logger.warning(
        "Flask-Limiter refused an MCP request. It counts all tools as one view. To"
        " limit each caller instead, set MCP_RATE_LIMIT and call"
        " limiter.exempt(app.blueprints['mcp'])."
    )


def view_context(endpoint: Endpoint) -> Context:
    """Return the running call's context, or else one for the logged-in user."""
    return current_context() or Context(endpoint, endpoint.callers.from_request())


def error_response(error: ToolError) -> tuple[Response, int]:
    """The error handler for a ``ToolError`` that a view doesn't catch."""
    text = DEFAULT_TEXTS["internal"] if error.code == "internal" else error.message
    return jsonify(code=error.code, message=text), STATUSES.get(error.code, 400)


def create_blueprint(endpoint: Endpoint) -> Blueprint:
    settings = endpoint.settings
    blueprint = Blueprint("mcp", __name__, cli_group=None)
    hide_tenant_variable(blueprint, settings)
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
        if (own := here(settings)).has_tenant:
            abort(404)

        response = jsonify(metadata(own, endpoint.catalog.scopes()))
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
