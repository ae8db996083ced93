"""A file as an argument: ``{"filename", "mime_type", "text" or "base64"}``.

Under ``MCP_UPLOADS`` it may also be ``{"upload": id}``, which ``files`` looks up.

An adapter only has to describe a file with :func:`describe_upload`, and to accept a
``FileStorage`` there. ``Input`` finds those places in the JSON Schema, and converts the
arguments before the adapter sees them.
"""

from __future__ import annotations

import mimetypes
import re
from collections.abc import Iterator, Sequence
from copy import deepcopy
from io import BytesIO
from typing import IO, Any

from flask import has_request_context, request
from werkzeug.datastructures import FileStorage

from ..context import CONTEXT_KEY, files_of
from ..errors import suggest
from .adapter import Adapter
from .coercion import Coercer, Path, Problem, Problems, decoder
from .nodes import Direction, Node, object_schema, pick, types_of
from .values import decode_base64

_PROPERTIES = {
    "filename": {"type": "string"},
    "mime_type": {"type": "string", "description": "Such as text/csv."},
    "text": {"type": "string"},
    "base64": {"type": "string"},
}
# Both go into headers. A browser sends a name without its folder.
FILENAME = re.compile(r"(?!\.\.?\Z)[^/\\\x00-\x1f\x7f\ud800-\udfff]{1,255}")
MIME_TYPE = re.compile(r"[\w.+-]{1,127}/[\w.+-]{1,127}(; ?[\w-]+=[\w.-]+)?", re.ASCII)
BAD_FILENAME = "'filename' must be a file's name, without a folder."

coerce_upload = decoder(dict)


def describe_upload() -> Node:
    return {
        "type": "object",
        "description": "A file. Give its content as either text or base64.",
        "properties": deepcopy(_PROPERTIES),
        "required": ["filename"],
        "additionalProperties": False,
    }


def is_file(node: Any) -> bool:
    given = node.get("properties") if isinstance(node, dict) else None
    return (
        isinstance(given, dict)
        and {key: given[key] for key in given if key != "upload"} == _PROPERTIES
    )


def takes_files(node: Any) -> bool:
    """Return whether a JSON Schema has a file anywhere in it."""
    if isinstance(node, dict):
        return is_file(node) or any(map(takes_files, node.values()))

    return isinstance(node, list) and any(map(takes_files, node))


def read_files(node: Any, value: Any, problems: Problems, path: Path = ()) -> Any:
    """Return a value with a ``FileStorage`` wherever its JSON Schema has a file."""
    if value is None or not takes_files(node):
        return value

    if is_file(node):
        try:
            return read_upload(value)
        except ValueError as e:
            problems.append((path, str(e)))
            return value

    if isinstance(value, dict) and "object" in types_of(node):
        known, other = node.get("properties", {}), node.get("additionalProperties")
        return {
            key: read_files(known.get(key, other), item, problems, (*path, key))
            for key, item in value.items()
        }

    if isinstance(value, list) and "array" in types_of(node):
        return [
            read_files(node.get("items"), item, problems, (*path, index))
            for index, item in enumerate(value)
        ]

    for branch in node.get("anyOf", ()) if isinstance(value, dict | list) else ():
        if ("object" if isinstance(value, dict) else "array") in types_of(branch):
            return read_files(branch, value, problems, path)

    return value


def read_upload(value: Any) -> FileStorage:
    """Return the file, or raise ``ValueError`` with a message for the caller."""
    if isinstance(value, FileStorage):
        return value

    if not isinstance(value, dict):
        raise ValueError("Must be an object with 'filename', and 'text' or 'base64'.")

    ctx = request.environ.get(CONTEXT_KEY) if has_request_context() else None
    has_uploads = ctx is not None and ctx._endpoint.settings.uploads

    for key, item in value.items():
        if key not in _PROPERTIES and not (key == "upload" and has_uploads):
            raise ValueError(f"Unknown field {key[:64]!r}.{suggest(key, _PROPERTIES)}")

        if not isinstance(item, str | None):
            raise ValueError(f"{key!r} must be a string.")

    filename, mime_type, text, encoded = map(value.get, _PROPERTIES)

    stream: IO[bytes]

    if ctx is not None and (id := value.get("upload")):
        if text or encoded:
            raise ValueError("Give either 'upload' or the content, not both.")

        stream, own_name, own_type = files_of(ctx).open_upload(ctx, id.strip())
        filename, mime_type = filename or own_name, mime_type or own_type
    elif (text and encoded) or (text is None and encoded is None):
        raise ValueError("Give either 'text' or 'base64'.")
    elif encoded:
        stream = BytesIO(decode_base64(encoded))
    else:
        stream = BytesIO((text or "").encode(errors="replace"))

    if not FILENAME.fullmatch(filename or ""):
        raise ValueError(BAD_FILENAME)

    if mime_type and not MIME_TYPE.fullmatch(mime_type):
        raise ValueError("'mime_type' must be a media type, such as text/csv.")

    mime_type = mime_type or mimetypes.guess_type(f"/{filename}")[0]
    return FileStorage(
        stream, filename, content_type=mime_type or "application/octet-stream"
    )


class MultipartAdapter(Adapter):
    """The schemas by which an API framework reads the fields and files of one form.

    :param files: Those for ``request.files``, where a field of no type is a file too.
    """

    def __init__(self, forms: Sequence[Adapter], files: Sequence[Adapter]) -> None:
        super().__init__(files[0].where)
        self._parts = [(each, each.describe("load")) for each in (*forms, *files)]
        self._properties: dict[str, Node] = {}

        for each, node in self._parts:
            for key, field in node["properties"].items():
                self._properties[key] = _or_file(field) if each in files else field

    def describe(self, direction: Direction) -> Node:
        required = [key for _, node in self._parts for key in node.get("required", ())]
        return object_schema(self._properties, required)

    def coercer(self) -> Coercer:
        parts = [(each.coercer(), node["properties"]) for each, node in self._parts]

        def coerce(value: Any, path: Path, problems: Problems) -> Any:
            coerced = {k: v for k, v in value.items() if k not in self._properties}

            for coerce_part, names in parts:
                coerced |= coerce_part(pick(value, names), path, problems)

            return coerced

        return coerce

    def validate(self, arguments: dict[str, Any]) -> Iterator[Problem]:
        for each, node in self._parts:
            yield from each.validate(pick(arguments, node["properties"]))


def _or_file(node: Node) -> Node:
    if "items" in node:
        return node | {"items": _or_file(node["items"])}

    return node if "type" in node else describe_upload() | node
