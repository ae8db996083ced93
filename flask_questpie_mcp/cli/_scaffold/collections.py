"""Draft ``mcp.collection`` for a model."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Mapper

from ...data.collection_options import declare
from ...data.mapping.entities import Entity, resolve
from ...errors import ConfigurationError
from .._output import LINE_WIDTH, echo_err
from .._secret_names import looks_secret
from .models import table_of
from .namespace import Namespace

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
