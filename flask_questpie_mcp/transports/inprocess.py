"""Clients inside the process, whose messages still enter the app as requests."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

from flask.testing import EnvironBuilder

from ..auth.tenants import NO_TENANT_KEY, SAMPLE_TENANT
from ..compat import extension_of
from ..context import Identity, Principal
from ..protocol.revisions import DEFAULT_VERSION
from ..server.call import Call, Client, Outcome
from ..server.endpoint import Endpoint
from ..server.flask_request import run_flask_request
from ..server.sessions import Session
from ..subrequest import call_in_context

T = TypeVar("T")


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
        self.environ = environ_at(endpoint, None)

    def run(self, call: Call) -> Outcome:
        return run_flask_request(call, self.environ)

    def without_hooks(self, function: Callable[[], T]) -> T:
        """Call a function in a request of this client's, where no hook runs."""
        app, database = self.endpoint.app, self.endpoint.database

        def run() -> T:
            try:
                return function()
            finally:
                if (session := database.existing_session()) is not None:
                    session.close()

        with app.app_context():
            return call_in_context(app.request_context(dict(self.environ)), run)


class LocalClient(InProcessClient):
    """The client of ``flask mcp stdio`` and the other commands."""

    transport = "stdio"

    def __init__(
        self, endpoint: Endpoint, authority: Authority, *, can_stream: bool = True
    ) -> None:
        super().__init__(endpoint, can_stream=can_stream)
        self._act_as(authority)

    def _act_as(self, authority: Authority) -> None:
        tenant = authority.principal.tenant if authority.principal else None
        self.environ = environ_at(self.endpoint, tenant) | {"REMOTE_ADDR": "127.0.0.1"}
        self.authority = authority

    def authenticate(self, call: Call) -> Identity:
        if self.authority.principal is None:
            return call.endpoint.callers.anonymous(system=self.authority.system)

        return call.endpoint.callers.from_principal(self.authority.principal)

    def verify(self) -> None:
        """Raise now if a loader would fail every call, and settle on the tenant."""
        find = partial(self.endpoint.callers.from_principal, self.authority.principal)
        found = self.without_hooks(find)
        self._act_as(replace(self.authority, principal=found.principal))


def environ_at(endpoint: Endpoint, tenant: str | None) -> dict[str, Any]:
    builder = EnvironBuilder(
        endpoint.app,
        method="POST",
        content_type="application/json",
        **address(endpoint, tenant),
    )
    return builder.get_environ()


def address(endpoint: Endpoint, tenant: str | None) -> dict[str, Any]:
    """Return the arguments that send a test request to a tenant's endpoint."""
    is_sample = tenant is None and endpoint.settings.has_tenant
    return {
        "path": endpoint.settings.at(tenant or SAMPLE_TENANT).url_path,
        "base_url": base_url(endpoint, tenant),
        "environ_base": {NO_TENANT_KEY: True} if is_sample else {},
    }


def base_url(endpoint: Endpoint, tenant: str | None = None) -> str:
    """Return the app's root URL as clients see it, on a host that the app accepts."""
    settings = endpoint.settings.at(tenant or SAMPLE_TENANT)
    config = endpoint.app.config
    if settings.public_url:
        url = urlsplit(settings.public_url)
        return f"{url.scheme}://{url.netloc}{settings.path_prefix}"

    trusted = config.get("TRUSTED_HOSTS") or ["localhost"]
    host = config.get("SERVER_NAME") or (
        trusted if isinstance(trusted, str) else next(iter(trusted))
    )
    root = (config.get("APPLICATION_ROOT") or "").rstrip("/")
    talisman = extension_of(endpoint.app, "flask_talisman")
    forced = talisman and talisman.force_https and not endpoint.app.debug
    scheme = "https" if forced else config["PREFERRED_URL_SCHEME"]
    return f"{scheme}://{host.lstrip('.')}{root}"
