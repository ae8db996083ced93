"""A filter that a rule returned, as a tree of nodes.

It sees the whole model, takes Python values as they are, and follows SQL's logic: a
missing value is unknown, and only true admits a row.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.orm import Mapper, QueryableAttribute

from ...auth.truth_tests import run_rule
from ...context import Context
from ...errors import ConfigurationError
from ..columns.value_kinds import ARRAY_TESTS, TEXT
from ..db.comparisons import Condition
from ..filters.filter_parser import SUBSTRING_TESTS, FilterParser, Step
from ..filters.filter_sql import Constant, Node, Not, all_of
from ..filters.relation_hops import Hop
from ..input_errors import invalid, unknown
from ..mapping.entities import Entity
from ..mapping.fields import Field, bare_sql, model_field
from .app_query_filters import listener_filter, model_filter
from .rule_values import checked_value, opaque_field, wrong_type
from .sql_conditions import missing_as_unknown

_ROOT = "filter"
_MIXED = "A filter can't hold a SQL condition. Write the rule in one form."


def parse_rule_filter(filter: Mapping[Any, Any], entity: Entity, ctx: Context) -> Node:
    """Parse a rule's filter. One that is not valid raises ``ToolError``.

    This builds no SQL, so a listing can ask a rule without opening a session.
    """
    try:
        clauses = _RuleParser(entity, entity.mapper, ctx).parse(filter, _ROOT)
    except RecursionError:
        raise invalid(_ROOT, "Is nested too deeply.") from None

    if not clauses:
        raise invalid(_ROOT, "Must not be empty. To admit every row, return True.")

    return all_of(clauses)


class _RuleParser(FilterParser):
    """Sees every mapped attribute of ``mapper``, whatever is declared for it."""

    def __init__(self, entity: Entity, mapper: Mapper[Any], ctx: Context) -> None:
        self.entity = entity
        self.mapper = mapper
        self.ctx = ctx
        self._known = entity.rule_attributes[mapper]
        self._hybrids: dict[str, Field] = {}

    def parse(self, group: Any, path: str, level: int = 1) -> list[Node]:
        if isinstance(group, sa.ColumnElement | QueryableAttribute):
            raise invalid(path, _MIXED)

        return super().parse(group, path, level)

    def has_field(self, name: str) -> bool:
        return isinstance(self._attribute(name), Field)

    def field(self, name: str, path: str) -> Field:
        if isinstance(found := self._attribute(name), Field):
            return found

        names = self.mapper.all_orm_descriptors.keys()
        known = [each for each in names if self._is_usable(each)]
        raise unknown("attribute", name.partition(".")[0], known, path)

    def follow(self, name: str, path: str, depth: int) -> Step | None:
        found = self._attribute(name)

        if isinstance(found, Field):
            raise invalid(path, f"{name!r} is not a relationship.")

        if found is None:
            return None

        parser = _RuleParser(self.entity, found.far, self.ctx)
        return Step(found, parser, parser._app_filter)

    def negate(self, node: Node) -> Node:
        return Not(node)

    def absent(self, group: Any) -> list[Node] | None:
        # False is what another rule returns when there is no user to build a filter of.
        return [Constant(None)] if group is None or group is False else None

    def is_unknown(self, operator: str, operand: Any) -> bool:
        if operator in SUBSTRING_TESTS and isinstance(operand, str):
            return not operand

        if operator in ARRAY_TESTS and _is_collection(operand):
            empty = operator == "arrayContains" and not operand
            return empty or any(each is None for each in operand)

        return operand is None

    def allows_empty_or(self) -> bool:
        return True

    def value(self, field: Field, given: Any, path: str) -> Any:
        return checked_value(field, given, path, self._dialect)

    def values(self, given: Any, path: str) -> list[Any]:
        if not _is_collection(given):
            raise wrong_type(given, "a list", path)

        return list(given)

    def text(self, given: Any, path: str) -> str:
        if not issubclass(type(given), str):
            raise wrong_type(given, "str", path)

        text: str = TEXT.read(str.__str__(given), path)
        return text

    def flag(self, given: Any, path: str) -> bool:
        if given is not True and given is not False:
            raise wrong_type(given, "bool", path)

        return bool(given)

    def _app_filter(self) -> list[Condition]:
        mapper, session = self.mapper, self.ctx.db_session
        return [*model_filter(mapper, session), *listener_filter(mapper, session)]

    def _dialect(self) -> sa.Dialect:
        return self.ctx.db_session.get_bind(self.entity.mapper).dialect

    def _attribute(self, name: str) -> Field | Hop | None:
        if name in self._known or not self._is_usable(name):
            return self._known.get(name)

        mapper = self.mapper
        own = mapper.synonyms[name].name if name in mapper.synonyms else name

        if own in mapper.attrs:
            return self._known.setdefault(name, self._look_up(own))

        if own not in self._hybrids:
            self._hybrids[own] = self._hybrid(own)

        return self._hybrids[own]

    def _is_usable(self, name: str) -> bool:
        mapper = self.mapper
        name = mapper.synonyms[name].name if name in mapper.synonyms else name
        return (
            name in mapper.column_attrs
            or name in mapper.relationships
            or isinstance(mapper.all_orm_descriptors.get(name), hybrid_property)
        )

    def _look_up(self, name: str) -> Field | Hop:
        mapper = self.mapper

        if name in mapper.relationships:
            if not (hop := Hop(mapper, mapper.relationships[name])).is_supported:
                message = f"{name!r} joins a polymorphic subquery. Use a SQL condition."
                raise invalid(_ROOT, message)

            return hop

        try:
            return model_field(self.entity.declared, mapper, name)
        except ConfigurationError:
            return opaque_field(mapper, name)

    def _hybrid(self, name: str) -> Field:
        """Run a hybrid as a part of the rule, since it too may look at the caller."""
        try:
            sql = bare_sql(run_rule(attrgetter(name), self.mapper.class_))
            sql = missing_as_unknown(sql)
            return model_field(self.entity.declared, self.mapper, name, sql)
        except Exception as e:
            message = f"The hybrid {name!r} has no usable SQL expression"
            raise invalid(_ROOT, f"{message} ({type(e).__name__}).") from None


def _is_collection(value: Any) -> bool:
    return isinstance(value, Collection) and not isinstance(
        value, str | bytes | bytearray | Mapping
    )
