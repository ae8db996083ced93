"""``flask mcp scaffold``."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import click
import sqlalchemy as sa
from flask import Flask
from sqlalchemy.orm import scoped_session, sessionmaker

from ..data.collection_options import Declaration
from ..settings import EXTENSION_KEY
from ._options import load_app
from ._output import echo_err, result_writer
from ._scaffold.collections import collection_name, draft_collection, is_usable
from ._scaffold.models import NO_MODELS, find_models
from ._scaffold.namespace import Namespace
from ._scaffold.views import draft_views

_ADVICE = """\
# access=False denies every caller. To allow access, give it a rule that returns a
# filter, such as access={"read": lambda ctx: {"owner_id": ctx.user.id}}."""

_SKELETON = '''\
# Unless the app uses Flask-Login, load the caller and log it in for the views.
#
# from flask import session
#
# @{mcp}.user_loader
# def load_mcp_user(principal):
#     return ...  # The user whose id is principal.id, or None. It becomes ctx.user.
#
# @{mcp}.before_route
# def log_in_mcp_caller(ctx):
#     session["user_id"] = ctx.principal.id


# access=False denies every caller. To allow access, give it a rule, such as
# flask_questpie_mcp.authenticated.
@{mcp}.tool(access=False, scopes="example:read", read_only=True)
def example_tool(args, ctx):
    """Say what the tool does, for the model that chooses it."""
    return {{"caller": ctx.principal.id}}'''


@click.command()
@click.argument("names", metavar="[MODEL]...", nargs=-1)
def scaffold(names: Sequence[str]) -> None:
    """Print declarations for the app's models and views, ready to paste.

    They release only the models' read operations, and deny every caller until you add a
    rule. An app without models also gets a skeleton for tools.
    """
    with result_writer() as write:
        app = load_app()

        if not (found := find_models(names)):
            echo_err(NO_MODELS)
            write(_script(app, [], {}, skeleton=True))
            return

        endpoint = app.extensions.get(EXTENSION_KEY)
        declared = (
            {**endpoint.declared.globals, **endpoint.declared.collections}
            if endpoint
            else {}
        )
        known = {each.model for each in declared.values()}
        models = [model for model in found if names or model not in known]
        models = [model for model in models if is_usable(model)]

        if not models:
            echo_err("There is no model left to declare.")

        if script := _script(app, models, declared, views=not names):
            write(script)


def _script(
    app: Flask,
    models: Sequence[type[Any]],
    declared: Mapping[str, Declaration],
    *,
    views: bool = True,
    skeleton: bool = False,
) -> str:
    namespace = Namespace.of(app)
    near = [namespace.module, *(model.__module__ for model in models)]
    own_name = namespace.find(lambda value: value is app, ())
    app_name = own_name or "app"
    named: dict[str, type[Any]] = {}

    for model in models:
        named[collection_name(model, [*declared, *named])] = model

    release = _release(app, app_name, named)

    if EXTENSION_KEY in app.extensions:
        mcp = namespace.find(_is_extension, near) or "mcp"
        head = (
            "# Put this before QuestpieMCP(app) or init_app(app), which reads it.\n"
            f"{release}\n\n# Put the rest after it, above any app.run()."
        )
        setup = ""
    else:
        mcp = "mcp" if "mcp" not in namespace.names else "mcp_server"
        namespace.imports.append("from flask_questpie_mcp import QuestpieMCP")
        session = _session_argument(app, namespace, near) if models else ""
        place = (
            f"at the end of {namespace.module!r}, above any app.run()"
            if own_name
            else f"before 'return app' in the factory of {namespace.module!r}"
        )
        head = f"# Paste this {place}."
        setup = f"{release}\n{mcp} = QuestpieMCP({app_name}{session})"

    names = {d.model: name for name, d in declared.items() if d.kind == "collections"}
    names |= {model: name for name, model in named.items()}
    declarations = [draft_collection(mcp, model, names, namespace) for model in models]
    body = [_ADVICE, *declarations] if models else []

    if skeleton:
        body.append(_SKELETON.format(mcp=mcp) + "\n")

    if views:
        endpoint = app.extensions.get(EXTENSION_KEY)
        routes = endpoint.declared.routes if endpoint else []
        body.append(draft_views(app, mcp, routes, namespace))

    if not any(body):
        return ""

    return "\n\n".join(filter(None, [head, "\n".join(namespace.imports), setup, *body]))


def _release(app: Flask, app_name: str, collections: Collection[str]) -> str:
    if collections:
        key = f'{app_name}.config["MCP_COLLECTIONS"]'
        kept = [f"    **{key},"] if app.config.get("MCP_COLLECTIONS") else []
        added = [f'    "{name}": ["list", "count", "get"],' for name in collections]
        return "\n".join([f"{key} = {{", *kept, *added, "}"])

    if "MCP_ROUTES" in app.config:
        return "# MCP_ROUTES is set already."

    return f'{app_name}.config["MCP_ROUTES"] = []'


def _is_extension(value: object) -> bool:
    return any(base.__name__ == "QuestpieMCP" for base in type(value).__mro__)


def _session_argument(app: Flask, namespace: Namespace, near: Sequence[str]) -> str:
    """Return ``db_session=``, if the extension can't find the app's session itself."""
    if "sqlalchemy" in app.extensions:
        return ""

    for kind in (scoped_session, sessionmaker, sa.Engine):
        # Not 'isinstance', which would make a proxy look up the request.
        name = namespace.find(lambda v: issubclass(type(v), kind), near)  # noqa: B023

        if name and kind is sa.Engine:
            namespace.imports.append("from sqlalchemy.orm import sessionmaker")
            return f", db_session=sessionmaker({name})"

        if name:
            return f", db_session={name}"

    echo_err("Found no session. Add db_session=, a scoped_session or a sessionmaker.")
    return ""
