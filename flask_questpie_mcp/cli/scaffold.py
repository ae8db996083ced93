"""``flask mcp scaffold``."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import click
import sqlalchemy as sa
from flask import Flask
from sqlalchemy.orm import scoped_session, sessionmaker

from ..data.declarations import declare
from ..data.entities import resolve
from ..errors import ConfigurationError
from ..server.state import EXTENSION_KEY
from .callers import load_app
from .models import NO_MODELS, Namespace, find_models, table_of
from .output import remark, results
from .secrecy import looks_secret
from .skeleton import skeleton

_WIDTH = 88
#: Leaves room for the longest operation within a portable tool name.
_LONGEST_NAME = 30
_ADVICE = """\
# access=False allows nobody. To open a collection, give it a rule, such as
# access={"read": lambda ctx: Model.owner_id == ctx.user.id}."""


@click.command()
@click.argument("names", metavar="[MODEL]...", nargs=-1)
def scaffold(names: Sequence[str]) -> None:
    """Print declarations for the app's models, ready to paste.

    They release only reads, and allow nobody until you give them a rule. An app
    without models gets a skeleton for tools and routes.
    """
    with results() as write:
        app = load_app()

        if not (found := find_models(names)):
            remark(NO_MODELS)
            write(_script(app, [], ()))
            return

        state = app.extensions.get(EXTENSION_KEY)
        declared = (
            {**state.declared.globals, **state.declared.collections} if state else {}
        )
        known = {each.model for each in declared.values()}
        models = [model for model in found if names or model not in known]
        models = [model for model in models if _is_usable(model)]

        if models:
            write(_script(app, models, declared))
        else:
            remark("There is no model left to declare.")


def _script(app: Flask, models: Sequence[type[Any]], taken: Collection[str]) -> str:
    namespace = Namespace.of(app)
    near = [namespace.module, *(model.__module__ for model in models)]
    own_name = namespace.find(lambda value: value is app, ())
    app_name = own_name or "app"
    named: dict[str, type[Any]] = {}

    for model in models:
        named[_collection_name(model, [*taken, *named])] = model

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

    declarations = [_declaration(mcp, *each, namespace) for each in named.items()]
    body = [_ADVICE, *declarations] if models else [skeleton(app, mcp)]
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


def _declaration(mcp: str, name: str, model: type[Any], namespace: Namespace) -> str:
    attributes = sa.inspect(model).column_attrs
    secret = [key for key, each in attributes.items() if _is_secret(key, each.columns)]
    odd = [key for key in attributes.keys() if _problem(model, [key])]
    fields = [key for key in attributes.keys() if key not in (*secret, *odd)]
    found = namespace.find(lambda value: value is model, [model.__module__])
    lines = [f"{mcp}.collection(", f'    "{name}",', f"    {found or model.__name__},"]

    if secret:
        lines.append(f"    # Left out, as secret-looking: {', '.join(secret)}")

    if odd:
        lines.append(f"    # Left out, as having no JSON form: {', '.join(odd)}")

    return "\n".join([*lines, *_fields(fields), "    access=False,", ")"])


def _fields(names: Sequence[str]) -> Iterator[str]:
    quoted = [json.dumps(name, ensure_ascii=False) for name in names]
    line = f"    fields=[{', '.join(quoted)}],"

    if len(line) <= _WIDTH:
        yield line
    else:
        yield from ("    fields=[", *(f"        {each}," for each in quoted), "    ],")


def _is_secret(attribute: str, columns: Sequence[Any]) -> bool:
    names = [column.name for column in columns if isinstance(column, sa.Column)]
    return any(map(looks_secret, [attribute, *names]))


def _is_usable(model: type[Any]) -> bool:
    if problem := _problem(model, []):
        remark(f"Left out {model.__name__}, for its key. {problem}")

    return problem is None


def _problem(model: type[Any], fields: list[str]) -> str | None:
    """Why the catalog would refuse these fields, found by trying them."""
    try:
        resolve(declare("collections", "model", model, access=False, fields=fields))
    except ConfigurationError as error:
        return str(error)

    return None


def _collection_name(model: type[Any], taken: Collection[str]) -> str:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", table_of(model) or model.__name__)
    stem = re.sub(r"[^a-z0-9]+", "_", words.lower()).lstrip("_0123456789")
    name = stem = stem[:_LONGEST_NAME].rstrip("_") or "rows"
    number = 1

    while name in taken:
        number += 1
        name = f"{stem}_{number}"

    return name


def _is_extension(value: object) -> bool:
    return any(base.__name__ == "QuestpieMCP" for base in type(value).__mro__)


def _session_argument(app: Flask, namespace: Namespace, near: Sequence[str]) -> str:
    """``db_session=``, for an app whose session the extension can't find by itself."""
    if "sqlalchemy" in app.extensions:
        return ""

    for kind in (scoped_session, sessionmaker, sa.Engine):
        # Not 'isinstance', which would have a proxy look for its request.
        name = namespace.find(lambda v: issubclass(type(v), kind), near)  # noqa: B023

        if name and kind is sa.Engine:
            namespace.imports.append("from sqlalchemy.orm import sessionmaker")
            return f", db_session=sessionmaker({name})"

        if name:
            return f", db_session={name}"

    remark("Found no session. Add db_session=, a scoped_session or a sessionmaker.")
    return ""
