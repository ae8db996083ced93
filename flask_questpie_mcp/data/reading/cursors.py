"""Encode and decode pagination cursors.

A cursor holds only values that its caller has the right to read, and reveals no more
than a ``where`` could. So it needs no secret, and a forged one gains nothing.
"""

from __future__ import annotations

import base64
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from ...errors import ToolError
from ...schema.json_values import encode_text, to_json
from ..input_errors import invalid
from .ordering import Term

_VERSION = 1
_MAX_LENGTH = 1_200
_MAX_SKIP = 2**31 - 1
#: Keeps a cursor short, and within the prefix by which MariaDB sorts long text.
_MAX_VALUE_LENGTH = 200

_encode = msgspec.msgpack.Encoder(enc_hook=encode_text, order="deterministic").encode
_decode = msgspec.msgpack.Decoder(tuple[int, int, list[Any] | None, int]).decode


@dataclass(frozen=True, slots=True)
class Cursor:
    """The rows after ``position``, without the first ``skip`` of them.

    Skipping is the fallback for a row whose position can't be stored in a cursor.
    """

    position: Sequence[Any] | None = None
    skip: int = 0


def fingerprint(name: str, terms: Sequence[Term], where: Any) -> int:
    """Identify a listing, to detect a cursor that is sent with other arguments."""
    order = [(term.field.name, term.descending) for term in terms]

    try:
        filters = to_json(where) if where else None
    except TypeError:
        filters = None  # From Python code, with an object of a column's own type.

    return zlib.crc32(_encode([name, order, filters]))


def write_cursor(cursor: Cursor, terms: Sequence[Term], listing: int) -> str | None:
    """Encode the cursor. Return ``None`` if its position would not round-trip."""
    shown = None

    if cursor.position is not None:
        shown = [
            value if value is None or term.kind.show is None else term.kind.show(value)
            for term, value in zip(terms, cursor.position, strict=True)
        ]

        if _position(terms, shown) != list(cursor.position):
            return None

    packed = _encode((_VERSION, listing, shown, cursor.skip))
    text = base64.urlsafe_b64encode(packed).rstrip(b"=").decode()
    return text if len(text) <= _MAX_LENGTH else None


def read_cursor(text: Any, terms: Sequence[Term], listing: int, keyed: bool) -> Cursor:
    """:param keyed: Whether the caller may read, and therefore send, a position."""
    error = invalid(
        "cursor", "Not a cursor. Send nextCursor as it came, or none to start again."
    )

    if not isinstance(text, str) or len(text) > _MAX_LENGTH:
        raise error

    try:
        packed = base64.urlsafe_b64decode(text.strip() + "==")
        version, made_for, shown, skip = _decode(packed)
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise error from None

    if version != _VERSION or not 0 <= skip <= _MAX_SKIP:
        raise error

    if made_for != listing:
        raise invalid(
            "cursor",
            "This cursor belongs to another listing. Send it with the same 'where' and"
            " 'sort' as the call that gave it.",
        )

    if shown is None:
        return Cursor(None, skip)

    if not keyed or (position := _position(terms, shown)) is None:
        raise error

    return Cursor(position, skip)


def _position(terms: Sequence[Term], shown: list[Any]) -> list[Any] | None:
    if len(shown) != len(terms) or any(
        isinstance(value, str | bytes) and len(value) > _MAX_VALUE_LENGTH
        for value in shown
    ):
        return None

    try:
        return [
            None if value is None else term.kind.read(value, "cursor")
            for term, value in zip(terms, shown, strict=True)
        ]
    except ToolError:
        return None
