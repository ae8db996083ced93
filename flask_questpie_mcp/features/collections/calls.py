"""Run each collection operation, in ``run_<name>``, with its tool's arguments."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ...data.access.visibility import CallerView
from ...data.columns.value_kinds import JSON
from ...data.global_rows import get_global, update_global
from ...data.input_errors import invalid, unknown
from ...data.mapping.fields import Field
from ...data.name_lists import read_names
from ...data.reading.aggregates import aggregate_records
from ...data.reading.reads import count_records, get_record, list_records
from ...data.reading.record_shapes import Record
from ...data.writing.bulk_writes import delete_matching, update_matching
from ...data.writing.json_columns import JSONText
from ...data.writing.write_data import clearable, settable
from ...data.writing.writes import create_record, delete_record, update_record
from ...release_operations import COLLECTION_OPERATIONS
from ...schema.json_values import decode_text
from ...schema.marshmallow.single_field import normalize_field
from ...settings import Settings
from ..budgets import check_input
from ..operation import Arguments

_CONTAINERS = (
    *("where", "sort", "columns", "with", "data", "clear"),
    *("group_by", "measures", "having"),
)
_NEVER_TEXT = (*_CONTAINERS, "limit", "offset", "cursor")


def normalize(given: Arguments) -> Arguments:
    """Decode objects and lists that were sent as text, and drop null arguments."""
    changed: dict[str, Any] = {}

    for name, value in given.items():
        if value is None:
            changed[name] = None
        elif isinstance(value, str) and name in _NEVER_TEXT:
            held = decode_text(value) if value.strip() else None

            if held is None or (name in _CONTAINERS and isinstance(held, dict | list)):
                changed[name] = held

    if not changed:
        return given

    return {k: v for k, v in {**given, **changed}.items() if v is not None}


def check_names(
    arguments: Arguments, known: Collection[str], required: Collection[str]
) -> None:
    for name in arguments:
        if name not in known:
            raise unknown("argument", name, known, "arguments")

    for name in required:
        if name not in arguments:
            raise invalid(name, "Missing data for required field.")


def run_list(view: CallerView, arguments: Arguments, settings: Settings) -> Record:
    names = COLLECTION_OPERATIONS["list"].arguments
    return list_records(view, *map(arguments.get, names))


def run_count(view: CallerView, arguments: Arguments, settings: Settings) -> Record:
    return count_records(view, arguments.get("where"), arguments.get("search"))


def run_aggregate(view: CallerView, arguments: Arguments, settings: Settings) -> Record:
    names = COLLECTION_OPERATIONS["aggregate"].arguments
    result = aggregate_records(view, *map(arguments.get, names))

    size = len(result["groups"])

    # The caller set this limit, so it needs no hint.
    if result["more"] and str(arguments.get("limit")) != str(size):
        view.notes.append(
            f"There are more groups. Add {size} to 'offset' for the next page, or"
            " narrow 'where' or 'having'."
        )

    return result


def run_get(view: CallerView, arguments: Arguments, settings: Settings) -> Record:
    choice = arguments.get("columns"), arguments.get("with")

    if view.entity.declared.kind == "globals":
        return get_global(view, *choice)

    return get_record(view, arguments["id"], *choice)


def run_create(view: CallerView, arguments: Arguments, settings: Settings) -> Record:
    return create_record(view, _data(view, arguments, settings)[0])


def run_update(view: CallerView, arguments: Arguments, settings: Settings) -> Record:
    data, nulls = _data(view, arguments, settings)
    fields = settable(view, view.writable(), creating=False)
    nullable = [name for name, field in fields.items() if clearable(field)]

    for name in read_names(arguments.get("clear"), "clear"):
        if name not in fields and name not in view.readable:
            raise unknown("field", name, nullable, "clear")

        if name not in nullable:
            raise invalid("clear", f"The field {name!r} can't be cleared.")

        if data.get(name) is not None:
            raise invalid("clear", f"The field {name!r} has a value in 'data' too.")

        data[name] = None

    if left := [name for name in nulls if name not in data]:
        view.notes.append(
            f"Left as they were, since null changes nothing: {', '.join(left)}. To set"
            " a field to null, name it in 'clear'."
        )

    version = arguments.get("expected_version")

    if view.entity.declared.kind == "globals":
        return update_global(view, data, version)

    # Only a step of a batch takes 'where'.
    if "where" in arguments:
        return update_matching(
            view, arguments["where"], arguments["expected_count"], data
        )

    return update_record(view, arguments["id"], data, version)


def run_delete(view: CallerView, arguments: Arguments, settings: Settings) -> Record:
    if "where" in arguments:
        return delete_matching(view, arguments["where"], arguments["expected_count"])

    return delete_record(view, arguments["id"], arguments.get("expected_version"))


def _data(
    view: CallerView, arguments: Arguments, settings: Settings
) -> tuple[dict[str, Any], list[str]]:
    """Return the values to write, and the fields that were sent as null."""
    given = arguments.get("data", {})

    if not isinstance(given, Mapping):
        raise invalid("data", "Must be an object.")

    # Only now is it known which fields this caller has, and so which hold JSON.
    known = {**view.readable, **view.writable()}
    data = {
        name: _decode(known[name], value)
        if name in known and isinstance(value, str)
        else value
        for name, value in given.items()
    }

    if any(data[name] is not given[name] for name in data):
        plain = {n: v.value if isinstance(v, JSONText) else v for n, v in data.items()}
        check_input({**arguments, "data": plain}, settings)

    nulls = [name for name, value in data.items() if value is None and name in known]
    return {name: value for name, value in data.items() if name not in nulls}, nulls


def _decode(field: Field, text: str) -> Any:
    """Models often send an object or a list as the text of its JSON."""
    if field.kind.name == JSON.name and field.json_schema.get("type") != "string":
        if isinstance(held := decode_text(text), dict | list):
            return JSONText(text, held)

    own = field.parser is None or field.parsed_by_kind
    return normalize_field(field.kind.parser if own else field.parser, text)
