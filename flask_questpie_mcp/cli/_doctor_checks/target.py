"""The HTTP client for the server being checked.

Every request has a deadline and a size limit, no redirect is followed, the token is
sent only to the endpoint's origin, and response text is printed through ``quote``.
"""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from ssl import SSLContext
from typing import Any
from urllib.parse import quote as percent_encode
from urllib.parse import urlsplit

import httpx2
import msgspec
from mcp_types import DEFAULT_NEGOTIATED_VERSION

from ...config_readers import LOOPBACK_HOSTS

_MAX_BYTES = 1 << 20
_MAX_QUOTE_LENGTH = 300
_ACCEPT = {"Accept": "application/json, text/event-stream"}
_INITIALIZE = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {
        "protocolVersion": DEFAULT_NEGOTIATED_VERSION,
        "capabilities": {},
        "clientInfo": {"name": "flask-mcp-doctor", "version": "1"},
    },
}


class NoResponse(Exception):
    """A request got no reply. The text is safe to print."""


@dataclass(frozen=True)
class Response:
    status: int
    headers: Mapping[str, str]
    #: Empty unless the body is a JSON object.
    json: Mapping[str, Any]


@dataclass(frozen=True)
class Target:
    url: str
    token: str | None = field(repr=False)
    timeout: float

    @cached_property
    def _certificates(self) -> SSLContext:
        """Loading them takes longer than most requests do."""
        return httpx2.create_ssl_context()

    def is_own(self, url: str | httpx2.URL) -> bool:
        """Whether a URL has the endpoint's origin."""
        try:
            own, other = httpx2.URL(self.url), httpx2.URL(url)
        except httpx2.InvalidURL:
            return False

        return (own.scheme, own.netloc) == (other.scheme, other.netloc)

    def client(self, *, with_token: bool) -> httpx2.AsyncClient:
        async def authorize(request: httpx2.Request) -> None:
            # A redirected request starts as a copy of the one before.
            request.headers.pop("Authorization", None)

            if with_token and self.token and self.is_own(request.url):
                request.headers["Authorization"] = f"Bearer {self.token}"

        return httpx2.AsyncClient(
            timeout=None,
            follow_redirects=False,
            event_hooks={"request": [authorize]},
            verify=self._certificates,
            # A proxy's loopback is not this machine's.
            trust_env=urlsplit(self.url).hostname not in LOOPBACK_HOSTS,
        )

    async def initialize(
        self, headers: Mapping[str, str] | None = None, *, with_token: bool = False
    ) -> Response:
        """Send an ``initialize`` request."""
        headers = _ACCEPT | dict(headers or {})
        return await self.fetch("POST", self.url, headers, _INITIALIZE, with_token)

    async def fetch(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str] | None = None,
        body: Any = None,
        with_token: bool = False,
        form: Mapping[str, str] | None = None,
    ) -> Response:
        async def exchange() -> Response:
            async with (
                self.client(with_token=with_token) as http,
                http.stream(
                    method, url, headers=headers, json=body, data=form
                ) as response,
            ):
                json = await _read_json(response)
                return Response(response.status_code, response.headers, json)

        try:
            return await asyncio.wait_for(exchange(), self.timeout)
        except (
            asyncio.TimeoutError,
            httpx2.HTTPError,
            httpx2.InvalidURL,
            ValueError,
        ) as error:
            message = f"{self.quote(url)} did not answer: {self.explain(error)}"
            raise NoResponse(message) from None

    def explain(self, error: BaseException) -> str:
        while inner := getattr(error, "exceptions", None):
            error = inner[0]

        if isinstance(error, asyncio.TimeoutError):
            return f"Timed out after {self.timeout:g} s."

        return self.quote(str(error) or type(error).__name__).rstrip(".") + "."

    def quote(self, value: object) -> str:
        """Make remote text safe to print: truncated, printable, without the token."""
        text = str(value)

        if self.token is not None:
            for form in (self.token, percent_encode(self.token, safe="")):
                text = text.replace(form, "[token]")

        return "".join(c if c.isprintable() else " " for c in text[:_MAX_QUOTE_LENGTH])


async def _read_json(response: httpx2.Response) -> dict[str, Any]:
    if "json" not in response.headers.get("Content-Type", ""):
        return {}

    data = bytearray()

    async for chunk in response.aiter_bytes():
        data += chunk

        if len(data) > _MAX_BYTES:
            return {}

    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError):
        return {}
