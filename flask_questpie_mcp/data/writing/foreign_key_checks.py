"""A foreign key that a caller writes must name a row that the caller can read.

A collection's read rule says which rows those are. So a key into a table that has no
collection can be left as it is, emptied, or set by the app's own code, and no more.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from ...auth.rules import passes
from ...errors import ToolError, logger
from ..access.app_query_filters import query_filter
from ..access.row_rules import as_conditions, verdict
from ..access.visibility import CallerView
from ..db.column_selects import execute
from ..input_errors import invalid
from ..mapping.entities import Entity, Reference
from ..mapping.fields import Field
from ..row_keys import equal_to


def references_to_check(view: CallerView, sent: Collection[str]) -> list[Reference]:
    """:param sent: The attributes that the caller gave values for."""
    return [
        each
        for each in view.entity.references
        if each.targets
        or (view.ctx.access_mode != "system" and not each.set_by.isdisjoint(sent))
    ]


def check_references(
    view: CallerView,
    row: Any,
    references: Iterable[Reference],
    written: Collection[str],
) -> list[Reference]:
    """Check the foreign keys that were written. Return those with a NULL part.

    This runs before the flush. Otherwise the database's error would distinguish a
    missing row from a hidden one.
    """
    incomplete = []

    for reference in references:
        parts = (*reference.attributes, *reference.chosen_by)

        if not any(each in written for each in parts) or _names_another_table(
            view.entity, row, reference
        ):
            continue

        values = [getattr(row, attribute) for attribute in reference.attributes]

        if any(value is None for value in values):
            incomplete.append(reference)
        elif not reference.targets:
            logger.warning(
                "A value for %s of %s was refused (correlation id %s). %s",
                " and ".join(map(repr, reference.attributes)),
                view.entity.declared,
                view.ctx.correlation_id,
                reference.how_to_declare,
            )
            raise _missing_row_error(view, reference, written)
        elif not any(_readable(view, *each, values) for each in reference.targets):
            raise _missing_row_error(view, reference, written)

    return incomplete


def _names_another_table(entity: Entity, row: Any, reference: Reference) -> bool:
    """A key that the row directs to no known table is checked against all of them."""
    values = {name: getattr(row, name) for name in reference.chosen_by}
    return values != reference.chosen_by and any(
        (other.attributes, other.chosen_by) == (reference.attributes, values)
        for other in entity.references
    )


@contextmanager
def checking_defaults(
    view: CallerView,
    row: Any,
    incomplete: Sequence[Reference],
    written: Collection[str],
) -> Iterator[None]:
    """Around a flush: check the composite keys that a column's default completes."""
    partial = [
        reference
        for reference in incomplete
        if len(reference.attributes) > 1
        and any(getattr(row, name) is not None for name in reference.attributes)
    ]
    # Built first, since the session is unusable between a failed flush and rollback.
    error = _missing_row_error(view, partial[0], written) if partial else None

    try:
        yield
    except IntegrityError as e:
        if error is None:
            raise

        raise error from e

    check_references(view, row, partial, written)


def _missing_row_error(
    view: CallerView, reference: Reference, written: Collection[str]
) -> ToolError:
    paths = (
        f"data.{name}"
        for name, field in {**view.readable, **view.writable()}.items()
        if field.attribute in reference.attributes and field.attribute in written
    )
    reason = (
        "Refers to a record that does not exist."
        if reference.targets
        else "The server is not set up to take a value here. Leave it out."
    )
    return invalid(next(paths, "data"), reason)


def _readable(
    view: CallerView, target: Entity, fields: Sequence[Field], values: Sequence[Any]
) -> bool:
    rows = verdict(target, "read", view.ctx)

    # A key into a hidden field would be a way to guess its values.
    if rows is False or not all(passes(f.read_rule, view.ctx) for f in fields):
        return False

    dialect = view.session.get_bind(target.mapper).dialect
    statement = (
        sa.select(target.key[0].expression)
        .select_from(target.model)
        .where(*equal_to(fields, values, dialect), *as_conditions(rows))
        .where(*query_filter(target, view.session))
        .limit(1)
    )
    return execute(view.session, target, statement).first() is not None
