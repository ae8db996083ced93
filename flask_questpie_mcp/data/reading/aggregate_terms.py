"""Parses the terms of an aggregate, such as ``sum(price * quantity)``.

A term yields a function from a fixed list, and fields. None of its text reaches SQL.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from ...errors import ToolError, suggest
from ..db.aggregate_functions import PERIODS, can_bucket, can_compare, is_number
from ..input_errors import invalid
from ..mapping.fields import Field
from .field_paths import Paths

MEASURES = ("count", "count_distinct", "sum", "avg", "min", "max")
MAX_TERM_LENGTH = 300

_CALL = re.compile(r"(\w+)\s*\((.*)\)", re.DOTALL)
_DISTINCT = re.compile(r"distinct\s+(\S.*)", re.IGNORECASE | re.DOTALL)
_OPERATOR = re.compile(r"([*+-])")

MEASURE_HELP = (
    "A measure is count(), count(f), count_distinct(f), sum(f), avg(f), min(f) or"
    " max(f), where f is a field, or two numeric fields joined by *, + or -."
)
GROUP_HELP = (
    "A group is a field, or year(f), quarter(f), month(f), week(f) or day(f) of a date."
)


@dataclass(frozen=True)
class AggregateTerm:
    """A parsed term. Two spellings of one term compare equal."""

    #: ``None`` for a bare field.
    function: str | None
    fields: tuple[Field, ...]
    operator: str | None = None

    @property
    def is_measure(self) -> bool:
        return self.function in MEASURES


def bad_term(text: str, path: str, reason: str) -> ToolError:
    return invalid(path, f"Can't use {text[:100]!r}. {reason}")


def parse_term(paths: Paths, text: str, path: str, help: str) -> AggregateTerm:
    """:param help: Lists what is allowed here, for the error about an invalid term."""
    if len(text) > MAX_TERM_LENGTH:
        raise bad_term(text, path, f"A term has at most {MAX_TERM_LENGTH} characters.")

    text = text.strip()

    if _is_field(paths, text) or not re.search(r"[()*+/]", text):
        term = AggregateTerm(None, (paths.field(text, path),))
    elif call := _CALL.fullmatch(text):
        term = _call(paths, call[1].lower(), call[2].strip(), text, path, help)
    else:
        raise bad_term(text, path, help)

    if reason := _type_problem(term):
        raise bad_term(text, path, reason)

    return term


def _call(
    paths: Paths, function: str, argument: str, text: str, path: str, help: str
) -> AggregateTerm:
    if function not in (known := (*MEASURES, *PERIODS)):
        reason = f"Unknown function.{suggest(function, known)} {help}"
        raise bad_term(text, path, reason)

    # Models also write these two as in SQL.
    if function == "count" and argument in ("", "*"):
        return AggregateTerm("count", ())

    if function == "count" and (distinct := _DISTINCT.fullmatch(argument)):
        function, argument = "count_distinct", distinct[1]

    parts = [argument]

    if not _is_field(paths, argument):
        parts = [part.strip() for part in _OPERATOR.split(argument)]

        if "/" in argument:
            raise bad_term(text, path, "There is no division. Ask for both parts.")

        if len(parts) > (1 if function in PERIODS else 3) or any(
            not part or re.search(r"[(),]|^[\d.]+$", part) for part in parts
        ):
            raise bad_term(text, path, help)

    fields = tuple(paths.field(name, path, text) for name in parts[::2])
    return AggregateTerm(function, fields, parts[1] if len(parts) > 1 else None)


def _is_field(paths: Paths, text: str) -> bool:
    """Whether it is a field's own name, which a schema may spell with any character."""
    return text in paths.view.readable and not paths.view.readable[text].masked


def _type_problem(term: AggregateTerm) -> str | None:
    for field in term.fields:
        name = repr(field.name)

        if term.operator or term.function in ("sum", "avg"):
            if not is_number(field):
                return f"{name} is not stored as a plain number."
        elif term.function in PERIODS:
            if not can_bucket(field):
                return f"{name} is not stored as a date or a datetime."
        elif term.function in ("min", "max"):
            if not can_compare(field):
                return f"{name} is not a number, a text, a date or a time."
        elif term.function != "count" and "eq" not in field.operators:
            return f"The values of {name} can't be compared."

    return None
