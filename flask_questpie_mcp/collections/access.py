"""Decide which rows, fields and relations of a collection one caller can use.

Start at :class:`CallerView`. Config's release narrows an entity to an
:class:`Exposure`, and the caller's rules narrow that to a view. Reads and writes take a
view and know nothing else, so that hidden data changes no answer:

- A hidden field is indistinguishable from one that doesn't exist.
- A row rule admits all rows, none, or those that meet a filter or a SQL condition. That
  becomes part of the statement, so a hidden row is a missing one. A rule that raises,
  or returns something unsafe, admits none.
- Through a tool, related rows and the result of a write show only what a read tool of
  their own collection would. A relation is hidden if a field that it joins by is.

A view keeps its rules' results for one operation, and no longer.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy.orm import QueryableAttribute, Session

from ..auth.rules import RuleFault, deny, evaluate, passes
from ..compat import correlated_locally
from ..context import Context
from ..errors import ToolError
from ..release import Rule
from .entities import Entity, Relation, hides
from .fields import Field
from .filter_sql import Criterion, Node, compile_filter, listener_filter, query_filter
from .rule_results import (
    Parsed,
    UnsafeCondition,
    checked_condition,
    parse_once,
    parse_rule_filter,
    with_own_names,
)
from .write_set import WriteSet


@dataclass(frozen=True, eq=False)
class Exposure:
    """The fields and relations that an entry point offers, before rules apply.

    Tools offer what is released, and ``ctx.collections`` all that is declared.
    """

    entity: Entity
    fields: Mapping[str, Field]
    relations: Mapping[str, Relation]
    page_size: int
    #: The maximum number of values in a result, which limits related rows.
    max_values: int
    #: The maximum bytes that one operation may read. The app's own code has no limit.
    max_read_bytes: int = 1 << 62
    #: Whether its values come from a caller, and not from the app's own code.
    is_tool: bool = False
    #: Whether its ``list`` is switched on. Paths and aggregates depend on that.
    list_enabled: Callable[[Context], bool] = lambda ctx: True
    #: Copies of the app's schema, by the fields that each requires.
    inputs: dict[frozenset[str], Any] = field(default_factory=dict, repr=False)

    @cached_property
    def always_readable(self) -> Mapping[str, Field] | None:
        """The readable fields, if they are the same for every caller."""
        if any(callable(field.read_rule) for field in self.fields.values()):
            return None

        return {name: f for name, f in self.fields.items() if f.read_rule}

    @cached_property
    def always_writable(self) -> Mapping[str, Field] | None:
        """The writable fields, if they are the same for every caller."""
        if any(callable(field.write_rule) for field in self.fields.values()):
            return None

        return {name: f for name, f in self.fields.items() if f.write_rule}


Need = Literal["get", "list"]

#: Returns the exposure through which the caller may get or list an entity's records, or
#: ``None`` if there is none.
Reach = Callable[[Entity, Need, Context], Exposure | None]


class CallerView:
    """One caller's access to an entity. Rule results are kept for one operation."""

    #: In a set of writes, the filters that its rules have returned so far.
    parsed: Parsed | None = None
    #: Called with the keys that a write by ``where`` has locked, and may refuse them.
    check_matches: Callable[[list[tuple[Any, ...]]], None] | None = None

    def __init__(self, exposure: Exposure, ctx: Context, reach: Reach) -> None:
        self.exposure = exposure
        self.entity = exposure.entity
        self.ctx = ctx
        self.reach = reach
        #: Notes to add to the tool's result.
        self.notes: list[str] = []
        #: The results of the rules that have run, by action.
        self.decisions: dict[str, Decision] = {}
        self._verdicts: dict[str, Verdict] = {}
        #: The views of related collections, which all views of one operation share.
        self._related: dict[tuple[Entity, Need], CallerView | None] = {}
        self._connected: tuple[Session, sa.Dialect] | None = None
        readable = exposure.always_readable

        if readable is None:
            fields = exposure.fields.items()
            readable = {name: f for name, f in fields if passes(f.read_rule, ctx)}

        self.readable = readable

    @property
    def session(self) -> Session:
        return (self._connected or self._connect())[0]

    @property
    def dialect(self) -> sa.Dialect:
        return (self._connected or self._connect())[1]

    @cached_property
    def writes(self) -> WriteSet:
        """The set that its writes belong to. A batch's steps may share one."""
        return WriteSet()

    def write_with(self, other: CallerView) -> None:
        """Make its writes part of the set that another view of the entity has begun."""
        self.writes, self._connected = other.writes, other._connected
        self.parsed = self.writes.parsed if self.writes.may_wait else None

    def connection(self) -> sa.Connection:
        """Return the session's connection to the entity's database."""
        return self.session.connection(bind_arguments={"mapper": self.entity.mapper})

    def decision(self, action: str) -> Decision:
        """Return the rows on which the caller may take an action."""
        if action not in self.decisions:
            self.decisions[action] = decide(self.entity, action, self.ctx, self.parsed)

        return self.decisions[action]

    def rows(self, action: str) -> Verdict:
        """Like :meth:`decision`, with a filter compiled to SQL."""
        if action not in self._verdicts:
            decision = self.decision(action)
            self._verdicts[action] = to_verdict(decision, self.entity, self.ctx)

        return self._verdicts[action]

    def assume(self, action: str, decision: Decision) -> None:
        """Reuse the result that a rule has just returned, instead of running it."""
        self.decisions[action] = decision

    def require(self, action: str) -> None:
        if self.decision(action) is False:
            raise ToolError(
                f"You may not {action} {self.entity.name}.", "access_denied"
            )

    def conditions(self, action: str) -> list[sa.ColumnElement[bool]]:
        """Return the rule as arguments for ``where``, with the app's read filter."""
        return self._with_app_filter(action, self.rows(action))

    def read_criteria(self) -> list[Criterion]:
        """Like ``conditions("read")``, but a rule's filter is left uncompiled."""
        return self._with_app_filter("read", self.decision("read"))

    def _with_app_filter(self, action: str, rows: Decision) -> list[Any]:
        if rows is False or action != "read":
            return as_conditions(rows)

        return [*query_filter(self.entity.mapper, self.session), *as_conditions(rows)]

    def listener_conditions(self) -> list[sa.ColumnElement[bool]]:
        """What to add to the read conditions where the model is not selected."""
        return listener_filter(self.entity.mapper, self.session)

    @cached_property
    def nested_conditions(self) -> tuple[sa.ColumnElement[bool], ...]:
        """A related view's read conditions, for a statement on another collection."""
        suffix = f"_hop{list(self._related.values()).index(self)}"
        return tuple(
            correlated_locally(with_own_names(condition, suffix))
            for condition in (*self.conditions("read"), *self.listener_conditions())
        )

    @property
    def follows_relations(self) -> bool:
        return bool(self._related)

    def searchable(self) -> list[Field]:
        names = self.entity.declared.search
        return [self.readable[name] for name in names if name in self.readable]

    def writable(self) -> Mapping[str, Field]:
        if (writable := self.exposure.always_writable) is not None:
            return writable

        fields = self.exposure.fields.items()
        return {name: f for name, f in fields if passes(f.write_rule, self.ctx)}

    def relations(self, need: Need = "get") -> dict[str, tuple[Relation, CallerView]]:
        """Return the relations that the caller may follow, and each target's view."""
        followed = {name: self.follow(name, need) for name in self.exposure.relations}
        return {name: found for name, found in followed.items() if found is not None}

    def follow(
        self, name: str, need: Need = "get"
    ) -> tuple[Relation, CallerView] | None:
        """:param need: What the caller must be able to do with a to-one target."""
        relation = self.exposure.relations.get(name)

        # A related row reveals the values that it was joined by, on both sides.
        if relation is None or hides(self.entity, self.readable, relation.local):
            return None

        target = self._view_of(relation.target, "list" if relation.many else need)

        if target is None or hides(relation.target, target.readable, relation.remote):
            return None

        if need == "list" and not target.exposure.list_enabled(self.ctx):
            return None

        return None if target.decision("read") is False else (relation, target)

    def references(self) -> dict[str, str]:
        """Map each foreign key to ``collection.field``, where the caller sees both."""
        names = {field.attribute: name for name, field in self.readable.items()}
        found: dict[str, str] = {}

        for reference in self.entity.references:
            for entity, keys in reference.targets:
                for attribute, key in zip(reference.attributes, keys, strict=True):
                    if attribute in names and names[attribute] not in found:
                        target = self._view_of(entity, "get")

                        if target and target.readable.get(key.name) is key:
                            found[names[attribute]] = f"{entity.name}.{key.name}"

        return found

    def _view_of(self, entity: Entity, need: Need) -> CallerView | None:
        if (entity, need) not in self._related:
            # A caller who may list a collection may see its single records too.
            view = self._view_of(entity, "list") if need == "get" else None

            if view is None and (exposure := self.reach(entity, need, self.ctx)):
                view = CallerView(exposure, self.ctx, self.reach)
                view._related = self._related

            self._related[entity, need] = view

        return self._related[entity, need]

    def _connect(self) -> tuple[Session, sa.Dialect]:
        session = self.ctx.db_session
        self._connected = session, session.get_bind(self.entity.mapper).dialect
        return self._connected


#: The rows that a rule admits: all, none, or those that meet a condition.
Verdict = sa.ColumnElement[bool] | bool
#: The same, but a filter is not compiled yet.
Decision = Verdict | Node

_SQL_TYPES = (sa.ColumnElement, QueryableAttribute)
#: What a row rule may return, besides a bool. A ``dict`` is the quicker to test for.
_RESULT_TYPES = (dict, *_SQL_TYPES, Mapping)


class InvalidFilter(UnsafeCondition):
    """A rule returned a filter that can't be parsed."""


def verdict(entity: Entity, action: str, ctx: Context) -> Verdict:
    """Return the rows on which the caller may take an action."""
    return to_verdict(decide(entity, action, ctx), entity, ctx)


def decide(
    entity: Entity, action: str, ctx: Context, parsed: Parsed | None = None
) -> Decision:
    """Like :func:`verdict`, for code that may need no SQL or have it cached."""
    return _apply(entity.declared.access[action], entity, ctx, action, entity, parsed)


def to_verdict(decision: Decision, entity: Entity, ctx: Context) -> Verdict:
    if not isinstance(decision, Node):
        return decision

    return compile_filter(decision, ctx.db_session.get_bind(entity.mapper).dialect)


def as_conditions(rows: Decision) -> list[Any]:
    """Return the rows that a rule admits as arguments for ``where``."""
    return [] if rows is True else [sa.false() if rows is False else rows]


def link_verdict(owner: Entity, relation: str, ctx: Context) -> Verdict:
    """Return the related rows that the caller may link and unlink."""
    rule, target = owner.declared.linkable[relation], owner.relations[relation].target
    return to_verdict(_apply(rule, target, ctx, "linkable", owner), target, ctx)


def _apply(
    rule: Rule,
    entity: Entity,
    ctx: Context,
    name: str,
    owner: Entity,
    parsed: Parsed | None = None,
) -> Decision:
    if ctx.access_mode == "system":
        return rule is not False

    result = evaluate(rule, ctx, _RESULT_TYPES)

    try:
        return _to_decision(result, entity, ctx, parsed)
    except UnsafeCondition as error:
        fix = (
            "Correct that part of the filter. Its keys are the model's attributes, and"
            " its values have their Python types, as in int(ctx.tenant) or Status.open."
            if isinstance(error, InvalidFilter)
            else "Correct the SQL condition, or return a filter in its place."
        )
        fault = RuleFault(str(owner.declared), f"returned {error}", fix, action=name)
        return deny(fault, ctx)


def _to_decision(
    result: Any, entity: Entity, ctx: Context, parsed: Parsed | None
) -> Decision:
    """Convert each form of result. Every row rule's result passes through here."""
    if isinstance(result, bool):
        return result

    if isinstance(result, _SQL_TYPES):
        return checked_condition(result, entity.mapper, lambda: ctx.db_session)

    try:
        if parsed is not None:
            return parse_once(result, entity, ctx, parsed)

        return parse_rule_filter(result, entity, ctx)
    except ToolError as error:
        raise InvalidFilter(f"an invalid filter ({error.message})") from None
