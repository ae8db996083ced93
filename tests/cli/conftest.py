import pytest

from flask_questpie_mcp import Principal, authenticated
from tests.support.apps import create_all, make_app


@pytest.fixture
def make_notes(tmp_path, dispose_engines):
    """Makes an app where ``ann`` and ``bob`` each have a note that only they see."""

    def make(declaration=None, **config):
        app, mcp = make_app(
            **{
                "database": f"sqlite:///{tmp_path}/notes.db",
                "MCP_ALLOW_ANONYMOUS": False,
                "MCP_COLLECTIONS": {"notes": ["list", "create"]},
            }
            | config
        )
        db = app.db

        class Note(db.Model):
            id = db.Column(db.Integer, primary_key=True)
            owner = db.Column(db.String(20))
            text = db.Column(db.String(80))
            share_token = db.Column(db.String(80))

        @mcp.user_loader
        def load_user(principal: Principal):
            return principal.id if principal.id in ("ann", "bob") else None

        def own(ctx):
            return authenticated(ctx) and Note.owner == ctx.user

        usual = {
            "fields": ["id", "text"],
            "writable": ["text"],
            "assign": lambda ctx: {"owner": ctx.user},
            "access": own,
        }
        mcp.collection("notes", Note, **usual | (declaration or {}))
        create_all(app, *(Note(owner=n, text=f"{n}'s") for n in ("ann", "bob")))
        return app, mcp

    return make
