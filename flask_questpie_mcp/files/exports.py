"""A collection's rows as CSV or JSON Lines.

Each run of the download reads one keyset page, as ``list`` does and under the same
view, so an export shows exactly what paging would. Its cells are made a column at a
time, which is what keeps it near a hand-written view's speed.

The CSV is for a spreadsheet. It is UTF-8 with a byte order mark. All text is quoted, so
it differs from a number and from NULL, and no other separator can split it. Text that
a spreadsheet would evaluate, or would lose digits of, gets an apostrophe in front.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from werkzeug.datastructures import Headers

from ..collections.access import CallerView
from ..collections.errors import invalid
from ..collections.fields import Field
from ..collections.filter_sql import Criterion
from ..collections.paging import Cursor, write_cursor
from ..collections.read import (
    Plan,
    count_records,
    fetch_page,
    plan_for,
    position_of,
    read_criteria,
    read_sort,
)
from ..collections.records import ReadBudget, Record
from ..collections.relations import Paths
from ..context import call_of
from ..errors import ToolError
from ..handlers.tools import Link
from ..release import tool_name
from ..schema.values import encode_text
from .links import LinkCall, make_link

_TYPES = {"csv": "text/csv; charset=utf-8", "jsonl": "application/x-ndjson"}
#: What one page may hold. No row can be larger.
_PAGE_VALUES = 50_000
_PAGE_BYTES = 16 << 20

_NUMBERS = ("integer", "decimal", "number")
_is_number = re.compile(r"-?\d+(\.\d+)?").fullmatch
_needs_mark = re.compile(r"[\t\r]|[\s\0]*[-+=@]|(?:0\d+|\d{16,})\Z").match
_json = msgspec.json.Encoder(enc_hook=encode_text)


@dataclass(frozen=True)
class _Place:
    columns: list[str]
    cursor: Cursor
    page_size: int
    rows: int = 0


def export_records(
    view: CallerView,
    where: Any = None,
    search: Any = None,
    sort: Any = None,
    columns: Any = None,
    format: Any = None,
) -> Record:
    """Return a link. When that is used, write the next page of its file."""
    view.require("read")
    call, name = call_of(view.ctx), view.entity.name
    # A shared tool's name wouldn't tell an auditor which collection left.
    call.operation = tool_name(name, "export")

    if (format := str(format or "csv").strip().lower()) not in _TYPES:
        raise invalid("format", "Must be one of: csv, jsonl.")

    criteria, paths = read_criteria(view, where, search), Paths(view)
    order = () if sort is None else read_sort(sort, paths)
    fields = tuple({each.name: each for each in paths.columns(columns)}.values())
    filename = f"{name}.{format}"

    if not isinstance(call, LinkCall):
        _check_count(view, count_records(view, where, search)["count"])
        return Link(make_link(view.ctx), filename)

    plan, names = plan_for(view, fields, order, False, paths), [f.name for f in fields]
    most = _PAGE_VALUES // max(len(fields), 5)
    place: _Place = call.place or _Place(names, Cursor(), most)

    if names != place.columns:
        raise ToolError("The fields that you may read have changed.", "access_denied")

    rows, size, spent = _read_page(view, plan, criteria, place)
    _check_count(view, place.rows + len(rows))

    if format == "jsonl":
        data = _json.encode_lines(plan.shape.records(rows))
    else:
        head = "" if call.place else f"\ufeff{','.join(map(_text, names))}\r\n"
        lines = _csv(fields, plan.shape.values(rows))
        data = (head + lines).encode(errors="replace")

    headers = Headers({"Content-Type": _TYPES[format]})
    headers.set("Content-Disposition", "attachment", filename=filename)
    call.spool.write(headers, data)

    if len(rows) == size:
        cursor = Cursor(position_of(plan, rows[-1]))

        # As in a listing, only a position that a cursor can hold is exact.
        if cursor.position is None or not write_cursor(cursor, plan.terms, 0):
            cursor = Cursor(place.cursor.position, place.cursor.skip + size)

        size = min(most, 2 * size) if spent < _PAGE_BYTES // 4 else size
        call.place = _Place(names, cursor, size, place.rows + len(rows))
        call.has_more = True

    return {}


def _check_count(view: CallerView, count: int) -> None:
    if count > (limit := view.ctx._endpoint.settings.max_export_rows):
        raise ToolError(
            f"Over {limit} records match, which is the limit (MCP_MAX_EXPORT_ROWS)."
            " Narrow 'where', and export them in parts.",
            "output_too_large",
        )


def _read_page(
    view: CallerView, plan: Plan, criteria: list[Criterion], place: _Place
) -> tuple[list[Any], int, int]:
    """Return the rows, how many were asked for, and the bytes of their long values."""
    size = place.page_size

    while True:
        budget = ReadBudget(view, _PAGE_BYTES)

        try:
            rows = fetch_page(budget, view, plan, criteria, place.cursor, size)
        except ToolError as error:
            if error.code != "output_too_large":
                raise

            if size == 1:
                raise ToolError(
                    f"One record is over {_PAGE_BYTES} bytes. Leave its largest field"
                    " out of 'columns'.",
                    error.code,
                ) from None

            size = max(1, size // 4)
        else:
            return rows, size, _PAGE_BYTES - budget.remaining


def _csv(fields: Sequence[Field], columns: Sequence[Sequence[Any]]) -> str:
    cells = [*map(_cells, fields, columns)]
    # An empty line would be no row.
    return "".join([(line or '""') + "\r\n" for line in map(",".join, zip(*cells))])  # noqa: B905


def _cells(field: Field, values: Sequence[Any]) -> list[str]:
    # A decimal, and an integer that is too large for JSON, are shown as text.
    as_text = _number if field.kind.name in _NUMBERS and not field.masked else _text
    return [
        as_text(value) if isinstance(value, str) else _other(value) for value in values
    ]


def _text(value: str) -> str:
    escaped = str.replace(value, '"', '""')
    return f'"\'{escaped}"' if _needs_mark(value) else f'"{escaped}"'


def _number(value: str) -> str:
    return value if _is_number(value) else _text(value)


def _other(value: Any) -> str:
    if type(value) is int:
        return str(value)

    text = "" if value is None else _json.encode(value).decode()
    return _text(text) if isinstance(value, dict | list) else text
