"""``flask mcp scaffold``."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import click
import sqlalchemy as sa
from flask import Flask
from sqlalchemy.orm import scoped_session, sessionmaker

from ..data.collection_options import Declaration, declare
from ..data.mapping.entities import resolve
from ..errors import ConfigurationError
from ..server.state import EXTENSION_KEY
from ._options import load_app
from ._output import echo_err, result_writer
from ._scaffold_models import NO_MODELS, Namespace, find_models, table_of
from ._scaffold_options import draft_linkable, draft_relations, draft_search
from ._scaffold_views import view_drafts
from ._secret_names import looks_secret

_WIDTH = 88
#: Leaves room for the longest operation within a portable tool name.
_MAX_NAME_LENGTH = 30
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

        state = app.extensions.get(EXTENSION_KEY)
        declared = (
            {**state.declared.globals, **state.declared.collections} if state else {}
        )
        known = {each.model for each in declared.values()}
        models = [model for model in found if names or model not in known]
        models = [model for model in models if _is_usable(model)]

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
        named[_collection_name(model, [*declared, *named])] = model

    release = _release(app, app_name, named)

    if EXTENSION_KEY in app.extensions:
        mcp = namespace.find(_is_extension, near) or "mcp"
        head = (
            "# Put this before QuestpieMCP(app) or init_app(app), which reads it.\n"
            f"{release}\n\n# Put the rest after it."
        )
        setup = ""
    else:
        mcp = "mcp" if "mcp" not in namespace.names else "mcp_server"
        namespace.imports.append("from flask_questpie_mcp import QuestpieMCP")
        session = _session_argument(app, namespace, near) if models else ""
        place = "at the end of" if own_name else "before 'return app' in the factory of"
        head = f"# Paste this {place} {namespace.module!r}."
        setup = f"{release}\n{mcp} = QuestpieMCP({app_name}{session})"

    names = {d.model: name for name, d in declared.items() if d.kind == "collections"}
    names |= {model: name for name, model in named.items()}
    declarations = [_declaration(mcp, model, names, namespace) for model in models]
    body = [_ADVICE, *declarations] if models else []

    if skeleton:
        body.append(_SKELETON.format(mcp=mcp) + "\n")

    if views:
        state = app.extensions.get(EXTENSION_KEY)
        routes = state.declared.routes if state else []
        body.append(view_drafts(app, mcp, routes, namespace))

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


def _declaration(
    mcp: str, model: type[Any], names: Mapping[Any, str], namespace: Namespace
) -> str:
    attributes = sa.inspect(model).column_attrs
    secret = [key for key, each in attributes.items() if _is_secret(key, each.columns)]
    unsupported = [key for key in attributes.keys() if _problem(model, [key])]
    fields = [key for key in attributes.keys() if key not in (*secret, *unsupported)]
    found = namespace.find(lambda value: value is model, [model.__module__])
    lines = [
        f"{mcp}.collection(",
        f'    "{names[model]}",',
        f"    {found or model.__name__},",
    ]

    if secret:
        lines.append(f"    # Left out because they look secret: {', '.join(secret)}")

    if unsupported:
        lines.append(
            f"    # Left out because they have no JSON form: {', '.join(unsupported)}"
        )

    lines += _option("fields", "[]", map(_quote, fields))

    if search := draft_search(model, fields):
        lines += _option("search", "[]", map(_quote, search))

    if relations := draft_relations(model, names):
        pairs = (f"{_quote(key)}: {_quote(name)}" for key, name in relations.items())
        lines += _option("relations", "{}", pairs)

    if linkable := draft_linkable(model, relations):
        lines.append("    # Replace False with a rule for the rows that may be linked.")
        lines += _option(
            "linkable", "{}", (f"{_quote(key)}: False" for key in linkable)
        )

    return "\n".join([*lines, "    access=False,", ")"])


def _quote(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def _option(name: str, brackets: str, items: Iterable[str]) -> list[str]:
    start, end, items = f"    {name}={brackets[0]}", f"{brackets[1]},", list(items)

    if len(line := f"{start}{', '.join(items)}{end}") <= _WIDTH:
        return [line]

    return [start, *(f"        {each}," for each in items), f"    {end}"]


def _is_secret(attribute: str, columns: Sequence[Any]) -> bool:
    names = [column.name for column in columns if isinstance(column, sa.Column)]
    # The class of a PasswordType or an EncryptedType says so, whatever the name.
    types = [type(column.type).__name__ for column in columns]
    return any(map(looks_secret, [attribute, *names, *types])) or any(
        "Encrypted" in name for name in types
    )


def _is_usable(model: type[Any]) -> bool:
    if problem := _problem(model, []):
        echo_err(f"Left out {model.__name__} because of its primary key. {problem}")

    return problem is None


def _problem(model: type[Any], fields: list[str]) -> str | None:
    """Return the error that declaring these fields would raise, if any."""
    try:
        resolve(declare("collections", "model", model, access=False, fields=fields))
    except ConfigurationError as error:
        return str(error)

    return None


def _collection_name(model: type[Any], taken: Collection[str]) -> str:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", table_of(model) or model.__name__)
    stem = re.sub(r"[^a-z0-9]+", "_", words.lower()).lstrip("_0123456789")
    name = stem = stem[:_MAX_NAME_LENGTH].rstrip("_") or "rows"
    number = 1

    while name in taken:
        number += 1
        name = f"{stem}_{number}"

    return name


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
