"""Find the id of a message that can't be parsed, so that its sender gets an answer.

The message may be too long to keep, so it is scanned a piece at a time.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec

from .messages import Message, is_id
from .rpc_errors import RPCError

#: Enough for the longest valid id, with every character escaped.
_MAX_MEMBER_BYTES = 16_384

_TOKEN = re.compile(rb'[^"\\,{}\[\]]+|.', re.DOTALL)
_RESPONSE_MEMBER = re.compile(rb'\s*"(result|error)"\s*:')


class _IdMember(msgspec.Struct):
    id: str | int | float


def recover_message(pieces: Iterable[bytes], error: RPCError) -> Message:
    """Return a request with ``error`` set, or an error response from the client."""
    id, is_response = None, False

    for member in _members(pieces):
        is_response = is_response or bool(_RESPONSE_MEMBER.match(member))

        with suppress(ValueError, msgspec.DecodeError, RecursionError):
            id = msgspec.json.decode(b"{%b}" % member, type=_IdMember).id

    if isinstance(id, float) and id.is_integer():
        id = int(id)

    if not is_id(id):
        return Message(error=error)

    return Message(id, None) if is_response else Message(id, error=error)


def _members(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the start of each member of the outermost object."""
    member, depth, in_string, escaped = b"", 0, False, False

    for piece in pieces:
        for match in _TOKEN.finditer(piece):
            token = match[0]

            if escaped:
                escaped = False
            elif in_string:
                escaped, in_string = token == b"\\", token != b'"'
            elif token == b'"':
                in_string = True
            elif depth == 1 and token in (b",", b"}"):
                yield member
                member = b""
                depth -= token == b"}"
                continue
            elif token in (b"{", b"["):
                depth += 1

                if depth == 1:
                    continue
            elif token in (b"}", b"]"):
                depth -= 1

            if depth > 0 and len(member) < _MAX_MEMBER_BYTES:
                member += token
