"""A file as an argument: ``{"filename", "mime_type", "text" or "base64"}``."""

from __future__ import annotations

import mimetypes
import re
from io import BytesIO
from typing import Any

from werkzeug.datastructures import FileStorage

from ..errors import suggest
from .nodes import Node
from .values import decode_base64

_KEYS = ("filename", "mime_type", "text", "base64")
# Both go into headers. A browser sends a name without its folder.
_FILENAME = re.compile(r"(?!\.\.?\Z)[^/\\\x00-\x1f\x7f\ud800-\udfff]{1,255}")
_MIME_TYPE = re.compile(r"[\w.+-]{1,127}/[\w.+-]{1,127}(; ?[\w-]+=[\w.-]+)?", re.ASCII)


def describe_upload() -> Node:
    return {
        "type": "object",
        "description": "A file. Give its content as either text or base64.",
        "properties": {key: {"type": "string"} for key in _KEYS},
        "required": ["filename"],
        "additionalProperties": False,
    }


def read_upload(value: Any) -> FileStorage:
    """Return the file, or raise ``ValueError`` with a message for the caller."""
    if not isinstance(value, dict):
        raise ValueError("Must be an object with 'filename', and 'text' or 'base64'.")

    for key, item in value.items():
        if key not in _KEYS:
            raise ValueError(f"Unknown field {key[:64]!r}.{suggest(key, _KEYS)}")

        if not isinstance(item, str):
            raise ValueError(f"{key!r} must be a string.")

    filename, mime_type, text, encoded = map(value.get, _KEYS)

    if not _FILENAME.fullmatch(filename or ""):
        raise ValueError("'filename' must be a file's name, without a folder.")

    if mime_type and not _MIME_TYPE.fullmatch(mime_type):
        raise ValueError("'mime_type' must be a media type, such as text/csv.")

    if (text and encoded) or (text is None and encoded is None):
        raise ValueError("Give either 'text' or 'base64'.")

    content = (
        decode_base64(encoded) if encoded else (text or "").encode(errors="replace")
    )
    mime_type = mime_type or mimetypes.guess_type(f"/{filename}")[0]
    return FileStorage(
        BytesIO(content), filename, content_type=mime_type or "application/octet-stream"
    )
