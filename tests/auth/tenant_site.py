"""An invoicing app with organisations. Ann is in two, Bob in one, and Eve in none."""

import os
from pathlib import Path
from urllib.parse import urlsplit

import sqlalchemy as sa
from flask import redirect, request, session
from flask_login import login_user

from flask_questpie_mcp import Principal, authenticated, current_principal
from tests.support.apps import User, bare_app, create_all
from tests.support.wire import Wire

#: ``MCP_PUBLIC_URL`` and ``MCP_URL_PATH`` for each place that a tenant can be in.
PLACES = {
    "principal": ("https://example.com/mcp", "/mcp"),
    "host": ("https://<tenant>.example.com/mcp", "/mcp"),
    "path": ("https://example.com/o/<tenant>/mcp", "/o/<tenant>/mcp"),
}
MEMBERS = [("ann", "acme"), ("ann", "globex"), ("bob", "initech")]
USERS = {"access": authenticated, "scopes": False}


def load_token(token):
    """A token is a user's id, and optionally ``@`` and a tenant."""
    id, _, tenant = token.partition("@")
    return Principal(id, scopes=False, tenant=tenant or None)


def own(ctx):
    return {"org": ctx.tenant}


def create_site(place="principal", database="sqlite://", *, access=own, **config):
    """Return the app, with ``mcp``, ``db`` and its models as attributes."""
    usual = {
        "SECRET_KEY": "test",
        "MCP_PUBLIC_URL": PLACES[place][0],
        "MCP_URL_PATH": PLACES[place][1],
        "MCP_COLLECTIONS": {
            "invoices": ["list", "count", "create", "update", "delete"]
        },
        "MCP_BATCH_WRITES": True,
        "MCP_AUDIT": True,
    }
    app, mcp = bare_app("Books", database=database, login=User, **usual | config)
    app.login_manager.login_view = "login"
    db = app.db

    class Membership(db.Model):
        user_id = db.Column(db.String(40), primary_key=True)
        org = db.Column(db.String(40), primary_key=True)

    class Invoice(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        org = db.Column(db.String(40), nullable=False)
        title = db.Column(db.String(80))

    @app.route("/login", methods=["GET", "POST"])
    def login():
        if request.method == "GET":
            return "Log in"

        login_user(User(request.form["name"]))
        return redirect(request.args.get("next", "/login"))

    @mcp.tenant_loader
    def load_tenants(user):
        orgs = sa.select(Membership.org).filter_by(user_id=user.id)
        return {org: f"{org.title()} Ltd" for org in db.session.scalars(orgs)}

    @mcp.tool(**USERS, read_only=True)
    def where(args, ctx):
        return {"tenant": ctx.tenant}

    mcp.token_loader(load_token)
    mcp.collection(
        "invoices",
        Invoice,
        fields=["id", "title"],
        writable=["title"],
        access=access,
        assign=own,
    )
    app.mcp, app.Membership, app.Invoice = mcp, Membership, Invoice
    return app


def fill(app):
    create_all(app, *(app.Membership(user_id=u, org=org) for u, org in MEMBERS))
    return app


def move(app, user, old, new=None):
    """Take a user out of an organisation, and put them in another."""
    with app.app_context():
        app.Membership.query.filter_by(user_id=user, org=old).delete()
        app.db.session.add_all([app.Membership(user_id=user, org=new)] if new else [])
        app.db.session.commit()


def url_of(app, tenant):
    return app.config["MCP_PUBLIC_URL"].replace("<tenant>", tenant)


class TenantWire(Wire):
    """Calls a tenant's URL, if each has its own."""

    def __init__(self, app, token, tenant="acme", **options):
        super().__init__(app, token, **options)
        post, url = self.http.post, urlsplit(url_of(app, tenant))
        self.http.post = lambda path, **sent: post(
            url.path, f"{url.scheme}://{url.netloc}", **sent
        )


def run_recipes(app, *markers):
    """Run the manual's fragments that have these words, as a part of the app."""
    page = (Path(__file__).parents[2] / "docs/tenants.md").read_text("utf-8")
    blocks = [part.partition("```")[0] for part in page.split("```py\n")[1:]]
    names = {"app": app, "db": app.db, "mcp": app.mcp, "Invoice": app.Invoice}
    names |= {"session": session, "current_principal": current_principal}

    for marker in markers:
        [block] = [block for block in blocks if marker in block]
        exec(block, names)

    return names


def create_worker(place):
    env = os.environ
    return create_site(
        place, env["DATABASE"], MCP_SIGN_IN=True, MCP_PUBLIC_URL=env["URL"]
    )
