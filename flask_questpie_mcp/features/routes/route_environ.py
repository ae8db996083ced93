"""Build the WSGI environ of a route tool's request from the MCP request's."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from io import BytesIO
from typing import Any
from urllib.parse import quote, urlencode

from flask import Flask, request
from werkzeug.routing import Rule

#: Keys about the MCP request itself or its handling. Caching, range and compression
#: headers are dropped too, because the response must be complete and uncompressed.
_NOT_FORWARDED = (
    "questpie_mcp.",
    "flask.",
    "werkzeug.request",
    "werkzeug.debug.",
    "werkzeug.socket",
    "gunicorn.socket",
    "wsgi.file_wrapper",
    "wsgi.input_terminated",
    "CONTENT_",
    "HTTP_CONTENT_",
    "HTTP_TRANSFER_ENCODING",
    "HTTP_EXPECT",
    "HTTP_UPGRADE",
    "HTTP_ACCEPT_ENCODING",
    "HTTP_IF_",
    "HTTP_RANGE",
    "HTTP_MCP_",
    "HTTP_X_HTTP_METHOD",
)

JSON = "application/json"
FORM = "application/x-www-form-urlencoded"
PREFER_JSON = f"{JSON}, */*;q=0.1"
PREFER_HTML = "text/html, */*;q=0.1"

#: The environ's key for the ``FormWatch`` of a request that has one.
FORM_KEY = "questpie_mcp.form"


@dataclass(frozen=True)
class RouteRequest:
    #: The rule that the path must match.
    rule: Rule
    method: str
    domain: str
    path: str
    query: str
    #: The type and the bytes of the body.
    content: tuple[str, bytes] | None = None
    accept: str = PREFER_JSON
    #: Values as they were set, which replace the caller's cookies of those names.
    cookies: Mapping[str, str] = field(default_factory=dict)
    #: How much of a 2xx response to read, if it is to be the result as it is.
    max_file_bytes: int | None = None


def inner_environ(app: Flask, sent: RouteRequest) -> dict[str, Any]:
    domain, path, query, content = sent.domain, sent.path, sent.query, sent.content
    environ = request.environ.copy()  # Of the same class: a saved one checks reads.

    for key in request.environ:
        if key.startswith(_NOT_FORWARDED):
            del environ[key]

    body = b"" if content is None else content[1]
    uri = quote(request.root_path + path) + (f"?{query}" if query else "")
    environ.update(
        {
            "REQUEST_METHOD": sent.method,
            # WSGI carries the path decoded, as Latin-1.
            "PATH_INFO": path.encode().decode("latin-1"),
            "QUERY_STRING": query,
            "RAW_URI": uri,
            "REQUEST_URI": uri,
            "HTTP_ACCEPT": sent.accept,
            "CONTENT_LENGTH": str(len(body)),
            "wsgi.input": BytesIO(body),
        }
    )

    if content is not None:
        environ["CONTENT_TYPE"] = content[0]

    if sent.cookies:
        own = (each.strip() for each in environ.get("HTTP_COOKIE", "").split(";"))
        cookies = dict(each.partition("=")[::2] for each in own if each)
        pairs = (cookies | dict(sent.cookies)).items()
        environ["HTTP_COOKIE"] = "; ".join(map("=".join, pairs))

    if app.url_map.host_matching:
        environ["HTTP_HOST"] = domain
    elif app.subdomain_matching and (server := app.config["SERVER_NAME"]):
        environ["HTTP_HOST"] = f"{domain}.{server}" if domain else server

    return environ


def url_encoded(values: Mapping[str, Any]) -> str:
    """Encode a query string or a form. Lists repeat their key; non-text is JSON."""
    pairs = [
        (key, item if isinstance(item, str) else json.dumps(item))
        for key, value in values.items()
        for item in (value if isinstance(value, list) else [value])
        if item is not None
    ]
    return urlencode(pairs, errors="replace")
