"""What the extension keeps for one app."""

from __future__ import annotations

import secrets
import threading
from contextvars import copy_context
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from flask import Flask

from ..auth.callers import Callers
from ..catalog import Catalog, Declarations
from ..concurrency import PerProcess
from ..context import Context
from ..data.db.sessions import Database
from ..errors import ConfigurationError, logger
from ..features.tool_flags import ToolFlags
from ..settings import SET_IT_SOONER, Settings
from ..store import open_store
from .fair_semaphore import FairSemaphore
from .limiter import Concurrency, Permits
from .methods import Server
from .pipeline import Pipeline
from .sessions import Sessions
from .signing import Signer

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

#: The key of the state in ``app.extensions``.
EXTENSION_KEY = "questpie_mcp"

_RESERVE = 4
_RECHECKS = 2


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """All that is resolved on first use."""

    catalog: Catalog
    concurrency: Concurrency
    callers: Callers
    pipeline: Pipeline
    server: Server
    sessions: Sessions
    #: Signs for HTTP, where the state may come back to another process.
    signer: Signer
    #: Signs for a client that only ever talks to this process.
    local_signer: Signer
    #: One for each running call.
    permits: Permits
    #: For cancellations and answers, which must get through when calls don't.
    reserve: Permits
    #: For asking whether a subscriber may still hear of a change.
    rechecks: PerProcess[FairSemaphore]
    #: One for each request that is held open with nothing running.
    streams: Permits


class State:
    #: Set once this process serves stdio, where every request meets every other.
    serves_stdio = False

    def __init__(self, app: Flask, declared: Declarations, db_session: Any) -> None:
        self.app = app
        self.declared = declared
        self.settings = Settings.from_config(app.config, app.name)
        self.database = Database(app, db_session)
        self.store = open_store(self.settings)
        self.flags = ToolFlags(self.store, declared.initial_flags)
        #: The app as it was before the supervisor wrapped it.
        self.wsgi_app = app.wsgi_app
        self._runtime: Runtime | None = None
        # Looked up late, since gevent may patch 'threading' after this.
        self._resolving = PerProcess(lambda: threading.RLock())

    @property
    def in_use(self) -> bool:
        return self._runtime is not None

    @property
    def runtime(self) -> Runtime:
        if self._runtime is None:
            with self._resolving.get():
                if self._runtime is None:
                    self._runtime = copy_context().run(self._resolve)
                    self.declared.in_use = True

        return self._runtime

    def session(self) -> Session:
        return self.database.session()

    def collections(self, ctx: Context) -> Any:
        return self.runtime.catalog.registry.collections(ctx)

    def globals(self, ctx: Context) -> Any:
        return self.runtime.catalog.registry.globals(ctx)

    def _resolve(self) -> Runtime:
        app, settings, store = self.app, self.settings, self.store

        # Engines are found through an app context. This one is dropped with the copied
        # variables, not popped, so that the app sees no teardown without a request.
        app.app_context().push()
        catalog = Catalog.resolve(
            app, self.declared, settings, self.database, self.flags
        )
        concurrency = Concurrency.resolve(settings, self.database.pool_capacity())
        pipeline = Pipeline(settings, self.database, store, concurrency.per_principal)
        keys = _secret_keys(app)
        local_signer = Signer(keys or [secrets.token_bytes()], settings)
        alone = settings.storage_uri == "memory://"
        signer = local_signer if alone else Signer(keys, settings)
        sessions = Sessions(store, signer)

        # Only JSON from an allowed origin gets this far, which no forged form can be.
        if csrf := app.extensions.get("csrf"):
            csrf.exempt(app.blueprints["mcp"])

        for warning in (*settings.warnings, *catalog.warnings, *concurrency.warnings):
            logger.warning("%s", warning)

        for change in settings.late_changes(app.config, app.name):
            logger.warning("%s %s", change, SET_IT_SOONER)

        return Runtime(
            catalog=catalog,
            concurrency=concurrency,
            callers=Callers(app, settings, self.declared.loaders),
            pipeline=pipeline,
            server=Server(catalog, pipeline, store, self.flags, sessions, settings),
            sessions=sessions,
            signer=signer,
            local_signer=local_signer,
            permits=Permits(concurrency.process),
            reserve=Permits(_RESERVE),
            rechecks=PerProcess(lambda: FairSemaphore(_RECHECKS)),
            streams=Permits(settings.max_streams),
        )


def state_of(app: Flask) -> State:
    state = app.extensions.get(EXTENSION_KEY)

    if not isinstance(state, State):
        raise ConfigurationError(
            f"The app {app.name!r} is not an MCP server. Call 'QuestpieMCP(app)' or"
            " 'mcp.init_app(app)' first."
        )

    return state


def _secret_keys(app: Flask) -> list[str | bytes]:
    if not app.secret_key:
        return []

    return [*(app.config.get("SECRET_KEY_FALLBACKS") or ()), app.secret_key]
