"""Fetches an untrusted URL, without letting it reach the private network."""

from __future__ import annotations

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from io import BufferedReader, RawIOBase
from ipaddress import ip_address, ip_network
from time import monotonic
from typing import Any, cast
from urllib.parse import urlsplit

from werkzeug.datastructures import ResponseCacheControl
from werkzeug.http import parse_cache_control_header

from .clients import MAX_METADATA_BYTES

PORT = 443
TIMEOUT_SECONDS = 5.0
_MAX_RESPONSE_BYTES = 4 * MAX_METADATA_BYTES

_IPV6_UNICAST = ip_network("2000::/3")
#: Special-use ranges that 'is_global' admits, in some versions of Python.
_SPECIAL = [
    ip_network(each)
    for each in (
        *("192.0.0.0/24", "192.88.99.0/24", "224.0.0.0/4"),
        *("2001::/23", "2002::/16", "3fff::/20"),
    )
]


class FetchError(Exception):
    """There was no usable response. The message is for the log, not for the user."""


@dataclass(frozen=True)
class Response:
    status: int
    #: Cut off one byte past the limit.
    body: bytes
    #: For how many seconds it may be cached, if it says.
    max_age: int | None


def is_public(address: str) -> bool:
    ip = ip_address(address)
    return (
        ip.is_global
        and (ip.version == 4 or ip in _IPV6_UNICAST)
        and not any(ip in network for network in _SPECIAL)
    )


def fetch_document(url: str) -> Response:
    """GET a validated HTTPS URL within one deadline. No redirect is followed."""
    parts, deadline = urlsplit(url), monotonic() + TIMEOUT_SECONDS
    host = parts.hostname or ""
    request = (
        f"GET {parts.path} HTTP/1.1\r\nHost: {host}\r\nAccept: application/json\r\n"
        "Accept-Encoding: identity\r\nUser-Agent: flask-questpie-mcp\r\n"
        "Connection: close\r\n\r\n"
    )

    try:
        context = ssl.create_default_context()

        with _connect(_resolve(host, deadline), deadline) as plain:
            plain.settimeout(_remaining(deadline))

            with context.wrap_socket(plain, server_hostname=host) as secure:
                secure.sendall(request.encode("ascii"))
                return _read(_BoundedReader(secure, deadline))
    except (OSError, HTTPException, ValueError) as error:
        raise FetchError(repr(error)[:200]) from error


def _resolve(host: str, deadline: float) -> list[str]:
    """Look the name up once, so that it can't change between check and connection."""
    resolver = ThreadPoolExecutor(1)  # 'getaddrinfo' takes no timeout.

    try:
        lookup = resolver.submit(socket.getaddrinfo, host, PORT, 0, socket.SOCK_STREAM)
        addresses = [str(each[4][0]) for each in lookup.result(_remaining(deadline))]
    finally:
        resolver.shutdown(wait=False)

    if not addresses or not all(map(is_public, addresses)):
        raise FetchError("The host has an address that is not public.")

    return addresses


def _connect(addresses: list[str], deadline: float) -> socket.socket:
    for address in addresses[:-1]:
        try:
            return socket.create_connection((address, PORT), _remaining(deadline) / 2)
        except OSError:
            continue

    return socket.create_connection((addresses[-1], PORT), _remaining(deadline))


def _read(reader: _BoundedReader) -> Response:
    with HTTPResponse(cast(socket.socket, reader)) as response:
        response.begin()
        body = response.read(MAX_METADATA_BYTES + 1) if response.status == 200 else b""
        header = response.getheader("Cache-Control")

    cache = parse_cache_control_header(header, cls=ResponseCacheControl)
    max_age = 0 if cache.no_store or cache.no_cache else cache.max_age
    return Response(response.status, body, max_age)


def _remaining(deadline: float) -> float:
    if (seconds := deadline - monotonic()) <= 0:
        raise TimeoutError("timed out")

    return seconds


class _BoundedReader(RawIOBase):
    """Limits a whole response's time and size. A socket's timeout is for one read."""

    def __init__(self, sock: socket.socket, deadline: float) -> None:
        self._socket = sock
        self._deadline = deadline
        self._received = 0

    def makefile(self, mode: str) -> BufferedReader:
        return BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._received > _MAX_RESPONSE_BYTES:
            raise FetchError("The response is too large.")

        self._socket.settimeout(_remaining(self._deadline))
        count = self._socket.recv_into(buffer)
        self._received += count
        return count
