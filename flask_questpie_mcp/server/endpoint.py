"""All that the extension keeps for one app, and the limits on its calls and streams.

Start at :class:`Endpoint`. Agents use two things that the site needs too, and each has
a limit in every process:

- A *permit* stands for a worker and its database connection. A call holds one until its
  handler has returned and its reply is written, and a task holds one while it runs.
- A *thread* of the server is held for as long as a request is open, even if it only
  waits. A task holds none, nor does a handler whose call has timed out.

By default agents leave some of each for the site, and a caller has a share that leaves
some for other callers. A limit that the config sets is never lowered.

:class:`Signer` signs state that travels through the client, so that any worker can
trust it.
"""

from __future__ import annotations

import contextvars
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from hashlib import sha256
from typing import TYPE_CHECKING, Any

import msgspec
from flask import Flask
from itsdangerous import BadData, URLSafeTimedSerializer

from ..auth.callers import Callers, TokenVerifier
from ..compat import exempt_from_csrf
from ..concurrency import FairSemaphore, Permits, PerProcess, is_patched
from ..config import BUDGETS, EXTENSION_KEY, LATE_CONFIG_FIX, Settings
from ..db.app_session import after_call
from ..db.drivers import BLOCKING_DRIVER, BLOCKING_DRIVER_FIX, blocks_gevent
from ..db.session import Database
from ..db.tables import Tables
from ..errors import ConfigurationError, logger
from ..operation import Operation, ToolFlags
from ..store import open_store
from ..store.memory import parse_rates
from ..subrequest import call_in_context
from .listings import build_listings
from .sessions import Sessions

if TYPE_CHECKING:
    from ..catalog import Catalog
    from ..extension import Declarations
    from ..files.service import Files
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
    #: ``None`` unless the app has uploads, an export or a route that gives a link.
    files: Files | None = None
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
        #: This process's permits, and its server's threads.
        self.calls = PerProcess(FairSemaphore)
        self.threads = PerProcess(FairSemaphore)
        #: Returns the limits for a server with this many threads.
        self.thread_limits = cache(partial(ThreadLimits.resolve, self.settings))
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

        catalog = Catalog.resolve(self, declared)
        pool = self.database.pool_capacity()
        concurrency = Concurrency.resolve(settings, pool, has_tasks=has_tasks)
        keys = _secret_keys(app)
        local_signer = Signer(keys or [secrets.token_bytes()], settings)
        one_process = settings.storage_uri == "memory://"
        signer = local_signer if one_process else Signer(keys, settings)

        # Only JSON from an allowed origin reaches the view, and a form can't send that.
        exempt_from_csrf(app, "mcp")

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


@dataclass(frozen=True)
class Concurrency:
    """The limits on permits, and the database pool that they were sized against."""

    process: int
    #: How many of this process's permits one caller's calls and tasks may hold.
    share: int
    #: One caller's calls, in all the processes that use one store.
    per_principal: int
    pool: int | None

    @classmethod
    def resolve(
        cls, settings: Settings, pool: int | None, *, has_tasks: bool
    ) -> Concurrency:
        default = BUDGETS["max_concurrency"][0]
        # A caller must be able to ask about its own task.
        least_share = 2 if has_tasks else 1

        if pool is not None:
            # The last third of the pool stays free for the app's own visitors.
            default = max(least_share + 1, min(default, pool * 2 // 3))

        process = settings.max_concurrency or default
        given = settings.max_concurrency_per_principal
        share = max(most_of(process), least_share, given or 0)
        per_principal = given or min(share, BUDGETS["max_concurrency_per_principal"][0])
        return cls(process, share, per_principal, pool)

    @property
    def warnings(self) -> list[str]:
        if self.pool is None or self.process < self.pool:
            return []

        return [
            f"MCP_MAX_CONCURRENCY is {self.process}, and the database pool holds"
            f" {self.pool} connections, so agents can leave none for the app's other"
            " requests. Grow the pool, or lower the limit."
        ]


@dataclass(frozen=True)
class StreamLimits:
    """Both count in one process, because its threads are what they protect."""

    process: int
    per_principal: int

    @classmethod
    def resolve(cls, settings: Settings, threads: int | None = None) -> StreamLimits:
        """:param threads: How many requests the server handles at once, if known."""
        default = _half(threads, BUDGETS["max_streams"][0])
        process = settings.max_streams or default
        share = _half(process, BUDGETS["max_streams_per_principal"][0])
        return cls(process, settings.max_streams_per_principal or share)


@dataclass(frozen=True)
class ThreadLimits:
    """How many of the server's threads calls and streams may hold together."""

    process: int
    share: int
    #: How many more requests may wait for a moment. They get half of the other threads.
    waiting: int

    @classmethod
    def resolve(cls, settings: Settings, threads: int | None) -> ThreadLimits | None:
        """Return ``None`` if the threads are unknown, or the config sizes the calls."""
        if threads is None or settings.max_concurrency:
            return None

        streams = StreamLimits.resolve(settings, threads)
        process = max(most_of(threads), streams.process + 1)
        share = max(most_of(process), settings.max_concurrency_per_principal or 0)

        # A caller whose clients have all subscribed can still make a call.
        if settings.storage_uri is not None:
            share = max(share, streams.per_principal + 1)

        return cls(process, share, (threads - process) // 2)


def most_of(total: int) -> int:
    """Return what leaves a quarter over, and at least one unless that is all."""
    return max(1, total - max(1, total // 4))


def _half(total: int | None, ceiling: int) -> int:
    return ceiling if total is None else max(1, min(ceiling, total // 2))


class Signer:
    """Signs for one app. ``keys`` has the current key last, and may be empty."""

    def __init__(self, keys: Sequence[str | bytes], settings: Settings) -> None:
        self._keys = keys
        self._app = (settings.name, settings.public_url)

    @property
    def ready(self) -> bool:
        return bool(self._keys)

    def sign(self, value: Any, purpose: str, bound_to: Any) -> str:
        """Sign a value. ``bound_to`` is not included, but must match in ``read``."""
        if not self._keys:
            raise ConfigurationError(
                "Questions to the client need SECRET_KEY, to sign the answers that"
                " travel from one request to the next."
            )

        return self._serializer(purpose, bound_to).dumps(value)

    def read(self, token: object, purpose: str, bound_to: Any, seconds: int) -> Any:
        """Return the signed value, or ``None`` if it is forged, foreign or expired."""
        if not (self._keys and isinstance(token, str)):
            return None

        try:
            return self._serializer(purpose, bound_to).loads(token, max_age=seconds)
        except BadData:
            return None

    def _serializer(self, purpose: str, bound_to: Any) -> URLSafeTimedSerializer:
        binding = msgspec.json.encode([self._app, purpose, bound_to], order="sorted")
        keys: Any = self._keys
        return URLSafeTimedSerializer(
            keys, salt=binding, signer_kwargs={"digest_method": sha256}
        )
