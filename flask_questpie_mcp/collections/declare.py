"""Validate the arguments of ``mcp.collection`` and ``mcp.global_``.

The model is not inspected here. Its relationships may name classes that are not
imported yet, so that waits for the catalog.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import sqlalchemy as sa
from sqlalchemy.orm import Mapper

from ..context import Context
from ..errors import ConfigurationError
from ..release import (
    Approver,
    Rule,
    check_approver,
    check_keys,
    check_names,
    check_rule,
    operations_of,
    takes,
)
from ..schema import is_model

if TYPE_CHECKING:
    from typing_extensions import Unpack


Kind = Literal["collections", "globals"]
Hook = Callable[[Any, str, Context], object]

# Short enough that the longest tool name is one that the specification allows.
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,120}")


class CollectionOptions(TypedDict, total=False):
    """The keyword arguments of ``mcp.collection`` and ``mcp.global_``."""

    fields: Collection[str] | None
    schema: Any
    writable: Collection[str]
    assign: Callable[[Context], Mapping[str, Any]] | None
    field_access: Mapping[str, Mapping[str, Rule]] | None
    relations: Mapping[str, str] | None
    search: Collection[str]
    linkable: Mapping[str, Rule] | None
    confirm: Collection[str]
    approver: Approver | None
    perform: Mapping[str, Callable[[Any, Context], object]] | None
    before_write: Hook | None
    after_commit: Hook | None
    description: str | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Declaration:
    kind: Kind
    name: str
    model: type[Any]
    #: A rule for every action of the kind: ``False`` where none was given.
    access: Mapping[str, Rule]
    fields: tuple[str, ...] | None
    schema: Any
    writable: tuple[str, ...]
    assign: Callable[[Context], Mapping[str, Any]] | None
    field_access: Mapping[str, Mapping[str, Rule]]
    relations: Mapping[str, str]
    search: tuple[str, ...]
    #: Many-to-many relations, each with the rule for the rows that may be linked.
    linkable: Mapping[str, Rule]
    confirm: tuple[str, ...]
    approver: Approver | None
    perform: Mapping[str, Callable[[Any, Context], object]]
    before_write: Hook | None
    after_commit: Hook | None
    description: str | None
    #: The dialect of the model's database, once the app is known. It selects variants.
    dialect: sa.Dialect | None = None

    def __str__(self) -> str:
        return f"the {self.kind.removesuffix('s')} {self.name!r}"


def declare(
    kind: Kind,
    name: str,
    model: type[Any],
    *,
    access: Any,
    **options: Unpack[CollectionOptions],
) -> Declaration:
    fields, schema = options.get("fields"), options.get("schema")
    description = options.get("description")
    rules = tuple(dict.fromkeys(each.rule for each in operations_of(kind).values()))
    noun = kind.removesuffix("s")
    of = f"of the {noun} {name!r}"

    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ConfigurationError(
            f"{name!r} can't name a {noun}. Use letters, digits and underscores, such"
            " as 'blog_posts'."
        )

    if not isinstance(sa.inspect(model, raiseerr=False), Mapper):
        raise ConfigurationError(
            f"The model {of} must be a mapped SQLAlchemy class, not {model!r}."
        )

    if (fields is None) == (schema is None):
        raise ConfigurationError(
            f"The {noun} {name!r} needs exactly one of 'fields', a list of the"
            " attributes to expose, and 'schema', a marshmallow schema."
        )

    # Its validators need a whole object, but an update sends only some fields, and a
    # row is dumped with only those that the caller may read.
    if is_model(schema):
        raise ConfigurationError(
            f"'schema' {of} must be a marshmallow schema, since a model can't"
            " validate part of a row. List the attributes in 'fields', and check"
            " values in 'before_write'."
        )

    if description is not None and not isinstance(description, str):
        raise ConfigurationError(f"'description' {of} must be a string.")

    if kind == "globals" and options.get("search"):
        raise ConfigurationError(f"The global {name!r} has one row, and no 'search'.")

    return Declaration(
        kind=kind,
        name=name,
        model=model,
        access=_access(access, rules, f"'access' {of}"),
        fields=None if fields is None else check_names(fields, f"'fields' {of}"),
        schema=schema,
        writable=check_names(options.get("writable", ()), f"'writable' {of}"),
        assign=_function(options.get("assign"), f"'assign' {of}", "ctx"),
        field_access=_field_access(
            options.get("field_access") or {}, f"'field_access' {of}"
        ),
        relations=_relations(options.get("relations") or {}, f"'relations' {of}"),
        search=check_names(options.get("search") or (), f"'search' {of}"),
        linkable=_linkable(options.get("linkable") or {}, kind, f"'linkable' {of}"),
        confirm=_confirm(options.get("confirm") or (), kind, f"'confirm' {of}"),
        approver=check_approver(options, of),
        perform=_perform(options.get("perform") or {}, kind, f"'perform' {of}"),
        before_write=_function(
            options.get("before_write"), f"'before_write' {of}", "row, operation, ctx"
        ),
        after_commit=_function(
            options.get("after_commit"), f"'after_commit' {of}", "row, operation, ctx"
        ),
        description=description and str.__str__(description),
    )


def _access(access: Any, actions: tuple[str, ...], where: str) -> dict[str, Rule]:
    if not isinstance(access, Mapping):
        return dict.fromkeys(actions, check_rule(access, where))

    rules = check_keys(access, actions, where)
    return {
        action: check_rule(rules.get(action, False), f"{where}, for {action!r},")
        for action in actions
    }


def _field_access(value: Any, where: str) -> dict[str, dict[str, Rule]]:
    if not isinstance(value, Mapping):
        raise ConfigurationError(
            f"{where} must be a dict, such as {{'email': {{'read': rule}}}}."
        )

    return {
        name: {
            side: check_rule(rule, f"{where}, to {side} {name!r},")
            for side, rule in check_keys(
                rules, ("read", "write"), f"{where}, for {name!r},"
            ).items()
        }
        for name, rules in value.items()
    }


def _relations(value: Any, where: str) -> dict[str, str]:
    if not isinstance(value, Mapping) or not all(
        isinstance(name, str) for pair in value.items() for name in pair
    ):
        raise ConfigurationError(
            f"{where} must map relationships to the names of collections, such as"
            " {'author': 'users'}."
        )

    return {str.__str__(name): str.__str__(target) for name, target in value.items()}


def _linkable(value: Any, kind: Kind, where: str) -> dict[str, Rule]:
    if value and kind == "globals":
        raise ConfigurationError(f"{where} is not supported. Only collections link.")

    if not isinstance(value, Mapping):
        raise ConfigurationError(
            f"{where} must map relations to the rule for the rows that may be linked,"
            " such as {'tags': True}."
        )

    return {
        name: check_rule(value[name], f"{where}, for {name!r},")
        for name in check_names(list(value), f"The keys of {where}")
    }


def _confirm(value: Any, kind: Kind, where: str) -> tuple[str, ...]:
    if value is True:  # As a tool takes it.
        raise ConfigurationError(f"{where} must list operations, such as ['update'].")

    links = ("link", "unlink") if kind == "collections" else ()
    names = dict.fromkeys(check_names(value, where))
    return tuple(check_keys(names, (*_writes(kind), *links), where))


def _perform(value: Any, kind: Kind, where: str) -> dict[str, Any]:
    for name, function in check_keys(value, _writes(kind), where).items():
        if not (callable(function) and takes(function, "row", "ctx")):
            raise ConfigurationError(
                f"{where}, for {name!r}, must be a plain function of (row, ctx)."
            )

    return dict(value)


def _writes(kind: Kind) -> list[str]:
    return [name for name, each in operations_of(kind).items() if not each.read_only]


def _function(value: Any, where: str, parameters: str) -> Any:
    if value is not None and not callable(value):
        raise ConfigurationError(f"{where} must be a function of ({parameters}).")

    return value
