"""Builds the WSGI environ of a route tool's request from the MCP request's."""

from __future__ import annotations

import json
from collections.abc import Mapping
from io import BytesIO
from typing import Any
from urllib.parse import quote, urlencode

from flask import Flask, request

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


def inner_environ(
    app: Flask,
    method: str,
    domain: str,
    path: str,
    query: str,
    content: tuple[str, str] | None,
) -> dict[str, Any]:
    """:param content: The type and the text of the body."""
    environ = {
        key: value
        for key, value in request.environ.items()
        if not key.startswith(_NOT_FORWARDED)
    }
    body = b"" if content is None else content[1].encode()
    uri = quote(request.root_path + path) + (f"?{query}" if query else "")
    environ.update(
        {
            "REQUEST_METHOD": method,
            # WSGI carries the path decoded, as Latin-1.
            "PATH_INFO": path.encode().decode("latin-1"),
            "QUERY_STRING": query,
            "RAW_URI": uri,
            "REQUEST_URI": uri,
            "HTTP_ACCEPT": f"{JSON}, */*;q=0.1",
            "CONTENT_LENGTH": str(len(body)),
            "wsgi.input": BytesIO(body),
        }
    )

    if content is not None:
        environ["CONTENT_TYPE"] = content[0]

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
