"""Detect messages with far more values than any budget allows, without decoding.

Two mebibytes can hold 700,000 empty lists. Building them would block the process for a
second, before the caller is even authenticated. So the bytes are counted first.
"""

from __future__ import annotations

import msgspec

_ABSENT = msgspec.Raw(b"null")


class _Params(msgspec.Struct):
    arguments: msgspec.Raw = _ABSENT


class _Envelope(msgspec.Struct):
    id: str | int | None = None
    params: _Params | None = None


_decode = msgspec.json.Decoder(_Envelope).decode


def split_arguments(data: bytes) -> tuple[str | int | None, bytes]:
    """Return a message's id and its undecoded arguments. Raise if it isn't JSON."""
    try:
        envelope = _decode(data)
    except msgspec.ValidationError:
        return None, bytes(_ABSENT)

    return envelope.id, bytes((envelope.params or _Params()).arguments)


def surely_exceeds(data: bytes, values: int) -> bool:
    """Return whether JSON exceeds this many values. If not, it has at most double."""
    if len(data) <= values:
        return False

    # A flood of values is dense, so its start is usually enough to tell.
    start = data[: 16 * values]
    return _exceeds(start, values) or (start != data and _exceeds(data, values))


def _exceeds(data: bytes, values: int) -> bool:
    if _min_value_count(data) <= values:
        return False

    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")

    # A value has at most two strings: its key and itself.
    if unescaped.count(b'"') > 4 * values:
        return True

    # Punctuation inside strings doesn't count.
    return _min_value_count(b"".join(unescaped.split(b'"')[::2])) > values


def _min_value_count(data: bytes) -> int:
    return max(data.count(b","), data.count(b"[") + data.count(b"{"))
