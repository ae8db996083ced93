"""Convert a view's response to text, an image or an embedded resource."""

from __future__ import annotations

from base64 import b64encode
from contextlib import suppress
from email.message import EmailMessage
from urllib.parse import quote

from flask import Response
from werkzeug.http import parse_options_header

from ..operation import Result
from ..tool_results import text_block

#: The types that models can look at. A host may fail a whole turn on any other.
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_TEXT_SUBTYPES = (
    "json",
    "xml",
    "yaml",
    "x-yaml",
    "toml",
    "x-ndjson",
    "javascript",
    "sql",
)


def is_page(response: Response) -> bool:
    """Return whether this is HTML for the browser to show, and not a download."""
    headers = response.headers
    return response.mimetype == "text/html" and "Content-Disposition" not in headers


def _charset(response: Response) -> str:
    """Return the first charset. ``send_file`` adds UTF-8 after the app's own."""
    header = EmailMessage()
    header["Content-Type"] = response.content_type
    return header.get_content_charset("utf-8")


def render_file(response: Response) -> Result:
    if "X-Sendfile" in response.headers or "X-Accel-Redirect" in response.headers:
        raise RuntimeError(
            "The view leaves the file for the web server to send, so result='file' has"
            " nothing to read."
        )

    content, kind = response.get_data(), response.mimetype or "application/octet-stream"

    if response.content_encoding:  # As 'send_file' gives a name that ends in .csv.gz.
        kind = f"application/{response.content_encoding}"

    if kind.startswith("text/") or kind.split("/")[-1].split("+")[-1] in _TEXT_SUBTYPES:
        with suppress(UnicodeError, LookupError):
            text = content.decode(_charset(response))
            return {"content": [text_block(text.removeprefix("\ufeff"))]}

    encoded = b64encode(content).decode()

    if kind in _IMAGES:
        return {"content": [{"type": "image", "data": encoded, "mimeType": kind}]}

    options = parse_options_header(response.headers.get("Content-Disposition"))[1]
    uri = f"attachment:///{quote(options.get('filename', 'file'), safe='')}"
    resource = {"uri": uri, "mimeType": kind, "blob": encoded}
    return {"content": [{"type": "resource", "resource": resource}]}
