"""Random filters, sorts and cursor walks, against a plain Python model of the rows."""

import datetime as dt
import enum
import operator
import random
import re
from decimal import Decimal

import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from tests.collections.site import walk


class Base(DeclarativeBase):
    pass


class Size(enum.Enum):
    small = "small"
    medium = "medium"
    large = "large"


class Item(Base):
    __tablename__ = "items"
    id: Mapped[int] = mapped_column(primary_key=True)
    owner: Mapped[int]
    number: Mapped[int | None]
    word: Mapped[str | None] = mapped_column(sa.String(10))
    text: Mapped[str | None] = mapped_column(sa.String(10))
    price: Mapped[Decimal | None] = mapped_column(sa.Numeric(6, 2))
    ratio: Mapped[float | None] = mapped_column(sa.Float(24))
    flag: Mapped[bool | None]
    moment: Mapped[dt.datetime | None]
    day: Mapped[dt.date | None]
    size: Mapped[Size | None]


# "word" sorts alike in every collation. "text" is for patterns, and doesn't.
VALUES = {
    "number": [-3, 0, 1, 2, 7],
    "word": ["a", "ab", "b", "ba", "c1"],
    "text": ["50%", "5_0", "Ab", "aB/c", "a\\b", "[x]*?", "été", "ete", ""],
    "price": [Decimal(text) for text in ("-1.50", "0.10", "0.30", "10.00", "9.99")],
    "ratio": [-2.5, 0.1, 0.3, 1.1],
    "flag": [False, True],
    "moment": [dt.datetime(2026, 3, d, h) for d in (1, 2) for h in (0, 9, 23)],
    "day": [dt.date(2026, month, 1) for month in (1, 2, 11)],
    "size": list(Size),
}
PIECES = [
    "%",
    "_",
    "a",
    "B",
    "b",
    "5",
    "\\%",
    "\\_",
    "\\\\",
    "/",
    "[",
    "*",
    "?",
    "é",
    "e",
]
RANGES = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
OPPOSITES = {"ne": "eq", "notIn": "in", "notLike": "like", "notIlike": "ilike"}


def as_json(value):
    if isinstance(value, dict):
        return {key: as_json(each) for key, each in value.items()}

    if isinstance(value, list):
        return [as_json(each) for each in value]

    if isinstance(value, Size):
        return value.value

    return str(value) if isinstance(value, Decimal | dt.date) else value


def random_test(rng, name):
    if name == "text":
        how = rng.choice(
            [
                "like",
                "ilike",
                "notLike",
                "notIlike",
                "contains",
                "startsWith",
                "endsWith",
            ]
        )
        pieces = rng.choices(PIECES, k=rng.choice([1, 1, 2]))
        return {how: "".join(pieces) + ("%" if "ike" in how else "")}

    values = [*VALUES[name], None]
    ranges = [] if name in ("flag", "size") else list(RANGES)
    how = rng.choice(["", "eq", "ne", "in", "notIn", "isNull", "isNotNull", *ranges])

    if how in ("in", "notIn"):
        return {how: rng.sample(values, rng.randrange(3))}

    if how.startswith("is"):
        return {how: rng.random() < 0.5}

    value = rng.choice(VALUES[name] if how in RANGES else values)
    return {how: value} if how else value


def random_where(rng, level=1):
    where = {}

    for _ in range(rng.choice([1, 1, 2])):
        if level < 3 and rng.random() < 0.4:
            groups = [random_where(rng, level + 1) for _ in range(rng.randint(1, 3))]
            joiner = rng.choice(["OR", "OR", "AND", "NOT"])
            where[joiner] = groups[0] if joiner == "NOT" else groups
        else:
            name = rng.choice([*VALUES, "text"])
            where[name] = random_test(rng, name)

    return where


def passes(value, how, operand):
    if how in OPPOSITES:
        return not passes(value, OPPOSITES[how], operand)

    if how in ("eq", "in"):
        return value in (operand if how == "in" else [operand])

    if how in ("isNull", "isNotNull"):
        return (value is None) == (operand == (how == "isNull"))

    if value is None:
        return False

    if how in RANGES:
        return RANGES[how](value, operand)

    if how != "like":
        value, operand = value.lower(), operand.lower()

    if how in ("like", "ilike"):
        wild = {"%": ".*", "_": "."}
        parts = (wild.get(p, re.escape(p[-1])) for p in re.findall(r"\\?.", operand))
        return bool(re.fullmatch("".join(parts), value))

    return getattr(value, how.lower().replace("contains", "__contains__"))(operand)


def meets(row, where):
    def holds(name, given):
        if name == "NOT":
            return not meets(row, given)

        if name in ("OR", "AND"):
            return (any if name == "OR" else all)(meets(row, each) for each in given)

        tests = given if isinstance(given, dict) else {"eq": given}
        return all(passes(row[name], *test) for test in tests.items())

    return all(holds(*clause) for clause in where.items())


def ordered(rows, sort, nulls_are_large):
    descends = bool(sort) and sort[-1].startswith("-")
    rows = sorted(rows, key=lambda row: row["id"], reverse=descends)

    for term in reversed(sort):
        name = term.lstrip("-")
        ranks = [None, *(VALUES[name] if name == "size" else sorted(VALUES[name]))]
        ranks = [*ranks[1:], None] if nulls_are_large else ranks
        rows.sort(
            key=lambda row, n=name, r=ranks: r.index(row[n]), reverse=name != term
        )

    return rows


def fill(site, rng):
    rows = [
        {"id": id, "owner": rng.choice([1, 1, 1, 2])}
        | {name: rng.choice([*values, None]) for name, values in VALUES.items()}
        for id in range(1, 49)
    ]
    site.create(Base, *(Item(**row) for row in rng.sample(rows, len(rows))))
    site.collection(
        "items", Item, fields=["id", *VALUES], access=lambda ctx: Item.owner == 1
    )
    return [row for row in rows if row["owner"] == 1]


def test_filters(site):
    """Any ``where`` selects and counts the rows that the model does."""
    rng = random.Random(1)
    rows, wire, partial = fill(site, rng), site.wire(), 0

    for _ in range(150):
        where = random_where(rng)
        expected = [row["id"] for row in rows if meets(row, where)]
        arguments = {"where": as_json(where)}
        found = walk(wire, "items_list", limit=100, columns=["id"], **arguments)
        assert [record["id"] for record in found] == expected, where
        assert wire.value("items_count", arguments) == {"count": len(expected)}
        partial += 0 < len(expected) < len(rows)

    assert partial > 75


def test_walks(site):
    """Cursors visit each row once and in order, through nulls, ties and directions."""
    rng = random.Random(2)
    rows, wire = fill(site, rng), site.wire()
    sortable = [name for name in VALUES if name != "text"]
    sorts = [[sign + name] for name in sortable for sign in ("", "-")]
    sorts += [
        [rng.choice(["", "-"]) + n for n in rng.sample(sortable, rng.randint(2, 4))]
        for _ in range(24)
    ]

    for sort in [[], *sorts]:
        where = random_where(rng) if rng.random() < 0.3 else {}
        chosen = [row for row in rows if meets(row, where)]
        expected = ordered(chosen, sort, site.kind == "postgresql")
        found = walk(
            wire, "items_list", where=as_json(where), sort=sort, limit=rng.randint(3, 9)
        )
        assert [r["id"] for r in found] == [r["id"] for r in expected], (sort, where)
