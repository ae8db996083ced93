"""A foreign key that a caller writes must name a row that the caller can read."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from ..auth.rules import passes
from ..errors import ToolError
from .entities import Entity, Reference
from .fields import Field
from .records import equal_to
from .row_rules import verdict
from .visibility import View, invalid


def check_references(
    view: View, row: Any, references: Iterable[Reference], written: Collection[str]
) -> list[Reference]:
    """Check those that were written. Gives the ones that still lack a part.

    This comes before the flush, or the database's own refusal would tell a row that is
    missing from one that is hidden.
    """
    incomplete = []

    for reference in references:
        if not any(attribute in written for attribute in reference.attributes):
            continue

        values = [getattr(row, attribute) for attribute in reference.attributes]

        if any(value is None for value in values):
            incomplete.append(reference)
        elif not any(_readable(view, *each, values) for each in reference.targets):
            raise _refusal(view, reference, written)

    return incomplete


def flush_checking(
    view: View, row: Any, incomplete: Sequence[Reference], written: Collection[str]
) -> None:
    """Flush, then check the composite keys that a column's default has completed."""
    begun = [
        reference
        for reference in incomplete
        if len(reference.attributes) > 1
        and any(getattr(row, name) is not None for name in reference.attributes)
    ]
    # Made first, as the session is of no use between a failed flush and its rollback.
    refusal = _refusal(view, begun[0], written) if begun else None

    try:
        view.session.flush()
    except IntegrityError as e:
        if refusal is None:
            raise

        raise refusal from e

    check_references(view, row, begun, written)


def _refusal(view: View, reference: Reference, written: Collection[str]) -> ToolError:
    paths = (
        f"data.{name}"
        for name, field in {**view.readable, **view.writable()}.items()
        if field.attribute in reference.attributes and field.attribute in written
    )
    return invalid(next(paths, "data"), "Refers to a record that does not exist.")


def _readable(
    view: View, target: Entity, fields: Sequence[Field], values: Sequence[Any]
) -> bool:
    rows = verdict(target, "read", view.ctx)

    # A key into a hidden field would be a way to guess its values.
    if rows is False or not all(passes(f.read_rule, view.ctx) for f in fields):
        return False

    dialect = view.session.get_bind(target.mapper).dialect
    statement = (
        sa.select(target.key[0].expression)
        .select_from(target.model)
        .where(*equal_to(fields, values, dialect), *([] if rows is True else [rows]))
        .limit(1)
    )
    return view.session.execute(statement).first() is not None
