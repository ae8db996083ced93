"""Find an app's SQLAlchemy session and engines, and close the session after a call."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flask import Flask, g, has_app_context
from sqlalchemy import Dialect, Engine, inspect
from sqlalchemy.orm import Session, scoped_session, sessionmaker
from sqlalchemy.pool import QueuePool
from sqlalchemy.util import ThreadLocalRegistry

from ..compat import max_overflow, open_lite_session
from ..errors import ConfigurationError, logger
from .transaction import listen, roll_back

_OWN_SESSION = "_questpie_mcp_session"


class Database:
    """One app's database, if it has one.

    :param db_session: A ``scoped_session`` or a ``sessionmaker``. Without one, the
        app's Flask-SQLAlchemy or Flask-SQLAlchemy-Lite is looked up on each use,
        since it may be set up after this.
    """

    def __init__(self, app: Flask, db_session: object = None) -> None:
        self._extensions = app.extensions
        self._scoped: scoped_session[Session] | None = None
        self._maker: sessionmaker[Session] | None = None

        if isinstance(db_session, scoped_session):
            self._scoped = db_session
        elif isinstance(db_session, sessionmaker):
            self._maker = db_session
            app.teardown_appcontext(_close_own_session)
        elif db_session is not None:
            raise ConfigurationError(
                "'db_session' must be a scoped_session or a sessionmaker, not"
                f" {type(db_session).__name__}, since calls run side by side. Leave it"
                " out to use Flask-SQLAlchemy's. If your views share one session, also"
                " set MCP_INLINE, or calls will use it from other threads."
            )

        listen()

    def session(self) -> Session:
        """Return the current app context's session."""
        session: Session
        scoped = self._scoped_session()

        if scoped is not None:
            session = scoped()
        elif self._maker is not None:
            session = g.get(_OWN_SESSION) or self._maker()
            setattr(g, _OWN_SESSION, session)
        elif (lite := self._extensions.get("sqlalchemy")) is not None:
            session = lite.session
        else:
            raise ConfigurationError(
                "The app has no database. Set up Flask-SQLAlchemy, or give"
                " QuestpieMCP(app, db_session=...) a scoped_session or a sessionmaker."
            )

        return session

    def existing_session(self) -> Session | None:
        """Return the session if one is open. Never opens one."""
        session: Session | None = None

        if (scoped := self._scoped_session()) is not None:
            session = scoped() if scoped.registry.has() else None
        elif self._maker is not None:
            session = g.get(_OWN_SESSION)
        elif "sqlalchemy" in self._extensions:
            session = open_lite_session()

        return session

    def return_connection(self) -> None:
        """Roll back the session, if one is open, which frees its pooled connection."""
        if (session := self.existing_session()) is not None:
            roll_back(session)

    def dialect_for(self, model: type[Any]) -> Dialect | None:
        """Return the dialect of a model's database, if known outside a request."""
        dialects = {engine.dialect.name: engine.dialect for engine in self.engines()}

        if len(dialects) == 1:
            return dialects.popitem()[1]

        try:
            scoped = self._scoped_session()
            maker = self._maker if scoped is None else scoped.session_factory

            with (maker or self._extensions["sqlalchemy"].sessionmaker)() as session:
                return session.get_bind(inspect(model)).dialect
        except Exception:
            # The app binds its sessions later, or by something in the request.
            logger.debug("The database of %s is unknown.", model, exc_info=True)
            return None

    def default_engine(self) -> Engine | None:
        """Return the engine of models with no bind key, if the app has a database."""
        maker = self._maker if self._scoped is None else self._scoped.session_factory

        if maker is None and "sqlalchemy" not in self._extensions:
            return None

        bind = getattr(maker, "kw", {}).get("bind")

        if bind is None and (db := self._extensions.get("sqlalchemy")) is not None:
            bind = db.engines.get(None) or db.engines.get("default")

        if bind is None:
            raise ConfigurationError(
                "The extension's tables need a default engine. Set"
                " SQLALCHEMY_DATABASE_URI, or give the sessionmaker a 'bind'."
            )

        engine: Engine = bind.engine
        return engine

    def pool_capacity(self) -> int | None:
        """Return the connection limit of the smallest pool, if any pool has one."""
        return min(filter(None, map(_capacity, self.engines())), default=None)

    @contextmanager
    def suspend_session(self) -> Iterator[None]:
        """End this request's transaction, and keep its session from an inner request.

        Calls that each held one connection while waiting for a second could deadlock
        on the pool.
        """
        outer, scoped = self.existing_session(), self._scoped

        if outer is not None:
            roll_back(outer)

        if scoped is None:
            yield
            return

        # Unless it is scoped to the app context, both requests would get one session.
        scoped.registry.clear()

        try:
            yield
        finally:
            scoped.remove()

            if outer is not None:
                scoped.registry.set(outer)

    def release(self) -> None:
        """Close the session that a worker would otherwise reuse in its next call."""
        scoped = self._scoped

        if scoped is None:
            return

        # Any app context here is someone else's, and so is a session scoped to it.
        if has_app_context() and not isinstance(scoped.registry, ThreadLocalRegistry):
            return

        try:
            if not scoped.registry.has():
                return
        except (RuntimeError, LookupError, AttributeError):
            return  # It was scoped to the app context, which is gone.

        try:
            scoped.remove()
        except Exception:
            scoped.registry.clear()
            logger.exception("The database session could not be closed.")

    def _scoped_session(self) -> scoped_session[Session] | None:
        if self._scoped is not None or self._maker is not None:
            return self._scoped

        # Flask-SQLAlchemy's is an attribute. Lite's is a property that opens a session.
        db = self._extensions.get("sqlalchemy")
        session = None if db is None else vars(db).get("session")
        return session if isinstance(session, scoped_session) else None

    def engines(self) -> list[Engine]:
        """Return the session's engines. Needs an app context."""
        maker = self._maker if self._scoped is None else self._scoped.session_factory
        options = getattr(maker, "kw", {})
        binds = [options.get("bind"), *(options.get("binds") or {}).values()]

        if not any(binds) and (db := self._extensions.get("sqlalchemy")) is not None:
            binds = list(db.engines.values())

        return [bind for bind in binds if isinstance(bind, Engine)]


def _capacity(engine: Engine) -> int | None:
    pool = engine.pool

    if not isinstance(pool, QueuePool) or not pool.size():
        return None

    overflow = max_overflow(pool)
    return None if overflow < 0 else pool.size() + overflow


def _close_own_session(error: BaseException | None) -> None:
    if (session := g.pop(_OWN_SESSION, None)) is not None:
        session.close()
