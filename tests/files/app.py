"""An app with an export, downloads and an import view, here or in a server."""

import hashlib
import os
from decimal import Decimal

import sqlalchemy as sa
from flask import request
from marshmallow import fields
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

from flask_questpie_mcp import Principal
from tests.support.apps import OPEN, bare_app


class Base(DeclarativeBase):
    pass


class Invoice(Base):
    __tablename__ = "invoices"
    id: Mapped[int] = mapped_column(primary_key=True)
    owner: Mapped[str] = mapped_column(sa.String(20), default="ann")
    note: Mapped[str | None] = mapped_column(sa.Text)
    total: Mapped[Decimal | None] = mapped_column(sa.Numeric(10, 2))


class Token(Base):
    __tablename__ = "tokens"
    id: Mapped[str] = mapped_column(sa.String(20), primary_key=True)
    user: Mapped[str] = mapped_column(sa.String(20))
    client: Mapped[str | None] = mapped_column(sa.String(20))
    tenant: Mapped[str | None] = mapped_column(sa.String(20))
    scopes: Mapped[str | None] = mapped_column(sa.Text)


def create_app(url, stall_seconds=None, **config):
    engine = sa.create_engine(url)
    sessions = sessionmaker(engine)
    usual = {
        "SECRET_KEY": "test",
        "MCP_APP_ID": "files",
        "MCP_PUBLIC_URL": f"{os.environ.get('SERVER_ORIGIN', 'http://localhost')}/mcp",
        "MCP_COLLECTIONS": {"invoices": ["list", "export"]},
        "MCP_ROUTES": ["import_file"],
        "MCP_UPLOADS": True,
    }
    app, mcp = bare_app(db_session=sessions, **usual | config)
    app.engine, app.mcp = engine, mcp

    if stall_seconds:
        from flask_questpie_mcp.transports import streaming

        streaming._STALL_SECONDS = stall_seconds

    @mcp.token_loader
    def load_token(id):
        with sessions() as session:
            if token := session.get(Token, id):
                scopes = False if token.scopes is None else token.scopes
                return Principal(
                    token.user,
                    scopes=scopes,
                    client_id=token.client,
                    tenant=token.tenant,
                )

    mcp.collection(
        "invoices",
        Invoice,
        access={"read": lambda ctx: {"owner": ctx.principal.id}},
        fields=["id", "note", "total"],
        search=["note"],
        field_access={"total": {"read": lambda ctx: ctx.principal.client_id is None}},
    )

    @app.post("/import")
    @mcp.expose(form={"file": fields.Raw(metadata={"type": "file"})}, **OPEN)
    def import_file():
        file, digest = request.files["file"], hashlib.sha256()

        while chunk := file.read(1 << 16):
            digest.update(chunk)

        return {"name": file.filename, "type": file.mimetype, "sha": digest.hexdigest()}

    @app.get("/held")
    def held():
        return {"connections": engine.pool.checkedout()}

    return app


def prepare(app):
    Base.metadata.create_all(app.engine)
    app.mcp.metadata.create_all(app.engine)
    run(app, sa.insert(Token), [{"id": n, "user": n} for n in ("ann", "bob")])
    return app


def run(app, statement, rows=None):
    """The rows that a statement gives, past the extension."""
    with app.engine.begin() as connection:
        result = connection.execute(statement, rows)
        return [tuple(row) for row in result] if result.returns_rows else None


def add_invoices(app, count, note="n"):
    rows = [{"id": n, "note": note, "total": n % 7} for n in range(1, count + 1)]
    run(app, sa.insert(Invoice), rows)


def sha(content):
    return hashlib.sha256(content).hexdigest()
