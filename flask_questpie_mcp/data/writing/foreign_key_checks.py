"""A foreign key that a caller writes must name a row that the caller can read."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from ...auth.rules import passes
from ...errors import ToolError
from ..access.app_query_filters import query_filter
from ..access.row_rules import as_conditions, verdict
from ..access.visibility import CallerView
from ..input_errors import invalid
from ..mapping.entities import Entity, Reference
from ..mapping.fields import Field
from ..row_keys import equal_to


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
        if not any(attribute in written for attribute in reference.attributes):
            continue

        values = [getattr(row, attribute) for attribute in reference.attributes]

        if any(value is None for value in values):
            incomplete.append(reference)
        elif not any(_readable(view, *each, values) for each in reference.targets):
            raise _missing_row_error(view, reference, written)

    return incomplete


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
    return invalid(next(paths, "data"), "Refers to a record that does not exist.")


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
    return view.session.execute(statement).first() is not None
