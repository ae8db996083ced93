"""An app with one table, for each way in which an app may hold its session."""

import threading

import flask_sqlalchemy
import pytest
import sqlalchemy as sa
from flask import g, request
from sqlalchemy import orm

from tests.support.apps import make_app
from tests.support.waiting import PATIENCE, eventually
from tests.support.wire import Wire

LITE = pytest.param("lite", marks=pytest.mark.flask3)
STYLES = ["flask-sqlalchemy", LITE, "scoped_session", "sessionmaker"]

#: Long enough for a call to reach its handler on a busy machine.
DEADLINE_MS = 750


class Base(orm.DeclarativeBase):
    pass


class Note(Base):
    __tablename__ = "note"
    __table_args__ = (sa.CheckConstraint("stars <= 5", name="secret_check"),)

    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    text: orm.Mapped[str] = orm.mapped_column(sa.String(20), unique=True)
    stars: orm.Mapped[int] = orm.mapped_column(default=0)
    parent_id: orm.Mapped[int | None] = orm.mapped_column(sa.ForeignKey("note.id"))
    version: orm.Mapped[int] = orm.mapped_column(server_default="1")

    __mapper_args__ = {"version_id_col": version}


class Site:
    """By default the pool has one connection, so every request inherits the last's."""

    def __init__(self, url, style="flask-sqlalchemy", *, pool=None, **config):
        pool = {"pool_size": 1, "max_overflow": 0, "pool_timeout": 10} | (pool or {})
        config.setdefault("MCP_MAX_CONCURRENCY", 4)
        self.db = self.factory = None

        if style in ("scoped_session", "sessionmaker"):
            self.engine = sa.create_engine(url, **pool)
            self.factory = orm.sessionmaker(self.engine)

            if style == "scoped_session":
                self.factory = orm.scoped_session(self.factory)

        self.app, self.mcp = make_app(db_session=self.factory, **config)
        self._ended = threading.Semaphore(0)
        # The first to be registered is the last to run.
        self.app.teardown_request(self._note_request)
        self.app.teardown_appcontext(self._note_end)

        if style == "lite":
            import flask_sqlalchemy_lite

            self.app.config["SQLALCHEMY_ENGINES"] = {"default": {"url": url, **pool}}
            self.db = flask_sqlalchemy_lite.SQLAlchemy(self.app)
        elif style == "flask-sqlalchemy":
            self.app.config["SQLALCHEMY_DATABASE_URI"] = url
            self.db = flask_sqlalchemy.SQLAlchemy(self.app, engine_options=pool)

        if self.db is not None:
            with self.app.app_context():
                self.engine = self.db.engine

        Base.metadata.create_all(self.engine)
        self._observer = sa.create_engine(url, poolclass=sa.NullPool)
        self.wire = Wire(self.app, "ann")

    def tool(self, **options):
        return self.mcp.tool(access=True, scopes=False, **options)

    def fail(self, name, arguments=None):
        """The details of a failed call's error, once its request has ended too."""
        self.wire.tools()

        while self._ended.acquire(blocking=False):
            pass

        result = self.wire.call(name, arguments)
        assert result.get("isError"), result
        assert self._ended.acquire(timeout=PATIENCE)
        return result["_meta"]["questpie/error"] | {
            "text": result["content"][0]["text"]
        }

    def _note_request(self, error):
        g.is_call = "Mcp-Name" in request.headers

    def _note_end(self, error):
        if g.get("is_call"):
            self._ended.release()

    def stored(self):
        """What is committed, once the pool's next user has committed too."""
        with self.engine.begin() as connection:
            connection.execute(sa.select(1))

        with self._observer.connect() as connection:
            return connection.scalars(sa.select(Note.text).order_by(Note.text)).all()


def once_free(wire, name):
    """Call a tool as soon as a permit is free. Nothing else tells a client when."""

    def unless_busy():
        result = wire.call(name)
        code = result.get("_meta", {}).get("questpie/error", {}).get("code")
        return code != "busy" and result

    return eventually(unless_busy, pause=0.01)
