"""A ``Change``: all that a person is shown of a call, as plain data.

An answer is bound to its :attr:`Change.fingerprint`, so the same call on the same data
must give an equal one, whatever order its keys came in.

Values are an agent's or a user's text. They are kept apart from our own words, and a
character that would hide or reorder text is spelled out. A new value is shown whole.
"""

from __future__ import annotations

import json
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct
from werkzeug.datastructures import FileStorage

from ..db.tables import digest
from ..operation import Tool
from ..schema.uploads import read_files
from ..schema.values import to_json

_INVISIBLE = ("Cc", "Cf", "Cs", "Zl", "Zp")
#: White space, and the joiners that emoji and several scripts are written with.
_HARMLESS = "\n\r\t\u200c\u200d"


class Value(Struct, frozen=True, omit_defaults=True):
    #: ``new`` stands for a record that the call creates, and ``text`` is its number.
    kind: Literal["text", "json", "null", "hidden", "new"]
    text: str = ""
    #: How many characters were cut from its end.
    omitted: int = 0


HIDDEN = Value("hidden")


class Line(Struct, frozen=True, omit_defaults=True):
    """A field, a link or an argument. It lacks a side that it doesn't have."""

    name: str
    old: Value | None = None
    new: Value | None = None


class Record(Struct, frozen=True):
    #: ``None`` for a global.
    id: Value | None
    #: A few stored values to know it by.
    label: dict[str, Value]
    lines: list[Line]


class Section(Struct):
    """One operation on one collection, for one step or several in a row."""

    operation: str
    collection: str
    is_global: bool
    #: How many records it writes, or for a link, how many it links.
    count: int
    records: list[Record]
    #: What a delete cascades to. ``None`` is for all that the caller can't see.
    cascades: list[str | None]


class Source(Struct):
    """What was shown of one collection, which its reader must be able to read."""

    kind: str
    collection: str
    fields: list[str]
    #: The fields whose stored values were shown, and their digest by each row's id.
    stored: list[str]
    rows: dict[str, str]


class Change(Struct, frozen=True):
    title: str
    arguments: list[Line] = []
    sections: list[Section] = []
    sources: list[Source] = []

    @property
    def fingerprint(self) -> str:
        return digest_of(self)

    @property
    def totals(self) -> list[tuple[str, str, int | None]]:
        """Each operation and collection, with its count unless it is a global."""
        counts = Counter[tuple[str, str, bool]]()

        for each in self.sections:
            counts[each.operation, each.collection, each.is_global] += each.count

        return [
            (operation, name, None if is_global else count)
            for (operation, name, is_global), count in counts.items()
        ]


def digest_of(value: Any) -> str:
    return digest(json.dumps(msgspec.to_builtins(value), sort_keys=True))


def show(value: Any, limit: int | None = None) -> Value:
    """Return a JSON value as it is shown, cut to ``limit`` characters."""
    if value is None:
        return Value("null")

    is_text = isinstance(value, str)
    text = value if is_text else json.dumps(value, ensure_ascii=False, sort_keys=True)
    kept = text[:limit]
    return Value("text" if is_text else "json", _visible(kept), len(text) - len(kept))


def _visible(text: str) -> str:
    return "".join(
        f"<U+{ord(each):04X}>"
        if each not in _HARMLESS and unicodedata.category(each) in _INVISIBLE
        else each
        for each in text
    )


def of_arguments(tool: Tool, arguments: Mapping[str, Any]) -> Change:
    """Return the change of a route or a custom tool: its title and arguments."""
    schema, given = tool.definition["inputSchema"], to_json(dict(arguments))
    given = _name_uploads(given, read_files(schema, given, []))
    declared = schema.get("properties", {})
    names = [name for name in declared if name in given]
    lines = [Line(name, new=show(given[name])) for name in names]
    # An open schema lets the caller choose names too.
    lines += [
        Line(_quoted(show(name)), new=show(given[name]))
        for name in sorted(given.keys() - declared.keys())
    ]
    return Change(tool.definition.get("title") or tool.name, lines)


def _name_uploads(given: Any, read: Any) -> Any:
    """Replace each upload's id, which tells a person nothing, by its name and size."""
    if isinstance(read, FileStorage) and given.get("upload"):
        return f"{read.filename} ({read.stream.seek(0, 2):,} bytes)"

    if isinstance(read, dict):
        return {key: _name_uploads(given[key], read[key]) for key in read}

    return [*map(_name_uploads, given, read)] if isinstance(read, list) else given


def as_text(change: Change) -> str:
    """Return a form's message. Each value is quoted, on the line that names it."""
    totals = ", and ".join(_total(*each) for each in change.totals)
    title = totals[:1].upper() + totals[1:] or f"Run {change.title}"
    return "\n".join([f"{title}?", *_text_lines(change)])


def _total(operation: str, name: str, count: int | None) -> str:
    if count is None:
        return f"{operation} {name}"

    preposition = {"link": "to", "unlink": "from"}.get(operation, "in")
    return f"{operation} {count} record{'s' * (count != 1)} {preposition} {name}"


def _text_lines(change: Change) -> Iterator[str]:
    yield from map(_text_line, change.arguments)

    for section in change.sections:
        yield ""

        for record in section.records:
            id = "" if record.id is None else f" {_quoted(record.id)}"
            label = ", ".join(f"{k}: {_quoted(v)}" for k, v in record.label.items())
            heading = f"{section.operation.capitalize()} {section.collection}{id}"
            yield f"{heading} ({label})" if label else heading
            yield from map(_text_line, record.lines)

        if section.cascades:
            names = ", ".join(name or "other records" for name in section.cascades)
            yield f"This also deletes what belongs to them in: {names}."


def _text_line(line: Line) -> str:
    sides = (_quoted(each) for each in (line.old, line.new) if each is not None)
    return f"  {line.name}: {' → '.join(sides)}"


def _quoted(value: Value) -> str:
    text = {
        "text": json.dumps(value.text, ensure_ascii=False),
        "json": value.text,
        "null": "null",
        "hidden": "(hidden)",
        "new": f"(new record {value.text})".replace(" )", ")"),
    }[value.kind]
    return f"{text}…" if value.omitted else text
