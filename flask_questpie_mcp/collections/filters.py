"""The grammar that a caller's ``where`` and a rule's filter share.

:meth:`FilterParser.parse` turns a dict into the nodes that :mod:`.filter_sql` compiles.
The two uses differ in the names they see, in how they read values, and in what null
means. A subclass supplies each of those, in :mod:`.where` and :mod:`.rule_results`.

Every negation goes through :meth:`FilterParser.negate`. ``ne`` is the negation of
``eq``, ``none`` that of ``some``, and ``every`` means that no related row passes the
negated test. So that one method decides what all of them do with a null: a caller's
negation keeps the row, and a rule's stays unknown and admits nothing.

An empty group under ``AND``, ``OR`` or ``NOT`` is refused, since it could as well mean
every row as no row.
"""

from __future__ import annotations

import datetime as dt
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..config import app_zone
from ..errors import ToolError
from .dialects import ANY_CHARACTER, ANY_TEXT, Condition, Pattern
from .errors import invalid, unknown
from .fields import Field
from .filter_sql import (
    And,
    Comparison,
    Constant,
    Hop,
    Node,
    NotTrue,
    Or,
    Related,
    all_of,
)
from .kinds import ARRAY_TESTS, NULL_TESTS, OPERATORS

LOGIC = ("AND", "OR", "NOT")
QUANTIFIERS = ("some", "none", "every")
SUBSTRING_TESTS = ("contains", "startsWith", "endsWith")

_NEGATIONS = {"ne": "eq", "notIn": "in", "notLike": "like", "notIlike": "ilike"}
#: For each operator on a period: the test of its start, and that of the next one's.
_PERIOD_TESTS = {
    "eq": ("gte", "lt"),
    "gt": (None, "gte"),
    "gte": ("gte", None),
    "lt": ("lt", None),
    "lte": (None, "lt"),
}
#: Every listing parses every rule, and a dict is much quicker to recognise.
_MAPPINGS = (dict, Mapping)
_EMPTY = "Must not be empty. Give a condition, or leave it out."


@dataclass(frozen=True)
class Step:
    """A relationship that a filter may follow, and what it sees on the far side."""

    hop: Hop
    parser: FilterParser
    #: Returns the conditions that a related row must meet to count at all.
    visible: Callable[[], Sequence[Condition]]


class FilterParser(ABC):
    """Parses filters on one model. A bad filter raises ``ToolError``."""

    example = '{"field": "value"}'

    def parse(self, group: Any, path: str, level: int = 1) -> list[Node]:
        """Return the clauses of a group, which must all be true."""
        group = self.decode(group)

        if not isinstance(group, _MAPPINGS):
            raise invalid(path, self.not_a_group(group))

        self.check_size(len(group), level, path)
        clauses: list[Node] = []

        for name, value in group.items():
            clauses += self._clause(name, value, path, level)

        return clauses

    @abstractmethod
    def field(self, name: str, path: str) -> Field | None: ...

    @abstractmethod
    def unknown_name(self, name: str, path: str) -> ToolError: ...

    @abstractmethod
    def follow(self, name: str, path: str, depth: int) -> Step | None:
        """Return the relationship of this name, ``depth`` hops into a dotted path."""

    @abstractmethod
    def negate(self, node: Node) -> Node: ...

    @abstractmethod
    def absent(self, group: Any) -> list[Node] | None:
        """Return the clauses to use for a null group, or ``None`` for any other."""

    @abstractmethod
    def value(self, field: Field, given: Any, path: str) -> Any: ...

    @abstractmethod
    def values(self, given: Any, path: str) -> list[Any]: ...

    @abstractmethod
    def text(self, given: Any, path: str) -> str: ...

    @abstractmethod
    def flag(self, given: Any, path: str) -> bool: ...

    def not_a_group(self, given: Any) -> str:
        return f"Must be an object, such as {self.example}."

    def decode(self, given: Any, field: Field | None = None) -> Any:
        """Decode a value into a group, or into a field's tests."""
        return given

    def spellings(self, text: str) -> Iterable[str]:
        """Return the texts of which a pattern must match one."""
        return [text]

    def period(
        self, field: Field, given: Any, path: str
    ) -> tuple[dt.date, dt.date] | None:
        """Return the first and last day, if an operand stands for all of a period."""
        return None

    def day_start(self, field: Field, day: dt.date, path: str) -> Any:
        """Return the field's first value on a day."""
        midnight = dt.datetime.combine(day, dt.time(), app_zone())
        return field.kind.read(day if field.kind.name == "date" else midnight, path)

    def check_size(self, clauses: int, level: int, path: str) -> None:  # noqa: B027
        """Raise if a group is too large or too deep."""

    def is_unknown(self, operator: str, operand: Any) -> bool:
        """Whether a test with this operand is unknown for every row."""
        return False

    def allows_empty_or(self) -> bool:
        """Whether an ``OR`` with no members matches no row, or is an error."""
        return False

    def _clause(self, name: Any, value: Any, path: str, level: int) -> Iterable[Node]:
        """Parse one key of a group, with its value."""
        if not isinstance(name, str):
            raise invalid(path, f"A key must be a string, not {type(name).__name__}.")

        if name in ("and", "or", "not") and self.field(name, path) is None:
            name = name.upper()

        if name in LOGIC:
            return self._logic(name, value, f"{path}.{name}", level + 1)

        steps, target = self._resolve(name, path)
        path = f"{path}.{name}"

        if isinstance(target, Step):
            return self._quantifiers(steps, target, value, path, level)

        return self._tests(steps, target, value, path)

    def _resolve(self, name: str, path: str) -> tuple[list[Step], Field | Step]:
        """Return the to-one steps of a dotted name, and the field or relationship."""
        parser = self
        steps: list[Step] = []

        while (field := parser.field(name, path)) is None:
            head, dot, rest = name.partition(".")

            if (step := parser.follow(head, path, len(steps))) is None:
                raise parser.unknown_name(name, path)

            if not dot:
                return steps, step

            if step.hop.many:
                raise invalid(
                    path,
                    f"{head!r} has many rows. Use some, none or every, such as"
                    f' {{"{head}": {{"some": {{...}}}}}}.',
                )

            steps.append(step)
            parser, name, path = step.parser, rest, f"{path}.{head}"

        return steps, field

    def _logic(self, name: str, given: Any, path: str, level: int) -> list[Node]:
        if (absent := self.absent(given)) is not None:
            return absent

        given = self.decode(given)
        members = []

        if isinstance(given, (list, tuple)):
            self.check_size(len(given), 0, path)

            for index, group in enumerate(given):
                members.append(self._group(group, f"{path}.{index}", level))
        elif isinstance(given, Mapping) and len(given) > 1 and name == "OR":
            raise invalid(
                path, 'Must be a list of objects, such as [{"a": 1}, {"b": 2}].'
            )
        else:
            members.append(self._group(given, path, level))

        if not members and name == "OR" and self.allows_empty_or():
            return [Constant(False)]

        # An empty group could as well mean every row as no row.
        if not members or not all(members):
            raise invalid(path, _EMPTY)

        nodes = tuple(map(all_of, members))
        joined = And(nodes) if name == "AND" else Or(nodes)
        return [self.negate(joined) if name == "NOT" else joined]

    def _group(self, group: Any, path: str, level: int) -> list[Node]:
        return self.absent(group) or self.parse(group, path, level)

    def _quantifiers(
        self, steps: Sequence[Step], step: Step, given: Any, path: str, level: int
    ) -> Iterator[Node]:
        # A caller's null is not skipped here, since it may mean "has none".
        if absent := self.absent(given):
            yield from absent
            return

        if not step.hop.many:
            example = f"{step.hop.relationship.key}.<field>"
            raise invalid(path, f"Name a field of the related row, as {example!r}.")

        given = self.decode(given)

        if not isinstance(given, Mapping) or not given:
            raise invalid(path, 'Give some, none or every, such as {"some": {}}.')

        for name, group in given.items():
            if not isinstance(name, str) or name not in QUANTIFIERS:
                raise unknown("operator", name, QUANTIFIERS, path)

            clauses = step.parser._group(group, f"{path}.{name}", level)
            inner = all_of(clauses)

            if name == "every":
                if not clauses:
                    raise invalid(f"{path}.{name}", _EMPTY)

                inner = self.negate(inner)

            some = _through([*steps, step], inner)
            yield some if name == "some" else self.negate(some)

    def _tests(
        self, steps: Sequence[Step], field: Field, given: Any, path: str
    ) -> list[Node]:
        given = self.decode(given, field)

        if (
            isinstance(given, (list, tuple))
            and "in" in field.operators
            and field.kind.json_schema.get("type") != "array"
        ):
            raise invalid(path, 'To match any of several values, use {"in": [...]}.')

        if not isinstance(given, Mapping):
            return [self._test(steps, field, "eq", given, path)]

        if not given:
            raise invalid(path, 'Give a value, or an operator such as {"eq": value}.')

        tests = []

        for name, operand in given.items():
            if not isinstance(name, str) or name not in OPERATORS:
                # Probably a JSON column's own value, and no operator at all.
                if "eq" not in field.operators:
                    raise _takes_only(field, path)

                raise unknown("operator", name, field.operators, path)

            tests.append(self._test(steps, field, name, operand, f"{path}.{name}"))

        return tests

    def _test(
        self, steps: Sequence[Step], field: Field, name: str, operand: Any, path: str
    ) -> Node:
        if self.is_unknown(name, operand):
            return Constant(None)

        if operand is None and name in ("eq", "ne"):
            name, operand = "isNull", name == "eq"

        if name not in field.operators:
            raise _takes_only(field, path)

        if operand is None:
            raise invalid(path, "Must not be null. To find nulls, use isNull.")

        if name in _PERIOD_TESTS:
            if days := self.period(field, operand, path):
                return _through(steps, self._period_test(field, name, *days, path))

            value = self.value(field, operand, path)
            return _through(steps, _comparison(field, name, value))

        if name in _NEGATIONS:
            positive = self._test(steps, field, _NEGATIONS[name], operand, path)
            return self.negate(positive)

        if name in NULL_TESTS:
            wanted = self.flag(operand, path) == (name == "isNull")
            return _null_test(steps, field, wanted)

        if name == "in":
            return self._one_of(steps, field, self.values(operand, path), path)

        if name in ARRAY_TESTS:
            items = self.value(field, self.values(operand, path), path)
            return _through(steps, Comparison(field, name, items))

        texts = self.spellings(self.text(operand, path))
        tests = tuple(_pattern_test(field, name, text) for text in texts)
        return _through(steps, tests[0] if len(tests) == 1 else Or(tests))

    def _one_of(
        self, steps: Sequence[Step], field: Field, given: list[Any], path: str
    ) -> Node:
        values, tests = [], []

        for each in given:
            if each is not None and (days := self.period(field, each, path)):
                tests.append(self._period_test(field, "eq", *days, path))
            elif each is not None:
                values.append(self.value(field, each, path))

        if values:
            tests.append(_comparison(field, "in", values))

        listed: Node = Constant(False)

        if tests:
            listed = _through(steps, Or(tuple(tests)) if tests[1:] else tests[0])

        if all(each is not None for each in given):
            return listed

        return Or((listed, self._test(steps, field, "eq", None, path)))

    def _period_test(
        self, field: Field, name: str, first: dt.date, last: dt.date, path: str
    ) -> Node:
        """Compare with the period's edges, so that an index on the field serves."""
        at_start, at_end = _PERIOD_TESTS[name]
        tests: list[Node] = []

        if at_start:
            start = self.day_start(field, first, path)
            tests.append(Comparison(field, at_start, start))

        if at_end and last < dt.date.max:
            end = self.day_start(field, last + dt.timedelta(1), path)
            tests.append(Comparison(field, at_end, end))
        elif at_end == "lt":  # No value comes after it.
            tests.append(Comparison(field, "isNotNull"))
        elif at_end:
            tests.append(Constant(False))

        return all_of(tests)


def _comparison(field: Field, name: str, value: Any) -> Node:
    """Ask a comparator first, or ``ne`` could admit what the app holds to be equal."""
    if field.own_test is None:
        return Comparison(field, name, value)

    if name == "in":
        return Or(tuple(_comparison(field, "eq", each) for each in value))

    try:
        test = field.own_test(name, value)
    except NotImplementedError:  # It leaves this operator to the value.
        return Comparison(field, name, value)

    return Comparison(field.with_sql(test, column=None), "isTrue")


def _through(steps: Sequence[Step], node: Node) -> Node:
    for step in reversed(steps):
        node = Related(step.hop, step.visible, node)

    return node


def _takes_only(field: Field, path: str) -> ToolError:
    return invalid(path, f"This field takes only: {', '.join(field.operators)}.")


def _null_test(steps: Sequence[Step], field: Field, wanted: bool) -> Node:
    if not steps:
        return Comparison(field, "isNull" if wanted else "isNotNull")

    # A path is also null where it has no row to end in, so this is never unknown.
    null = NotTrue(_through(steps, Comparison(field, "isNotNull")))
    return null if wanted else NotTrue(null)


def _pattern_test(field: Field, name: str, text: str) -> Node:
    if name not in SUBSTRING_TESTS:
        return Comparison(field, name, _like_pattern(text))

    before = [] if name == "startsWith" else [ANY_TEXT]
    after = [] if name == "endsWith" else [ANY_TEXT]
    return Comparison(field, "ilike", [*before, *text, *after])


def _like_pattern(text: str) -> Pattern:
    wildcards = {"%": ANY_TEXT, "_": ANY_CHARACTER}
    characters = iter(text)
    return [
        next(characters, each) if each == "\\" else wildcards.get(each, each)
        for each in characters
    ]
