"""``flask mcp scaffold``, which drafts declarations for the app's models.

A draft uses the names in the module that creates the app, and adds the imports that it
needs. It denies every caller until someone gives it a rule.
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import click
import sqlalchemy as sa
from flask import Flask
from sqlalchemy.orm import Mapper, Session, scoped_session, sessionmaker

from ..auth.rule_lint import is_a
from ..collections.declare import Declaration, declare
from ..collections.entities import Entity, resolve
from ..config import EXTENSION_KEY
from ..errors import ConfigurationError, suggest
from .scaffold_views import draft_views
from .support import LINE_WIDTH, echo_err, load_app, looks_secret, result_writer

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

    MODEL is a class or table name. Columns that look secret, by name or type, or that
    have no JSON form are left out and named in a comment. A view's draft is guessed
    from its code and templates, and is a comment if nothing is found.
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

    values = [*namespace.names.values(), *(value for _, _, value in _nearby(near))]
    engines = [*filter(None, map(_bind, values))] or [
        value for value in values if is_a(value, sa.Engine)
    ]

    if len({each.engine.url for each in engines}) > 1:
        echo_err("Found several databases. Add db_session=, for the models' own.")
        return ""

    for kind in (scoped_session, sessionmaker, sa.Engine):
        name = namespace.find(lambda value: is_a(value, kind), near)  # noqa: B023

        if name and kind is sa.Engine:
            namespace.imports.append("from sqlalchemy.orm import sessionmaker")
            return f", db_session=sessionmaker({name})"

        if name:
            return f", db_session={name}"

    echo_err("Found no session. Add db_session=, a scoped_session or a sessionmaker.")
    return ""


def _bind(value: Any) -> Any:
    """Return what a session or a factory of sessions is bound to."""
    if is_a(value, scoped_session):
        value = value.session_factory

    if is_a(value, sessionmaker):
        return value.kw.get("bind")

    return value.bind if is_a(value, Session) else None


@dataclass
class Namespace:
    """The names defined in the module that creates the app, and the imports to add."""

    module: str
    names: dict[str, Any]
    imports: list[str]

    @classmethod
    def of(cls, app: Flask) -> Namespace:
        module = app.import_name

        # An import name need not be a module's, so look for the app itself.
        if not _globals(module).keys() & {"create_app", "make_app"}:
            holders = (m for m in [module, *sys.modules] if _holds(m, app))
            module = next(holders, module)

        return cls(module, dict(_globals(module)), [])

    def find(self, matches: Callable[[Any], bool], near: Iterable[str]) -> str | None:
        """Name a matching value, importing it from a package in ``near`` if needed."""
        for name, value in self.names.items():
            if matches(value):
                return name

        for module, name, value in _nearby(near):
            if matches(value):
                return self._import(module, name, value)

        return None

    def _import(self, module: str, name: str, value: Any) -> str:
        alias = name

        if name in self.names:
            alias = f"{module.replace('.', '_')}_{name}"

        self.names[alias] = value
        renamed = f" as {alias}" if alias != name else ""
        self.imports.append(f"from {module} import {name}{renamed}")
        return alias


def _nearby(near: Iterable[str]) -> Iterator[tuple[str, str, Any]]:
    """Yield the module, name and value of each global in these modules' packages."""
    packages = {module.partition(".")[0] for module in near}

    for module in [*near, *sys.modules]:
        if module.partition(".")[0] in packages:
            for name, value in _globals(module).items():
                yield module, name, value


def _globals(module: str) -> dict[str, Any]:
    return getattr(sys.modules.get(module), "__dict__", {})


def _holds(module: str, app: Flask) -> bool:
    return any(value is app for value in list(_globals(module).values()))


NO_MODELS = (
    "Loading the app imported no SQLAlchemy model. If it has any, import them where the"
    " app is created."
)


def find_models(names: Sequence[str]) -> list[type[Any]]:
    """Return the models with these class or table names, or all if none are given."""
    models = sorted(_mapped_classes(), key=lambda m: (m.__module__, m.__name__))

    if names and not models:
        raise click.ClickException(NO_MODELS)

    chosen = [] if names else models

    for name in names:
        matches = [model for model in models if name.lower() in _aliases(model)]

        if not matches:
            known = [model.__name__ for model in models]
            raise click.ClickException(
                f"There is no model {name!r}.{suggest(name, known)} The app has:"
                f" {', '.join(known)}."
            )

        chosen += matches

    return list(dict.fromkeys(chosen))


def table_of(model: type[Any]) -> str | None:
    """Return the name of the model's table, unless it shares its parent's."""
    mapper = sa.inspect(model)
    table = mapper.local_table
    return table.name if isinstance(table, sa.Table) and not mapper.single else None


def _aliases(model: type[Any]) -> set[str]:
    name = model.__name__
    names = (name, f"{model.__module__}.{name}", table_of(model) or name)
    return {each.lower() for each in names}


def _mapped_classes() -> list[type[Any]]:
    """SQLAlchemy has no public list of its registries, so inspect every class."""
    seen: dict[int, type[Any]] = {}
    pending: list[type[Any]] = [object]

    while pending:
        for child in type.__subclasses__(pending.pop()):
            if id(child) not in seen:
                seen[id(child)] = child
                pending.append(child)

    return [
        each
        for each in seen.values()
        if "__mapper__" in vars(each)
        and isinstance(sa.inspect(each, raiseerr=False), Mapper)
    ]


#: Leaves room for the longest operation within a portable tool name.
_MAX_NAME_LENGTH = 30
_MAX_SEARCH_FIELDS = 4
#: Fields by which people usually look a record up.
_SEARCH_FIELD_NAME = re.compile(
    r"name|title|subject|label|e_?mail|company|headline|sku|^(first|last)$", re.I
)


def draft_collection(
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

    if search := _search_fields(model, fields):
        lines += _option("search", "[]", map(_quote, search))

    if relations := _relations(model, names):
        pairs = (f"{_quote(key)}: {_quote(name)}" for key, name in relations.items())
        lines += _option("relations", "{}", pairs)

    if linkable := _linkable(model, relations):
        lines.append("    # Replace False with a rule for the rows that may be linked.")
        lines += _option(
            "linkable", "{}", (f"{_quote(key)}: False" for key in linkable)
        )

    return "\n".join([*lines, "    access=False,", ")"])


def is_usable(model: type[Any]) -> bool:
    if problem := _problem(model, []):
        echo_err(f"Left out {model.__name__} because of its primary key. {problem}")

    return problem is None


def collection_name(model: type[Any], taken: Collection[str]) -> str:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", table_of(model) or model.__name__)
    stem = re.sub(r"[^a-z0-9]+", "_", words.lower()).lstrip("_0123456789")
    name = stem = stem[:_MAX_NAME_LENGTH].rstrip("_") or "rows"
    number = 1

    while name in taken:
        number += 1
        name = f"{stem}_{number}"

    return name


def _relations(model: type[Any], names: Mapping[Any, str]) -> dict[str, str]:
    """Map each relationship that leads to a collection to that collection's name."""
    mapper: Mapper[Any] = sa.inspect(model)
    return {
        each.key: names[each.mapper.class_]
        for each in mapper.relationships
        if each.entity is each.mapper and each.mapper.class_ in names
    }


def _linkable(model: type[Any], relations: Collection[str]) -> list[str]:
    """Return the many-to-many relations that can be written."""
    return [
        each.key
        for each in sa.inspect(model).relationships
        if each.key in relations
        and each.secondary is not None
        and each.uselist
        and not each.viewonly
    ]


def _search_fields(model: type[Any], fields: list[str]) -> list[str]:
    """Return the text fields that look like names, or else the first few."""
    entity = _resolve(model, fields)
    texts = [
        name
        for name, field in entity.fields.items()
        if field.kind.name == "text"
        and "contains" in field.operators
        and field.column is not None
        and not field.column.foreign_keys
        and field.column is not entity.mapper.polymorphic_on
    ]
    named = [name for name in texts if _SEARCH_FIELD_NAME.search(name)]
    return (named or texts)[:_MAX_SEARCH_FIELDS]


def _quote(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def _option(name: str, brackets: str, items: Iterable[str]) -> list[str]:
    start, end, items = f"    {name}={brackets[0]}", f"{brackets[1]},", list(items)

    if len(line := f"{start}{', '.join(items)}{end}") <= LINE_WIDTH:
        return [line]

    return [start, *(f"        {each}," for each in items), f"    {end}"]


def _is_secret(attribute: str, columns: Sequence[Any]) -> bool:
    names = [column.name for column in columns if isinstance(column, sa.Column)]
    # The class of a PasswordType or an EncryptedType says so, whatever the name.
    types = [type(column.type).__name__ for column in columns]
    return any(map(looks_secret, [attribute, *names, *types])) or any(
        "Encrypted" in name for name in types
    )


def _problem(model: type[Any], fields: list[str]) -> str | None:
    """Return the error that declaring these fields would raise, if any."""
    try:
        _resolve(model, fields)
    except ConfigurationError as error:
        return str(error)

    return None


def _resolve(model: type[Any], fields: list[str]) -> Entity:
    return resolve(declare("collections", "model", model, access=False, fields=fields))
