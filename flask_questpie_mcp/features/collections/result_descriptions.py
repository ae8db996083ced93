"""Tells the page of ``MCP_VIEWS`` what a result holds, so that it guesses nothing.

JSON can't tell a decimal from a postal code, nor a top ten from a first page. So the
results of ``list`` and ``aggregate`` get a description in ``_meta``, which hosts keep
from the model. It is read from the arguments by the parsers that have just accepted
them, under the same view, and so names only what the caller may read.

Hosts cache ``view.html``, so a key may be added here, but never change its meaning.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ...data.access.visibility import CallerView
from ...data.columns.value_kinds import INTEGER
from ...data.mapping.fields import Field
from ...data.name_lists import read_names
from ...data.reading.aggregate_terms import AggregateTerm, parse_term
from ...data.reading.field_paths import Paths
from ...data.reading.ordering import split_direction
from ...data.reading.related_records import read_with
from ..operation import Arguments

DESCRIPTION_KEY = "questpie/view"

Description = dict[str, Any]


def describe_list(view: CallerView, arguments: Arguments) -> Description:
    paths = Paths(view)
    columns = [_field(field) for field in paths.columns(arguments.get("columns"))]

    for relation, target in read_with(view, arguments.get("with")):
        related = [_field(field) for field in target.readable.values()]
        columns.append({"name": relation.name, "type": "relation", "columns": related})

    return _describe(
        view, arguments, columns, lambda name: _field(paths.field(name, "sort"))
    )


def describe_aggregate(view: CallerView, arguments: Arguments) -> Description:
    paths = Paths(view, in_terms=True)
    names = [
        *read_names(arguments.get("group_by"), "group_by"),
        *(read_names(arguments.get("measures"), "measures") or ["count()"]),
    ]
    terms = {name: parse_term(paths, name, "", "") for name in names}
    spelling = {term: name for name, term in terms.items()}

    def sorted_by(name: str) -> Description:
        term = parse_term(paths, name, "", "")
        return _term(spelling.get(term, name), term)

    columns = [_term(name, term) for name, term in terms.items()]
    page_size = view.exposure.page_size
    limit = INTEGER.read(arguments.get("limit") or page_size, "limit")
    return _describe(view, arguments, columns, sorted_by) | {
        # Whether the caller wanted so few, as against as many as it could get.
        "limited": limit < page_size,
        "having": bool(arguments.get("having")),
    }


DESCRIBERS: Mapping[str, Callable[[CallerView, Arguments], Description]] = {
    "list": describe_list,
    "aggregate": describe_aggregate,
}


def _describe(
    view: CallerView,
    arguments: Arguments,
    columns: list[Description],
    sorted_by: Callable[[str], Description],
) -> Description:
    sort = map(split_direction, read_names(arguments.get("sort"), "sort"))
    offset = INTEGER.read(arguments.get("offset") or 0, "offset")
    return {
        "collection": view.entity.name,
        "columns": columns,
        "sort": [sorted_by(name) | {"descending": down} for name, down in sort],
        # A cursor doesn't say how many rows came before.
        "offset": None if arguments.get("cursor") else offset,
    }


def _field(field: Field) -> Description:
    """A schema may show a field as anything, so such a field has no type."""
    if field.masked:
        return {"name": field.name}

    choices = field.kind.json_schema.get("enum")
    described = {"name": field.name, "type": field.kind.name}
    return described | {"choices": choices} if choices else described


def _term(name: str, term: AggregateTerm) -> Description:
    if term.function is None or (term.function in ("min", "max") and not term.operator):
        described = _field(term.fields[0])
    else:
        described = {"type": "number" if term.is_measure else "period"}

    return described | {
        "name": name,
        "measure": term.is_measure,
        "function": term.function,
        "fields": [field.name for field in term.fields],
        "operator": term.operator,
    }
