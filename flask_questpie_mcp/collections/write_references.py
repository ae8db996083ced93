"""Check the foreign keys that a caller writes.

Start at :func:`check_references`. Such a key must name a row that the caller can read,
by the read rule of that table's collection. It is checked before the flush, since the
database's error would tell a missing row from a hidden one. A key into a table with no
collection can be left as it is, emptied, or set by the app's code, and no more.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from sqlalchemy.exc import IntegrityError

from ..auth.rules import passes
from ..errors import ToolError, logger
from .access import CallerView, as_conditions, decide
from .entities import Entity, Reference
from .errors import invalid
from .fields import Field
from .filter_sql import query_filter
from .write_locks import Key, find_values
from .write_set import same_decision

if TYPE_CHECKING:
    from .write import Write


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

        if not any(each in written for each in parts):
            continue

        if reference.chosen_by and _names_another_table(view.entity, row, reference):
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
        elif not any(_readable(view, *each, [values]) for each in reference.targets):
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
def checking_defaults(write: Write) -> Iterator[None]:
    """Around a flush: check the composite keys that a column's default completes."""
    view, row, incomplete = write.view, write.row, write.incomplete
    # Built first, since the session is unusable between a failed flush and rollback.
    errors = [_missing_row_error(view, each, write.written) for each in incomplete]

    try:
        yield
    except IntegrityError as e:
        if not errors:
            raise

        raise errors[0] from e

    check_references(view, row, incomplete, write.written)


def check_ahead(view: CallerView, reference: Reference, keys: Sequence[Key]) -> None:
    """Learn at once which of these values of a foreign key name readable rows."""
    for target, fields in reference.targets:
        _readable(view, target, fields, keys)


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
    view: CallerView, target: Entity, fields: Sequence[Field], keys: Sequence[Key]
) -> bool:
    """Whether the caller can read a row that has one of these values."""
    writes, rows = view.writes, decide(target, "read", view.ctx, view.parsed)

    # A key into a hidden field would be a way to guess its values.
    if rows is False or not all(passes(f.read_rule, view.ctx) for f in fields):
        return False

    earlier, known = writes.readable.get((target, fields), (False, set()))

    if not same_decision(rows, earlier):
        known = set()
    elif len(keys) == 1 and tuple(keys[0]) in known:
        return True

    where = [*as_conditions(rows), *query_filter(target.mapper, view.session)]
    found = find_values(view, target, fields, keys, where)

    # An update may hide a row of its own table from the next write.
    if writes.may_wait and (target is not view.entity or writes.action == "create"):
        known.update(found)
        writes.readable[target, fields] = rows, known

    return bool(found)
