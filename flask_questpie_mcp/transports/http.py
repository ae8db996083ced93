"""WSGI middleware that serves MCP's Streamable HTTP, and passes other paths on.

:class:`MCPMiddleware` runs on the server's own thread, before any of Flask. It checks
which web page is calling, reads the bounded body, and hands a ``Call`` to the
supervisor. The reply is JSON, or an event stream if something comes before it.

A file link's URL is answered here too, by ``endpoint.files``.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from flask import Flask
from werkzeug.exceptions import HTTPException, NotFound
from werkzeug.wsgi import get_content_length

from ..auth.callers import TenantRefused, Unauthenticated
from ..compat import gunicorn_worker, server_threads
from ..concurrency import in_greenlet
from ..config import LOOPBACK_HOSTS, MAX_MESSAGE_BYTES, TENANT, Settings, origin_of
from ..context import Identity, Principal
from ..db.drivers import check_process
from ..errors import ToolError
from ..protocol.errors import INTERNAL_ERROR, INVALID_REQUEST, RPCError
from ..protocol.messages import Message, Reply, error_reply, parse_message, too_large
from ..protocol.revisions import HTTP_VERSIONS, SESSION_HEADER
from ..server.call import Call, Client, Handler, Outcome
from ..server.endpoint import FEATURES, Endpoint, StreamLimits
from ..server.flask_request import run_flask_request
from ..server.methods import dispatch, end_session, open_session_stream
from ..server.supervisor import drain, supervise
from ..subrequest import Environ, Headers, StartResponse
from .streaming import (
    SMALL_REPLY_BYTES,
    STREAM_HEADERS,
    discard_body_after,
    event_stream,
    is_disconnected,
    large_reply,
)

#: The environ key under which the test client puts a ``TestCaller``.
TEST_CALLER_KEY = "questpie_mcp.test_caller"

_HANDLERS: dict[str, Handler] = {"GET": open_session_stream, "DELETE": end_session}
_ALLOW = [("Allow", "GET, POST, DELETE, OPTIONS")]
_MAX_PROXIES = 4
_WITHOUT_STORE = FEATURES - {"subscriptions"}


@dataclass(frozen=True)
class TestCaller:
    """The test client's caller. No header can produce one, so it can't be forged."""

    principal: Principal | None


class MCPMiddleware:
    """Has the attributes of the middleware that it wraps, which the app may use."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        path = endpoint.settings.url_path.rstrip("/")
        pattern = re.escape(path).replace(TENANT, "[^/]+")
        self._is_own_path = re.compile(f"{pattern}/?").fullmatch

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_endpoint").wsgi_app, name)

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_") and hasattr(self._endpoint.wsgi_app, name):
            setattr(self._endpoint.wsgi_app, name, value)
        else:
            super().__setattr__(name, value)

    def __call__(
        self, environ: Environ, start_response: StartResponse
    ) -> Iterable[bytes]:
        endpoint = self._endpoint
        check_process()

        if not self._is_own_path(environ.get("PATH_INFO", "")) or not _is_endpoint_host(
            endpoint.app, environ
        ):
            if endpoint.files and (
                link := endpoint.files.serve(environ, start_response)
            ):
                return link

            return endpoint.wsgi_app(environ, start_response)

        settings, method = endpoint.settings, environ["REQUEST_METHOD"]

        if not (settings.http or isinstance(environ.get(TEST_CALLER_KEY), TestCaller)):
            return NotFound()(environ, start_response)

        try:
            if "HTTP_ORIGIN" in environ:
                start_response = check_origin(environ, start_response, settings)

            if method == "OPTIONS":
                return _send(Reply(status=204, headers=_ALLOW), start_response)

            body = None if method in _HANDLERS else _read_body(environ)
        except RPCError as error:
            chunks = _send(error_reply(error, Message(), settings), start_response)

            if method == "HEAD":
                return []

            return (
                discard_body_after(chunks, environ) if error.status == 413 else chunks
            )

        client = HTTPClient(endpoint, environ)
        message = parse_message(body, settings.max_value_nodes, client.header)
        handler = dispatch if message.error else _HANDLERS.get(method, dispatch)
        return _respond(Call(client, message, handler), environ, start_response)


class HTTPClient(Client):
    """The sender of one HTTP request."""

    transport = "http"
    versions = HTTP_VERSIONS
    _principal: Principal | None = None

    def __init__(self, endpoint: Endpoint, environ: Environ) -> None:
        self.endpoint = endpoint
        self.signer = endpoint.signer
        self.header = partial(_get_header, environ)
        self.can_stream = "text/event-stream" in environ.get("HTTP_ACCEPT", "").lower()
        self.can_wait = bool(environ.get("wsgi.multithread")) or in_greenlet()
        self._threads = server_threads(environ) if self.can_wait else None
        self.thread_limits = endpoint.thread_limits(self._threads)
        self.shares_store = endpoint.settings.storage_uri is not None
        self.features = FEATURES if self.shares_store else _WITHOUT_STORE
        self._environ = environ

        if isinstance(caller := environ.get(TEST_CALLER_KEY), TestCaller):
            self._principal = caller.principal

        scheme, *token = environ.get("HTTP_AUTHORIZATION", "").split(None, 1) or [""]
        self._token = "".join(token).strip()
        self.has_credentials = self._principal is not None or (
            scheme.lower() == "bearer" and endpoint.callers.checks_tokens
        )

    def run(self, call: Call) -> Outcome:
        return run_flask_request(call, self._environ)

    def authenticate(self, call: Call) -> Identity:
        if self._principal is not None:
            return call.endpoint.callers.from_principal(self._principal)

        try:
            return call.endpoint.callers.from_token(self._token)
        except TenantRefused as error:
            error.bad_token = True
            raise
        except ToolError as error:
            if error.code in ("internal", "timeout", "cancelled"):
                raise

            if error.code != "busy":
                raise Unauthenticated(bad_token=True) from error

            # The token may be valid, so the client must not discard it.
            raise RPCError(
                INTERNAL_ERROR,
                error.message,
                "busy",
                status=503,
                headers=[("Retry-After", "5")],
            ) from error

    def is_disconnected(self) -> bool:
        return is_disconnected(self._environ)

    def is_retiring(self) -> bool:
        worker = gunicorn_worker()
        return worker is not None and worker.retiring

    def stream_limits(self) -> StreamLimits:
        return StreamLimits.resolve(self.endpoint.settings, self._threads)


def _is_endpoint_host(app: Flask, environ: Environ) -> bool:
    """Whether the request's host has the endpoint, in an app that routes by host."""
    if not (app.url_map.host_matching or app.subdomain_matching):
        return True

    # A ProxyFix that was applied before the extension has not yet replaced the host.
    forwarded = environ.get("HTTP_X_FORWARDED_HOST", "").replace(",", " ").split()

    for override in ({}, *({"HTTP_HOST": host} for host in forwarded[-_MAX_PROXIES:])):
        with suppress(HTTPException):
            adapter = app.create_url_adapter(app.request_class(environ | override))

            if adapter and adapter.match(method="POST")[0] == "mcp.endpoint":
                return True

    return False


def _get_header(environ: Environ, name: str) -> str | None:
    value: str | None = environ.get("HTTP_" + name.upper().replace("-", "_"))
    return value and value.strip(" \t")


def _read_body(environ: Environ) -> bytes:
    if environ["REQUEST_METHOD"] != "POST":
        raise RPCError(
            INVALID_REQUEST, "Send MCP messages with POST.", status=405, headers=_ALLOW
        )

    length = get_content_length(environ)

    if length is None:
        length = MAX_MESSAGE_BYTES + 1 if "wsgi.input_terminated" in environ else 0
    elif length > MAX_MESSAGE_BYTES:
        raise too_large()

    try:
        body: bytes = environ["wsgi.input"].read(length)
    except OSError:
        raise RPCError(INVALID_REQUEST, "The body is cut short.", status=400) from None

    if len(body) > MAX_MESSAGE_BYTES:
        raise too_large()

    # This is also what keeps another site's form from using a visitor's cookie.
    # It comes last, since Granian closes a connection whose body was left unread.
    media_type = environ.get("CONTENT_TYPE", "").partition(";")[0]

    if media_type.strip().lower() != "application/json":
        raise RPCError(
            INVALID_REQUEST, "The Content-Type must be application/json.", status=415
        )

    return body


def _respond(
    call: Call, environ: Environ, start_response: StartResponse
) -> Iterable[bytes]:
    """Send the reply as JSON, or as an event stream if something comes before it."""
    events, body = supervise(call), None
    call.begin_response()

    try:
        try:
            first = next(events)
        except StopIteration as end:
            reply = end.value
        else:
            if call.client.can_stream:
                body = event_stream(call, first, events, environ)
                start_response("200 OK", list(STREAM_HEADERS))
                return body

            reply = drain(events)

        if reply.crash is not None:
            raise reply.crash

        # A client does without the stream after a 405. After any other failure, some
        # drop the server and all of its tools.
        if reply.status == 503 and environ["REQUEST_METHOD"] == "GET":
            reply.status, reply.headers = 405, [("Allow", "POST, DELETE")]

        # A cancelled request gets no response, which only an event stream allows.
        if call.cancelled and call.client.can_stream:
            start_response("200 OK", list(STREAM_HEADERS))
            return []

        chunks = _send(reply, start_response)

        if len(chunks[0]) > SMALL_REPLY_BYTES:
            body = large_reply(call, chunks[0], environ)

        return body or chunks
    finally:
        if body is None:
            call.end_response()


def _send(reply: Reply, start_response: StartResponse) -> list[bytes]:
    if reply.http_response is not None:
        status, headers, body = reply.http_response
    else:
        status, body = f"{reply.status} {HTTPStatus(reply.status).phrase}", reply.body
        headers = [*reply.headers, ("Content-Type", "application/json")]

        if reply.status != 204:
            headers.append(("Content-Length", str(len(body))))

    start_response(status, headers)
    return [body]


_HEADER_NAME = re.compile(r"[A-Za-z0-9_-]+")


def check_origin(
    environ: Environ, start_response: StartResponse, settings: Settings
) -> StartResponse:
    """Raise if the origin isn't allowed. Return ``start_response`` with CORS added."""
    origin, host = environ["HTTP_ORIGIN"].strip(), environ.get("HTTP_HOST", "").strip()
    cors = _cors_headers(origin, host, settings)

    if cors is None:
        raise RPCError(
            INVALID_REQUEST,
            "This origin may not call the server (MCP_ALLOWED_ORIGINS).",
            "access_denied",
            status=403,
        )

    if not cors:
        return start_response

    if environ["REQUEST_METHOD"] == "OPTIONS":
        requested = environ.get("HTTP_ACCESS_CONTROL_REQUEST_HEADERS", "")
        cors += _preflight_headers(requested)

    def start_with_cors(status: str, headers: Headers) -> object:
        # A browser refuses repeated CORS headers, and the app may have set its own.
        others = [h for h in headers if not h[0].lower().startswith("access-control-")]
        return start_response(status, others + cors)

    return start_with_cors


def _cors_headers(origin: str, host: str, settings: Settings) -> Headers | None:
    """Return the CORS headers for an origin, or ``None`` if it isn't allowed.

    An origin that matches ``Host`` proves nothing: under DNS rebinding, both are the
    attacker's. Credentials are never allowed, so other origins must bring a token.
    """
    try:
        origin = origin_of(origin)
        hostnames = {urlsplit(origin).hostname, urlsplit(f"//{host}").hostname}
    except ValueError:
        return None

    if origin in settings.allowed_origins:
        return [
            ("Access-Control-Allow-Origin", origin),
            ("Access-Control-Expose-Headers", f"{SESSION_HEADER}, WWW-Authenticate"),
            ("Vary", "Origin"),
        ]

    # Behind a proxy, the host may not be the public one yet.
    tenant = settings.tenant_in_host(host) or settings.tenant_in_host(
        urlsplit(origin).netloc
    )
    own_url = settings.at(tenant).public_url
    is_own = own_url and origin == origin_of(own_url)
    return [] if is_own or hostnames <= LOOPBACK_HOSTS else None


def _preflight_headers(requested: str) -> Headers:
    # Tools name headers of their own, so no fixed list would do.
    return [
        ("Access-Control-Allow-Methods", "GET, POST, DELETE"),
        ("Access-Control-Allow-Headers", ", ".join(_HEADER_NAME.findall(requested))),
        ("Access-Control-Max-Age", "600"),
    ]
