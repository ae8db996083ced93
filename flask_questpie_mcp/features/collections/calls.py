"""Run an operation with a model's arguments, for a single, shared or batch tool."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ...data.access.visibility import CallerView
from ...data.columns.value_kinds import JSON
from ...data.input_errors import invalid, unknown
from ...data.mapping.fields import Field
from ...data.name_lists import read_names
from ...data.python_api import dispatch
from ...data.writing.json_columns import JSONText
from ...data.writing.write_data import clearable, settable
from ...schema.json_values import decode_text
from ...schema.marshmallow.single_field import normalize_field
from ...settings import Settings
from ..budgets import check_input
from ..operation import Arguments, Result
from ..tool_results import render, structured
from .result_descriptions import DESCRIBERS, DESCRIPTION_KEY, Description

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


class NotedResult(dict[str, Any]):
    """A result that is JSON already. It is a dict, as a workload's handoff sees it."""

    def __init__(
        self,
        record: Mapping[str, Any],
        note: str,
        description: Description | None = None,
    ) -> None:
        super().__init__(record)
        self.note = note
        self.description = description


def render_record(value: Any, settings: Settings) -> Result:
    if not isinstance(value, NotedResult):
        return render(value, settings)

    result = structured(value, settings, value.note)

    if value.description is not None:
        result["_meta"] = {DESCRIPTION_KEY: value.description}

    return result


def run_tool(
    view: CallerView, operation: str, arguments: Arguments, settings: Settings
) -> NotedResult:
    """Run an operation, once :func:`check_names` has accepted its arguments."""
    named = dict(arguments)

    if "with" in named:
        named["with_"] = named.pop("with")

    if operation == "create":
        named["data"], _ = _data(view, arguments, settings)
    elif operation == "update":
        named["data"] = _changes(view, arguments, settings)
        named.pop("clear", None)

    record = dispatch(view, operation, **named)

    if operation == "aggregate" and record["more"]:
        # A limit that the caller set needs no hint.
        if str(arguments.get("limit")) != str(size := len(record["groups"])):
            view.notes.append(
                f"There are more groups. Add {size} to 'offset' for the next page, or"
                " narrow 'where' or 'having'."
            )

    describe = DESCRIBERS.get(operation) if settings.views else None
    description = describe(view, arguments) if describe else None
    return NotedResult(record, " ".join(view.notes), description)


def _changes(view: CallerView, arguments: Arguments, settings: Settings) -> Arguments:
    """Return an update's values. Only ``clear`` sets a field to null."""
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

    return data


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
