"""Clients within this process, whose messages still enter the app as requests."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any, Protocol
from urllib.parse import urlsplit

from flask.testing import EnvironBuilder
from mcp_types import (
    CLIENT_CAPABILITIES_META_KEY,
    DEFAULT_NEGOTIATED_VERSION,
    PROTOCOL_VERSION_META_KEY,
)
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from ..context import Transport
from ..protocol.messages import Message, RequestId
from ..server.dispatch import Exchange
from ..server.flask_request import Action, Environ, visit
from ..server.sessions import Session
from ..server.state import State
from ..server.turn import Client
from .authority import Authority


class Connection(Protocol):
    """One client that lasts longer than a message."""

    state: State

    def exchange(
        self, message: Message, body: bytes, action: Action | None = None
    ) -> Exchange: ...


class LocalConnection:
    """A connection for a caller whom the command line names."""

    def __init__(
        self, state: State, authority: Authority, *, streams: bool = True
    ) -> None:
        self.state = state
        self._client = local_client(state, "stdio", streams=streams)
        self._environ = local_environ(state) | {"REMOTE_ADDR": "127.0.0.1"}
        self._identify: Callable[..., Any] = partial(authority.identify, state)

    def verify(self) -> None:
        """Raise ``Unauthenticated`` now if every call would be refused for it."""
        with self.state.app.app_context():
            copy_context().run(self._verify)

    def _verify(self) -> None:
        # The request is dropped with the copied variables, not popped, so that the app
        # sees no teardown for hooks that never ran.
        self.state.app.request_context(dict(self._environ)).push()

        try:
            self._identify()
        finally:
            if (session := self.state.database.existing_session()) is not None:
                session.close()

    def exchange(
        self, message: Message, body: bytes, action: Action | None = None
    ) -> Exchange:
        enter = partial(visit, self.state, self._environ, body, self._identify)
        return Exchange(self.state, message, self._client, enter, action)


def local_client(state: State, transport: Transport, *, streams: bool) -> Client:
    session = Session.start(DEFAULT_NEGOTIATED_VERSION, {})
    signer = state.runtime.local_signer
    return Client(transport, signer, streams=streams, meets=True, session=session)


def local_environ(state: State) -> Environ:
    """A request for the endpoint, at a host that the app takes as its own."""
    builder = EnvironBuilder(
        state.app,
        state.settings.url_path,
        base_url(state),
        method="POST",
        content_type="application/json",
    )
    return builder.get_environ()


def base_url(state: State) -> str:
    """The app's root, as clients see it."""
    settings, config = state.settings, state.app.config

    if settings.public_url:
        url = urlsplit(settings.public_url)
        path, own = url.path.rstrip("/"), settings.url_path.rstrip("/")
        prefix = path.removesuffix(own) if path.endswith(own) else ""
        return f"{url.scheme}://{url.netloc}{prefix}"

    trusted = config.get("TRUSTED_HOSTS") or ["localhost"]
    host = config.get("SERVER_NAME") or (
        trusted if isinstance(trusted, str) else next(iter(trusted))
    )
    root = (config.get("APPLICATION_ROOT") or "").rstrip("/")
    return f"{config['PREFERRED_URL_SCHEME']}://{host.lstrip('.')}{root}"


def modern_request(
    id: RequestId,
    method: str,
    params: dict[str, Any] | None = None,
    capabilities: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """A request of the newest revision."""
    params = params or {}
    meta = {
        PROTOCOL_VERSION_META_KEY: MODERN_PROTOCOL_VERSIONS[-1],
        CLIENT_CAPABILITIES_META_KEY: capabilities or {},
        **params.get("_meta", {}),
    }
    params = params | {"_meta": meta}
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
