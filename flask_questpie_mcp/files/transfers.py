"""Answer a link's URL: send its download, take its upload, or show its page.

This runs on the server's thread, outside Flask, so the app's login can't stand in the
way. The call's runs are in a worker. A transfer holds the permits of one call from
start to end, and a client that stalls is dropped, as for any large reply.

A download that fails part-way must not look whole. Its connection is broken off before
the last chunk, or before the last byte of a stated length. HTTP/1.0, which some proxies
speak, shows no such break. So an export also ends in a line that says so, and there a
view's reply is sent only once it is complete.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from http import HTTPStatus
from math import inf
from mimetypes import guess_extension
from pathlib import Path
from tempfile import TemporaryFile
from time import monotonic
from typing import IO, Any
from urllib.parse import quote

import jinja2
from werkzeug.datastructures import Headers
from werkzeug.exceptions import ClientDisconnected, HTTPException
from werkzeug.formparser import MultiPartParser
from werkzeug.http import parse_options_header
from werkzeug.wsgi import get_content_length, get_input_stream

from ..db.tables import audit
from ..errors import ToolError, logger, new_correlation_id
from ..protocol.messages import Message, Reply, error_reply
from ..schema.uploads import FILENAME, MIME_TYPE
from ..server import observability
from ..server.call import public_error
from ..server.endpoint import Endpoint
from ..server.flask_request import STATUSES
from ..server.saved_requests import SavedRequest
from ..server.supervisor import supervise
from ..subrequest import Environ, StartResponse
from ..transports.http import HTTPClient
from ..transports.streaming import (
    CHUNK_BYTES,
    discard_body_after,
    watch_response,
    write_watched,
)
from .links import LinkCall, LinkClient, needs_record, open_link

_HEADERS = [
    ("Cache-Control", "no-store"),
    ("Referrer-Policy", "no-referrer"),
    ("X-Content-Type-Options", "nosniff"),
    ("X-Robots-Tag", "noindex"),
]
#: The headers of a view's reply that are passed on.
_KEPT = {
    *("content-type", "content-length", "content-encoding"),
    *("x-sendfile", "x-accel-redirect"),
}
#: What a browser's form may add to the size of its file.
_FORM_BYTES = 4096
_STATUSES = STATUSES | {"output_too_large": 413}
_UNTYPED = ("application/octet-stream", "application/x-www-form-urlencoded")
_EXPIRED = "This link has expired, or is not valid. Ask for a new one."
_DENIED = "The connection that asked for this link no longer has access."
_BROKEN = "The file did not arrive whole, and nothing was kept. Send it again."


def serve_link(
    endpoint: Endpoint,
    secret: str,
    tenant: str | None,
    environ: Environ,
    start_response: StartResponse,
) -> Iterator[bytes]:
    """:param tenant: The one that the URL names, if any."""
    method = environ["REQUEST_METHOD"]
    request = _Request(endpoint, environ, start_response)

    try:
        with endpoint.app.app_context():
            saved = open_link(endpoint, secret)

        if saved is None or (
            saved.principal and tenant not in (None, saved.principal.tenant)
        ):
            raise ToolError(_EXPIRED, "not_found")
    except Exception as error:
        id = new_correlation_id()
        public = public_error(error, endpoint.settings, "A link", id)
        yield from request.refuse(error_reply(public, Message(), endpoint.settings, id))
        return

    allowed = ["GET", "PUT", "POST"] if "upload" in saved.data else ["GET"]

    if method not in allowed:
        text = f"This link takes only {', '.join(allowed)}."
        yield from request.say(405, text, [("Allow", ", ".join(allowed))])
        return

    with _Transfer(request, saved) as transfer:
        yield from (_upload if "upload" in saved.data else _download)(transfer)


@dataclass(frozen=True)
class _Request:
    """The request that uses a link, and the short answers to it."""

    endpoint: Endpoint
    environ: Environ
    start_response: StartResponse

    def refuse(self, reply: Reply) -> Iterator[bytes]:
        assert reply.failure is not None
        error = reply.failure.get("error")
        text = (
            error["message"] if error else reply.failure["result"]["content"][0]["text"]
        )
        status = _STATUSES.get(reply.code or "", 400)
        text = _DENIED if status == 403 else text
        return self.say(status, text, [("Retry-After", "5")] if status == 429 else [])

    def say(
        self, status: int, text: str, headers: list[tuple[str, str]], **page: Any
    ) -> Iterator[bytes]:
        """Answer a browser with the page, and any other client with the text."""
        kind, nonce = "text/plain", secrets.token_urlsafe()
        own = f"'nonce-{nonce}'"
        policy = f"style-src {own}; script-src {own}; form-action 'self'"

        if "text/html" in self.environ.get("HTTP_ACCEPT", ""):
            page |= {"app_name": self.endpoint.settings.name, "nonce": nonce}
            kind, text = "text/html", _page().render(page, status=status, text=text)

        body = f"{text}\n".encode(errors="replace")
        self.start_response(
            f"{status} {HTTPStatus(status).phrase}",
            [
                ("Content-Type", f"{kind}; charset=utf-8"),
                ("Content-Length", str(len(body))),
                (
                    "Content-Security-Policy",
                    f"default-src 'none'; frame-ancestors 'none'; {policy}",
                ),
                *_HEADERS,
                *headers,
            ],
        )
        chunks = [] if self.environ["REQUEST_METHOD"] == "HEAD" else [body]
        return (
            discard_body_after(chunks, self.environ) if status > 200 else iter(chunks)
        )


@cache
def _page() -> jinja2.Template:
    folder = Path(__file__).parent
    stylesheet = (folder.parent / "pages/sign-in.css").read_text("utf-8")
    source = (folder / "upload.html").read_text("utf-8")
    return jinja2.Environment(autoescape=True).from_string(
        source, {"stylesheet": stylesheet}
    )


class _Transfer(ExitStack):
    """A link's call, which the server's thread takes forward a step at a time."""

    #: Set once the call has ended.
    reply: Reply | None = None

    def __init__(self, request: _Request, saved: SavedRequest) -> None:
        super().__init__()
        client = LinkClient(request.endpoint, saved)
        sender = HTTPClient(request.endpoint, request.environ)
        client.thread_limits = sender.thread_limits
        self.request, self.call = request, LinkCall(client)
        self._events = supervise(self.call)
        self.callback(self.call.spool.close)
        self.call.begin_response()
        self.callback(self.end)
        watching = watch_response(request.environ, self.call.waiting)
        self.response = self.enter_context(watching)

    def advance(self, error: Exception | None = None) -> None:
        """Wait for the call's next step, or end the call with an error."""
        try:
            self._events.throw(error) if error else next(self._events)
        except StopIteration as end:
            self.reply = end.value

    def end(self) -> None:
        """Stop the call unless it has ended, and release what it holds."""
        if self.reply is None:
            self.call.cancel()

        while self.reply is None:
            self.advance()

        self.call.end_response()


def _download(transfer: _Transfer) -> Iterator[bytes]:
    call, spool, request = transfer.call, transfer.call.spool, transfer.request
    is_export = call.tool is not None and call.tool.verb == "export"
    can_break = is_export or request.environ.get("SERVER_PROTOCOL") != "HTTP/1.0"

    while transfer.reply is None and not (len(spool) and can_break):
        transfer.advance()

    if transfer.reply and transfer.reply.code:
        transfer.end()
        yield from request.refuse(transfer.reply)
        return

    headers = _download_headers(spool.headers or Headers(), call.data["name"])

    if transfer.reply:
        headers["Content-Length"] = str(len(spool))

    _record(call, observability.UNFINISHED)
    held_back, outcome = int("Content-Length" in headers), "cancelled"
    request.start_response("200 OK", headers.to_wsgi_list())

    try:
        while True:
            while data := spool.read(min(CHUNK_BYTES, len(spool) - held_back)):
                yield from write_watched(transfer.response, data)

            if transfer.reply:
                break

            transfer.advance()

        outcome, last = transfer.reply.code or "ok", spool.read(held_back)
    finally:
        transfer.end()

        with suppress(Exception):  # The record stays unfinished.
            _record(call, outcome)

    if outcome == "ok":
        yield from write_watched(transfer.response, last)
        return

    text = f"The download failed ({outcome}, correlation id {call.correlation_id})."
    logger.warning("%s", text)

    if is_export:
        note = f"INCOMPLETE FILE. {text} Ask for a new link.\r\n"
        yield from write_watched(transfer.response, note.encode())

    raise ConnectionAbortedError(text)


def _download_headers(own: Headers, default_name: str) -> Headers:
    headers = Headers([*(each for each in own if each[0].lower() in _KEPT), *_HEADERS])
    options = parse_options_header(own.get("Content-Disposition"))[1]
    extension = guess_extension(parse_options_header(own.get("Content-Type"))[0])
    name = options.get("filename") or default_name + (extension or "")
    is_plain = name.isascii() and name.isprintable()
    names = (
        {"filename": name} if is_plain else {"filename*": f"UTF-8''{quote(name, '')}"}
    )
    headers.set("Content-Disposition", "attachment", **names)
    headers["Content-Security-Policy"] = "sandbox"
    return headers


def _record(call: LinkCall, outcome: str) -> None:
    if needs_record(call):
        endpoint, call.audit_id = call.endpoint, call.audit_id or secrets.token_hex(16)
        # The last run may have found no caller.
        call.principal = call.client.saved.principal

        with (
            endpoint.app.app_context(),
            endpoint.tables.begin_apart(audit) as connection,
        ):
            observability.record_now(call, connection, outcome)


def _upload(transfer: _Transfer) -> Iterator[bytes]:
    call, request = transfer.call, transfer.request
    method = request.environ["REQUEST_METHOD"]
    limit = call.endpoint.settings.max_upload_bytes
    has_length = request.environ.get("CONTENT_LENGTH")
    length = get_content_length(request.environ) if has_length else None

    if method != "GET":
        stated = (length or 0) - (_FORM_BYTES if method == "POST" else 0)
        call.announced_bytes = min(max(stated, 0), limit)

    while transfer.reply is None:
        transfer.advance()

        if transfer.reply is None and call.has_more and call.received is None:
            try:
                call.received = _receive(transfer, length, limit)
            except ToolError as error:
                transfer.advance(error)

    transfer.end()

    if transfer.reply.code:
        yield from request.refuse(transfer.reply)
    elif method == "GET":
        text = "Send the file here with PUT, as in: curl -T FILE URL"
        yield from request.say(
            200, text, [], filename=call.data["filename"], limit=limit
        )
    else:
        yield from request.say(200, "The file has arrived.", [])


def _receive(
    transfer: _Transfer, length: int | None, limit: int
) -> tuple[IO[bytes], str, str]:
    """Return the request's file, its name if it has one, and its type if it has one."""
    environ = transfer.request.environ
    kind, options = parse_options_header(environ.get("CONTENT_TYPE"))
    is_form = kind == "multipart/form-data"
    most = limit + (_FORM_BYTES if is_form else 0)
    too_large = ToolError(
        f"The file is over the limit of {limit} bytes (MCP_MAX_UPLOAD_BYTES).",
        "input_too_large",
    )

    def new_file(*args: Any, **kwargs: Any) -> IO[bytes]:
        file = TemporaryFile()
        transfer.call.permits.append(file.close)
        return file

    if (length or 0) > most:
        raise too_large

    # 'curl -d' would have dropped the file's line breaks.
    if environ["REQUEST_METHOD"] == "POST" and not is_form:
        raise ToolError("Send the file with PUT, as in: curl -T FILE URL")

    if length is None and "wsgi.input_terminated" not in environ:
        raise ToolError("Send the file with a Content-Length.")

    body, file, name = get_input_stream(environ), new_file(), ""

    try:
        while file.tell() <= most:
            transfer.response.write_started = monotonic()

            if not file.write(body.read(CHUNK_BYTES)):
                break
    except (OSError, ClientDisconnected):
        raise ToolError(_BROKEN) from None
    finally:
        transfer.response.write_started = inf

    if file.tell() > most:
        raise too_large

    if length not in (None, file.tell()):
        raise ToolError(_BROKEN)

    if is_form:
        file.seek(0)
        parser = MultiPartParser(
            new_file, max_form_memory_size=1 << 20, max_form_parts=4
        )

        try:
            _, files = parser.parse(file, options["boundary"].encode(), None)
            [picked] = files.values()
        except (ValueError, KeyError, HTTPException):
            raise ToolError("Choose one file.") from None

        file, name, kind = picked.stream, picked.filename or "", picked.mimetype

        if not FILENAME.fullmatch(name):
            raise ToolError("Choose one file.")

        if file.seek(0, 2) > limit:
            raise too_large

    is_typed = MIME_TYPE.fullmatch(kind) and kind not in _UNTYPED
    return file, name, kind if is_typed else ""
