"""Run a collection's or a global's rule, and turn its result into a SQL condition."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import QueryableAttribute

from ...auth.rules import RuleFault, deny, evaluate
from ...context import Context
from ...errors import ToolError
from ...policy import Rule
from ..filters.filter_sql import Node, compile_filter
from ..mapping.entities import Entity
from .rule_filters import parse_rule_filter
from .sql_conditions import UnsafeCondition, checked_condition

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


def decide(entity: Entity, action: str, ctx: Context) -> Decision:
    """Like :func:`verdict`, for code that may need no SQL or have it cached."""
    return _apply(entity.declared.access[action], entity, ctx, action, entity)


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
    rule: Rule, entity: Entity, ctx: Context, name: str, owner: Entity
) -> Decision:
    if ctx.access_mode == "system":
        return rule is not False

    result = evaluate(rule, ctx, _RESULT_TYPES)

    try:
        return _to_decision(result, entity, ctx)
    except UnsafeCondition as error:
        fix = (
            "Correct that part of the filter. Its keys are the model's attributes."
            if isinstance(error, InvalidFilter)
            else "Correct the SQL condition, or return a filter in its place."
        )
        fault = RuleFault(str(owner.declared), f"returned {error}", fix, action=name)
        return deny(fault, ctx)


def _to_decision(result: Any, entity: Entity, ctx: Context) -> Decision:
    """Convert each form of result. Every row rule's result passes through here."""
    if isinstance(result, bool):
        return result

    if isinstance(result, _SQL_TYPES):
        return checked_condition(result, entity.mapper, lambda: ctx.db_session)

    try:
        return parse_rule_filter(result, entity, ctx)
    except ToolError as error:
        raise InvalidFilter(f"an invalid filter ({error.message})") from None
