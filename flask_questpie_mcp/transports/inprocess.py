"""Clients inside the process, whose messages still enter the app as requests."""

from __future__ import annotations

from dataclasses import dataclass
from urllib.parse import urlsplit

from flask.testing import EnvironBuilder

from ..context import Identity, Principal
from ..protocol.revisions import DEFAULT_VERSION
from ..server.call import Call, Client, Outcome
from ..server.endpoint import Endpoint
from ..server.flask_request import run_flask_request
from ..server.sessions import Session
from ..subrequest import call_in_context


@dataclass(frozen=True)
class Authority:
    """A principal. Without one, an anonymous caller or trusted maintenance."""

    principal: Principal | None = None
    system: bool = False


class InProcessClient(Client):
    """A client that stays connected between messages, so it always has a session."""

    def __init__(self, endpoint: Endpoint, *, can_stream: bool) -> None:
        self.endpoint = endpoint
        self.can_stream = can_stream
        self.signer = endpoint.local_signer
        self.session = Session.start(DEFAULT_VERSION, {})
        self.environ = EnvironBuilder(
            endpoint.app,
            endpoint.settings.url_path,
            base_url(endpoint),
            method="POST",
            content_type="application/json",
        ).get_environ()

    def run(self, call: Call) -> Outcome:
        return run_flask_request(call, self.environ)


class LocalClient(InProcessClient):
    """The client of ``flask mcp stdio`` and the other commands."""

    transport = "stdio"

    def __init__(
        self, endpoint: Endpoint, authority: Authority, *, can_stream: bool = True
    ) -> None:
        super().__init__(endpoint, can_stream=can_stream)
        self.environ["REMOTE_ADDR"] = "127.0.0.1"
        self._authority = authority

    def authenticate(self, call: Call) -> Identity:
        if self._authority.principal is None:
            return call.endpoint.callers.anonymous(system=self._authority.system)

        return call.endpoint.callers.from_principal(self._authority.principal)

    def verify(self) -> None:
        """Raise now if the user loader would fail every call. No hook runs."""
        app = self.endpoint.app

        with app.app_context():
            call_in_context(app.request_context(dict(self.environ)), self._load_user)

    def _load_user(self) -> None:
        try:
            self.endpoint.callers.from_principal(self._authority.principal)
        finally:
            if (session := self.endpoint.database.existing_session()) is not None:
                session.close()


def base_url(endpoint: Endpoint) -> str:
    """Return the app's root URL as clients see it, on a host that the app accepts."""
    settings, config = endpoint.settings, endpoint.app.config

    if settings.public_url:
        url = urlsplit(settings.public_url)
        return f"{url.scheme}://{url.netloc}{settings.path_prefix}"

    trusted = config.get("TRUSTED_HOSTS") or ["localhost"]
    host = config.get("SERVER_NAME") or (
        trusted if isinstance(trusted, str) else next(iter(trusted))
    )
    root = (config.get("APPLICATION_ROOT") or "").rstrip("/")
    return f"{config['PREFERRED_URL_SCHEME']}://{host.lstrip('.')}{root}"
