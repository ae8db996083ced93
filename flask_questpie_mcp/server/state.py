"""The ``Endpoint``: all that the extension keeps for one app."""

from __future__ import annotations

import contextvars
import secrets
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from flask import Flask

from ..auth.callers import Callers
from ..auth.token_verifiers import TokenVerifier
from ..concurrency import FairSemaphore, Permits, PerProcess, is_patched
from ..data.db.app_session import after_call
from ..data.db.database import Database
from ..data.db.drivers import BLOCKING_DRIVER, BLOCKING_DRIVER_FIX, blocks_gevent
from ..declared import Declarations
from ..errors import ConfigurationError, logger
from ..features.operation import Operation
from ..features.tool_flags import ToolFlags
from ..settings import EXTENSION_KEY, LATE_CONFIG_FIX, Settings
from ..store import open_store
from ..store.rates import parse_rates
from ..subrequest import call_in_context
from ..tables.storage import Tables
from .legacy_sessions import Sessions
from .limits import Concurrency
from .listings import build_listings
from .signing import Signer

if TYPE_CHECKING:
    from ..catalog import Catalog
    from ..tasks.methods import TaskService

#: What a server can offer, and a kind of client can use.
FEATURES = frozenset(
    {"tools", "prompts", "resources", "completions", "subscriptions", "extensions"}
)


class _OnFirstUse:
    """An attribute that :meth:`Endpoint.resolve` sets, which then hides this."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, endpoint: Endpoint, owner: type) -> Any:
        endpoint.resolve()
        return vars(endpoint)[self._name]


_on_first_use: Callable[[], Any] = _OnFirstUse


class Endpoint:
    """One app's MCP server, kept in ``app.extensions``.

    ``init_app`` reads the config. What depends on the app's models, views and
    declarations is resolved on first use, when the app is complete.
    """

    catalog: Catalog = _on_first_use()
    #: The members of ``FEATURES`` that the catalog has something for.
    features: frozenset[str] = _on_first_use()
    #: The operation behind each list method.
    listings: Mapping[str, Operation] = _on_first_use()
    concurrency: Concurrency = _on_first_use()
    callers: Callers = _on_first_use()
    sessions: Sessions = _on_first_use()
    #: Signs for HTTP, where the state may come back to another process.
    signer: Signer = _on_first_use()
    #: Signs for a client that only ever talks to this process.
    local_signer: Signer = _on_first_use()
    #: ``None`` unless a tool is declared with ``task``.
    tasks: TaskService | None = None
    is_resolved = False
    #: Set once this process serves stdio, where no other worker needs to see a change.
    serves_stdio = False

    def __init__(self, app: Flask, declared: Declarations, db_session: Any) -> None:
        self.app = app
        self.declared = declared
        self.settings = Settings.from_config(app.config, app.name)
        self.database = Database(app, db_session)
        self.tables = Tables(app, self.database, self.settings.app_id)
        self.store = open_store(self.settings)
        self.rates = parse_rates(self.settings.rate_limit)
        self.flags = ToolFlags(self.store, declared.initial_flags)
        #: Tried before the app's ``token_loader`` or issuer.
        self.verifiers: list[TokenVerifier] = []
        #: ``app.wsgi_app`` as it was before the extension wrapped it.
        self.wsgi_app = app.wsgi_app
        #: This process's permits, and its server's threads. See ``limits``.
        self.calls = PerProcess(FairSemaphore)
        self.threads = PerProcess(FairSemaphore)
        #: Counts its open streams, and whatever else is never waited for.
        self.permits = Permits()
        #: Limits how many streams use the database at once.
        self.rechecks = PerProcess(FairSemaphore)
        # Looked up late, because gevent may patch 'threading' after this.
        self._resolving = PerProcess(lambda: threading.RLock())

    def resolve(self) -> None:
        """Build the catalog and all that depends on it, unless that is done."""
        with self._resolving.get():
            if not self.is_resolved:
                # Apart from the request that needs it first, which would otherwise
                # leave its user and its language in what the app's code computes.
                contextvars.Context().run(
                    call_in_context, self.app.app_context(), self._resolve
                )
                self.is_resolved = self.declared.in_use = True

    def after_commit(self, function: Callable[[], object]) -> None:
        after_call(self.database, function)

    def _resolve(self) -> None:
        # This is half of the package, which a process that serves no MCP never needs.
        from ..catalog import Catalog

        app, settings = self.app, self.settings
        declared, has_tasks = self.declared, self.tasks is not None

        if self.tasks is not None:
            declared = replace(declared, tools=self.tasks.custom_tools())

        catalog = Catalog.resolve(
            app, declared, settings, self.database, self.store, self.flags, self.tables
        )
        pool = self.database.pool_capacity()
        concurrency = Concurrency.resolve(settings, pool, has_tasks=has_tasks)
        keys = _secret_keys(app)
        local_signer = Signer(keys or [secrets.token_bytes()], settings)
        one_process = settings.storage_uri == "memory://"
        signer = local_signer if one_process else Signer(keys, settings)

        # Only JSON from an allowed origin reaches the view, and a form can't send that.
        if csrf := app.extensions.get("csrf"):
            csrf.exempt(app.blueprints["mcp"])

        for warning in (*settings.warnings, *catalog.warnings, *concurrency.warnings):
            logger.warning("%s", warning)

        if is_patched() and blocks_gevent(self.database.engines()):
            logger.warning("%s %s", BLOCKING_DRIVER, BLOCKING_DRIVER_FIX)

        for change in settings.late_changes(app.config, app.name):
            logger.warning("%s %s", change, LATE_CONFIG_FIX)

        self.features = _features(catalog, has_tasks)
        self.listings = build_listings(catalog)
        self.callers = Callers(app, settings, self.declared.loaders, self.verifiers)
        self.sessions = Sessions(self.store, signer)
        self.signer, self.local_signer = signer, local_signer
        self.concurrency, self.catalog = concurrency, catalog


def _features(catalog: Catalog, has_tasks: bool) -> frozenset[str]:
    completable: list[Any] = [*catalog.prompts.values(), *catalog.resources]
    offered = {
        "tools": catalog.tools,
        "prompts": catalog.prompts or catalog.providers,
        "resources": catalog.resources,
        "completions": any(each.completes for each in completable),
        "subscriptions": True,
        "extensions": has_tasks,
    }
    return frozenset(name for name in FEATURES if offered[name])


def endpoint_of(app: Flask) -> Endpoint:
    endpoint = app.extensions.get(EXTENSION_KEY)

    if not isinstance(endpoint, Endpoint):
        raise ConfigurationError(
            f"The app {app.name!r} is not an MCP server. Call 'QuestpieMCP(app)' or"
            " 'mcp.init_app(app)' first."
        )

    return endpoint


def _secret_keys(app: Flask) -> list[str | bytes]:
    if not app.secret_key:
        return []

    return [*(app.config.get("SECRET_KEY_FALLBACKS") or ()), app.secret_key]
