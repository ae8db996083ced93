"""Sort orders, keyset pagination and its cursors.

Every order ends in the primary key, so no two rows tie. A *position* is the sort values
of a page's last row, and :func:`ranges_after` gives the conditions for the rows after
it, in the form that each database can seek to in an index. Each database keeps its own
place for NULL.

A position is made of values exactly as the database compares them, which may not be as
results show them: a type can round, convert, or read several spellings as one. Where a
position is too long for a cursor, or wouldn't come back from one unchanged, the cursor
keeps the previous position and counts the rows to skip.

A cursor is MessagePack in base64: a version, a checksum of the listing's order and
filter, the position and that count. It holds only values that its caller has the right
to read, and reveals no more than a ``where`` could. So it needs no secret, and a forged
one gains nothing. A caller who can't read the key gets no position, and can send none.
"""

from __future__ import annotations

import base64
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import sqlalchemy as sa

from ..db.drivers import MYSQL
from ..errors import ToolError
from ..schema.values import encode_text, to_json
from .access import CallerView
from .dialects import Condition
from .entities import Entity, Relation
from .errors import invalid
from .fields import Field
from .kinds import SQLITE_VALUE, Kind, base_type
from .types import kind_of

MAX_SORT_FIELDS = 8

# Models also write "title desc" or "title:desc".
_NAMED_DIRECTION = re.compile(r"(.+)[ :](asc|desc)", re.IGNORECASE)

#: Fields, and whether each descends.
Sort = tuple[tuple[Field, bool], ...]


@dataclass(frozen=True, eq=False)
class Term:
    """One step of an order. ``kind`` reads and shows its values in a cursor."""

    field: Field
    descending: bool
    expression: Any
    kind: Kind
    #: What to select for a position, and to bind one as.
    selected: Any
    bound_as: Any
    nulls_last: bool

    @property
    def clause(self) -> Any:
        return self.expression.desc() if self.descending else self.expression


def read_directions(
    names: Sequence[str], find: Callable[[str, str], Field]
) -> dict[Field, bool]:
    """Read ``sort``. ``find`` returns the field for a name, or raises."""
    if len(names) > MAX_SORT_FIELDS:
        raise invalid("sort", f"Give at most {MAX_SORT_FIELDS} fields.")

    directions: dict[Field, bool] = {}

    for name, descending in map(split_direction, names):
        field = find(name, "sort")

        if not field.sortable:
            raise invalid("sort", f"The field {field.name!r} has no order.")

        directions.setdefault(field, descending)

    return directions


def split_direction(name: str) -> tuple[str, bool]:
    """Return an entry of ``sort`` without its direction, and whether it descends."""
    if named := _NAMED_DIRECTION.fullmatch(name):
        name = ("-" if named[2].lower() == "desc" else "") + named[1]

    return name[1:] if name[:1] in ("-", "+") else name, name[:1] == "-"


def relation_order(relation: Relation, target: CallerView) -> Sort:
    """Return the relationship's order, unless it would reveal hidden values."""
    sortable = {f.attribute: f for f in target.readable.values() if f.sortable}

    if not relation.many:
        choosing = relation.remote.intersection(dict(relation.order))
        sortable |= {each: target.entity.field_for(each) for each in choosing}

    if any(attribute not in sortable for attribute, _ in relation.order):
        return ()

    return tuple((sortable[attribute], down) for attribute, down in relation.order)


def total_order(entity: Entity, sort: Sort) -> Sort:
    """Add the key. It sorts like the last field, so that one index serves."""
    directions = dict(sort)

    for field in entity.key:
        directions.setdefault(field, sort[-1][1] if sort else False)

    return tuple(directions.items())


def terms_of(entity: Entity, sort: Sort, dialect: sa.Dialect) -> tuple[Term, ...]:
    return tuple(term_of(*each, dialect) for each in total_order(entity, sort))


def ranges_after(
    terms: Sequence[Term], position: Sequence[Any], dialect: sa.Dialect
) -> list[Condition]:
    """Return the rows after a position, as conditions to query in order.

    Each is a single range of an index on the first term. SQLite and PostgreSQL would
    answer their union by reading from the start.
    """
    ranges = _ranges(terms, position)

    # PostgreSQL seeks by a whole row of values, which saves a trip for the ties.
    if dialect.name == "postgresql" and _compares_as_row(terms, position):
        row = sa.tuple_(*(term.expression for term in terms))
        edge = sa.tuple_(*map(sa.literal, position, (t.bound_as for t in terms)))
        return [row < edge if terms[0].descending else row > edge, *ranges[2:]]

    if dialect.name not in MYSQL or len(terms) == 1:
        return ranges

    # MariaDB is the other way round: it seeks within a union, but reads a tie alone
    # from its start. The empty range makes a union even of the last tie.
    return [any_of([*ranges, terms[0].expression < sa.literal_column("NULL")])]


def _compares_as_row(terms: Sequence[Term], position: Sequence[Any]) -> bool:
    first, *rest = terms
    alike = (t.descending == first.descending and not t.field.nullable for t in rest)
    return bool(rest) and all(alike) and all(value is not None for value in position)


def _ranges(terms: Sequence[Term], position: Sequence[Any]) -> list[Condition]:
    term, value = terms[0], position[0]
    column, ranges = term.expression, []
    bound = sa.literal(value, term.bound_as)

    if len(terms) > 1:
        tie = column.is_(None) if value is None else column == bound
        ranges.append(tie & any_of(_ranges(terms[1:], position[1:])))

    if value is not None:
        ranges.append(column < bound if term.descending else column > bound)

    if term.field.nullable and term.nulls_last == (value is not None):
        ranges.append(column.is_not(None) if value is None else column.is_(None))

    return ranges


def any_of(conditions: Iterable[Condition]) -> Condition:
    return sa.or_(sa.false(), *conditions)


def stored(expression: Any, dialect: sa.Dialect) -> Any:
    """Return the expression without SQLAlchemy's bind and result conversions."""
    own = expression.type
    plain = isinstance(own, sa.Integer | sa.String) and not isinstance(own, sa.Enum)

    if plain:
        return expression

    if dialect.name == "sqlite":
        return sa.type_coerce(expression, _Unconverted())

    base = base_type(own, dialect)
    return expression if base is own else sa.type_coerce(expression, base)


class _Unconverted(sa.types.UserDefinedType[Any]):
    cache_ok = True


def term_of(field: Field, descending: bool, dialect: sa.Dialect) -> Term:
    expression = field.expression
    base = base_type(expression.type)

    # Left alone, each database orders an enum its own way, and MariaDB compares one
    # in another order than it sorts it.
    if isinstance(base, sa.Enum):
        ranks = {label: rank for rank, label in enumerate(base.enums)}
        expression = sa.case(ranks, value=sa.cast(expression, sa.String))

    selected = expression = stored(expression, dialect)

    # A single-precision number arrives rounded to a few digits, unless widened first.
    if isinstance(expression.type, sa.Float):
        if dialect.name in MYSQL:
            selected = sa.type_coerce(selected + sa.literal_column("0e0"), sa.Double())
        else:
            selected = sa.cast(selected, sa.Double())

    bound_as = selected.type

    if isinstance(bound_as, sa.Integer):
        bound_as = sa.BigInteger()

    kind = SQLITE_VALUE if dialect.name == "sqlite" else kind_of(bound_as, None)
    nulls_are_large = dialect.name in ("postgresql", "oracle")
    return Term(
        field=field,
        descending=descending,
        expression=expression,
        kind=kind or field.kind,
        selected=selected,
        bound_as=bound_as,
        nulls_last=nulls_are_large != descending,
    )


_VERSION = 1
_MAX_LENGTH = 1_200
_MAX_SKIP = 2**31 - 1
#: Keeps a cursor short, and within the prefix by which MariaDB sorts long text.
_MAX_VALUE_LENGTH = 200

_encode = msgspec.msgpack.Encoder(enc_hook=encode_text, order="deterministic").encode
_decode = msgspec.msgpack.Decoder(tuple[int, int, list[Any] | None, int]).decode


@dataclass(frozen=True, slots=True)
class Cursor:
    """The rows after ``position``, without the first ``skip`` of them.

    Skipping is the fallback for a row whose position can't be stored in a cursor.
    """

    position: Sequence[Any] | None = None
    skip: int = 0


def fingerprint(name: str, terms: Sequence[Term], where: Any) -> int:
    """Identify a listing, to detect a cursor that is sent with other arguments."""
    order = [(term.field.name, term.descending) for term in terms]

    try:
        filters = to_json(where) if where else None
    except TypeError:
        filters = None  # From Python code, with an object of a column's own type.

    return zlib.crc32(_encode([name, order, filters]))


def write_cursor(cursor: Cursor, terms: Sequence[Term], listing: int) -> str | None:
    """Encode the cursor. Return ``None`` if its position would not round-trip."""
    shown = None

    if cursor.position is not None:
        shown = [
            value if value is None or term.kind.show is None else term.kind.show(value)
            for term, value in zip(terms, cursor.position, strict=True)
        ]

        if _position(terms, shown) != list(cursor.position):
            return None

    packed = _encode((_VERSION, listing, shown, cursor.skip))
    text = base64.urlsafe_b64encode(packed).rstrip(b"=").decode()
    return text if len(text) <= _MAX_LENGTH else None


def read_cursor(text: Any, terms: Sequence[Term], listing: int, keyed: bool) -> Cursor:
    """:param keyed: Whether the caller may read, and therefore send, a position."""
    error = invalid(
        "cursor", "Not a cursor. Send nextCursor as it came, or none to start again."
    )

    if not isinstance(text, str) or len(text) > _MAX_LENGTH:
        raise error

    try:
        packed = base64.urlsafe_b64decode(text.strip() + "==")
        version, made_for, shown, skip = _decode(packed)
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise error from None

    if version != _VERSION or not 0 <= skip <= _MAX_SKIP:
        raise error

    if made_for != listing:
        raise invalid(
            "cursor",
            "This cursor belongs to another listing. Send it with the same 'where' and"
            " 'sort' as the call that gave it.",
        )

    if shown is None:
        return Cursor(None, skip)

    if not keyed or (position := _position(terms, shown)) is None:
        raise error

    return Cursor(position, skip)


def _position(terms: Sequence[Term], shown: list[Any]) -> list[Any] | None:
    if len(shown) != len(terms) or any(
        isinstance(value, str | bytes) and len(value) > _MAX_VALUE_LENGTH
        for value in shown
    ):
        return None

    try:
        return [
            None if value is None else term.kind.read(value, "cursor")
            for term, value in zip(terms, shown, strict=True)
        ]
    except ToolError:
        return None
