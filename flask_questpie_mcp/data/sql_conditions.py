"""Check the SQL condition that a rule returned, before it joins a statement."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Mapper, QueryableAttribute


class UnsafeCondition(Exception):
    """A rule's result could admit rows that its author did not mean to.

    The message completes "The rule returned ...".
    """


def checked_condition(condition: Any, mapper: Mapper[Any]) -> sa.ColumnElement[bool]:
    """Return a condition that is safe to use, or raise :class:`UnsafeCondition`."""
    if isinstance(condition, QueryableAttribute):
        condition = condition.__clause_element__()

    if not isinstance(condition, sa.BinaryExpression) and not isinstance(
        condition.type, sa.Boolean | sa.types.NullType
    ):
        raise UnsafeCondition("SQL that is a value, not a condition")

    # Another table would be joined to every row, and one match would allow them all.
    # The public way to this list builds a statement, at ten times the cost.
    for source in condition._from_objects:
        if not mapper.persist_selectable.is_derived_from(source._deannotate()):
            raise UnsafeCondition(
                "SQL that names another table outside a subquery (use 'has', 'any' or"
                " 'in_')"
            )

    checked: sa.ColumnElement[bool] = condition
    return checked
