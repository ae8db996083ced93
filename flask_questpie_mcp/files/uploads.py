"""``mcp_upload``, and the bytes that it keeps until a file argument takes them.

An upload's row is made with its link, and is filled at most once, so an id always
stands for the same bytes. Those arrive in a temporary file first. Then the chunks and
the row are written in one transaction, so a transfer that breaks leaves nothing.

The id is stored only as a digest, and the name and the chunks are encrypted with it.
"""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import ceil
from os import path
from tempfile import TemporaryDirectory
from typing import IO, Any

import sqlalchemy as sa
from flask import request
from marshmallow import ValidationError, fields

from ..auth.rules import Access
from ..context import Context, call_of, owner_of
from ..db.tables import VERSION, digest, now, upload_chunks, uploads
from ..errors import ToolError
from ..handlers.tools import ToolOptions, custom_tool
from ..operation import Tool
from ..protocol.messages import encode
from ..release import Scopes
from ..schema.uploads import BAD_FILENAME, FILENAME, is_file
from ..server.saved_requests import cipher, seal, unseal
from .links import LinkCall, make_link

_LIFETIME_MS = 3_600_000
#: Encrypted, this fits MySQL's plain BLOB.
_CHUNK_BYTES = 48_000
#: How many uploads of the largest size a caller may hold.
_QUOTA = 4
_FILES_KEY = "questpie_mcp.uploads"

_OPTIONS: ToolOptions = {
    "title": "Upload a file",
    "description": (
        "Get a link for a file that is large, or that the user has. Send the bytes with"
        " PUT (curl -T FILE URL), or have the user open the link, within ten minutes."
        ' Then give a file argument as {"upload": id}.'
    ),
    "read_only": False,
    "destructive": False,
    "open_world": False,
}


def upload_tool(takers: list[Tool]) -> Tool:
    """:param takers: The tools that take a file."""

    def has_use(ctx: Context) -> bool:
        offered = ctx._flags.select(takers)
        return any(tool.operation.access.allows(ctx) for tool in offered)

    def check_name(filename: str) -> None:
        if not FILENAME.fullmatch(filename):
            raise ValidationError(BAD_FILENAME)

    arguments = {"filename": fields.String(required=True, validate=check_name)}
    access = Access(True, Scopes(), has_use)
    tool = custom_tool(_upload, "mcp_upload", access, arguments, None, _OPTIONS)
    # It writes none of the app's data, and its own rows in their own transactions.
    return replace(tool, operation=replace(tool.operation, read_only=True))


def with_uploads(node: Any) -> Any:
    """Return a tool's definition, in which each file may be an upload."""
    if isinstance(node, list):
        return [*map(with_uploads, node)]

    if not isinstance(node, Mapping):
        return node

    if not is_file(node):
        return {key: with_uploads(value) for key, value in node.items()}

    upload = {"type": "string", "description": "From mcp_upload, in place of the rest."}
    optional = {key: value for key, value in node.items() if key != "required"}
    return optional | {"properties": {"upload": upload, **node["properties"]}}


def _upload(args: dict[str, str], ctx: Context) -> dict[str, Any]:
    call = call_of(ctx)

    if isinstance(call, LinkCall):
        _fill(call)
        return {}

    id, tables = secrets.token_urlsafe(16), call.endpoint.tables
    link = make_link(ctx, upload=id, filename=args["filename"])

    with tables.begin_apart(uploads) as connection:
        tables.insert(
            connection,
            uploads,
            id=digest(id),
            expires_at=now() + _LIFETIME_MS,
            owner_key=_owner_key(ctx),
            limit_key=tables.key(call.bucket),
        )

    return {"upload": id, "url": link["url"]}


def _fill(call: LinkCall) -> None:
    """Check that there is room for the file, and store it once it has arrived."""
    id, tables = call.data["upload"], call.endpoint.tables
    is_empty = (uploads.c.id == digest(id)) & uploads.c.size.is_(None)
    held = sa.select(uploads.c.size).where(
        uploads.c.limit_key == tables.key(call.bucket), uploads.c.expires_at > now()
    )
    filled = ToolError("This link has its file already.", "conflict")

    with tables.begin_apart(uploads, upload_chunks) as connection:
        if call.received is None:
            if not connection.scalar(sa.select(uploads.c.id).where(is_empty)):
                raise filled

            _check_quota(call, connection.scalars(held), call.announced_bytes)
            call.has_more = call.announced_bytes is not None
            return

        file, name, mime_type = call.received
        size, expires_at = file.seek(0, 2), now() + _LIFETIME_MS
        # One caller's uploads take turns. On SQLite, it is the UPDATE that locks.
        held = held.order_by(uploads.c.id).with_for_update()
        connection.execute(held).all()
        about = seal([name or call.data["filename"], mime_type], id)
        values = {"size": size, "expires_at": expires_at, "about": about}

        if not connection.execute(uploads.update().where(is_empty), values).rowcount:
            raise filled

        _check_quota(call, connection.scalars(held), 0)
        file.seek(0)
        encrypt = cipher(id).encrypt

        for index, data in enumerate(iter(partial(file.read, _CHUNK_BYTES), b"")):
            row = {"expires_at": expires_at, "data": encrypt(data)}
            tables.insert(connection, upload_chunks, id=_chunk_id(id, index), **row)


def _check_quota(call: LinkCall, sizes: Any, more: int | None) -> None:
    limit = _QUOTA * call.endpoint.settings.max_upload_bytes

    if sum(filter(None, [*sizes, more])) > limit:
        raise ToolError(
            f"Your uploads would take over {limit} bytes together, which is the limit"
            " (four times MCP_MAX_UPLOAD_BYTES). Each is deleted after an hour.",
            "input_too_large",
        )


def open_upload(ctx: Context, id: str) -> tuple[IO[bytes], str, str]:
    """Return an upload's bytes, name and type, or raise ``ValueError``.

    A call reads an argument several times, so the bytes are copied to disk only once.
    """
    cleanups, copies = call_of(ctx).cleanups, request.environ.setdefault(_FILES_KEY, {})

    if id not in copies:
        folder = TemporaryDirectory(ignore_cleanup_errors=True)
        cleanups.append(folder.cleanup)

        with open(copy := path.join(folder.name, "upload"), "wb") as file:
            copies[id] = copy, *_copy(ctx, id, file)

    copy, filename, mime_type = copies[id]
    stream = open(copy, "rb")
    cleanups.append(stream.close)
    return stream, filename, mime_type


def _copy(ctx: Context, id: str, file: IO[bytes]) -> list[str]:
    unknown = ValueError(
        "This upload is unknown, or has expired. Call mcp_upload for another."
    )
    statement = uploads.select().where(
        uploads.c.id == digest(id),
        uploads.c.owner_key == _owner_key(ctx),
        uploads.c.version <= VERSION,
        uploads.c.expires_at > now(),
    )

    with ctx._endpoint.tables.join_or_begin(uploads, upload_chunks) as connection:
        if (row := connection.execute(statement).first()) is None:
            raise unknown

        if row.size is None:
            raise ValueError(
                "The file has not arrived. Send it to the upload's link with PUT, or"
                " have the user open that link. Then try again."
            )

        decrypt, columns = cipher(id).decrypt, upload_chunks.c

        for index in range(ceil(row.size / _CHUNK_BYTES)):
            chunk = sa.select(columns.data).where(columns.id == _chunk_id(id, index))

            if (data := connection.scalar(chunk)) is None:  # It has just expired.
                raise unknown

            file.write(decrypt(bytes(data)))

    about: list[str] = unseal(row.about, id)
    return about


def _chunk_id(id: str, index: int) -> str:
    return digest(f"{id} {index}")


def _owner_key(ctx: Context) -> str:
    owner = owner_of(ctx.principal) if ctx.principal else ctx.access_mode
    return ctx._endpoint.tables.key(encode(owner).decode())
