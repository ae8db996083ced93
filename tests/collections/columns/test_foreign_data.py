"""A SQLite file that another program wrote, with its own spellings of values."""

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.automap import automap_base

from tests.collections.site import ids, walk

SPELLINGS = [
    "2021-01-02",
    "2021-01-02 00:00:00",
    "2021-01-02 00:00:00.000",
    "2021-01-02 00:00:00.000000",
    "2021-01-02T00:00:00",
]
SAME = [2, 3, 4, 5, 6]


@pytest.fixture
def wire(lite):
    lite.sql(
        "CREATE TABLE [Sale] (id INTEGER PRIMARY KEY, [SoldAt] DATETIME,"
        " [Total] NUMERIC(10, 2))"
    )
    moments = ["2021-01-01 23:59:59", *SPELLINGS, "2021-01-02 00:00:00.500"]

    for moment, total in zip(
        moments, [0.3, 0.1 + 0.2, 1, 0.3, 1.98, 1, 0.301], strict=True
    ):
        insert = sa.text("INSERT INTO Sale VALUES (NULL, :moment, :total)")
        lite.sql(insert.bindparams(moment=moment, total=total))

    base = automap_base()
    base.prepare(autoload_with=lite.engine)
    return lite.collection(
        "sales", base.classes.Sale, fields=["id", "SoldAt", "Total"], access=True
    )


def test_moments_compare_by_value(wire):
    """Every spelling of a moment is equal to it, and neither before nor after it."""
    for how, expected in {
        "eq": SAME,
        "ne": [1, 7],
        "gt": [7],
        "gte": [*SAME, 7],
        "lt": [1],
        "lte": [1, *SAME],
    }.items():
        where = {"SoldAt": {how: "2021-01-02T00:00:00Z"}}
        assert ids(wire.value("sales_list", {"where": where})) == expected, how

    where = {"SoldAt": {"in": ["2021-01-01T23:59:59Z", "2021-01-02T00:00:00.5Z"]}}
    assert ids(wire.value("sales_list", {"where": where})) == [1, 7]


@pytest.mark.parametrize("sort", ["SoldAt", "-SoldAt", "Total", "-Total"])
def test_cursors_hold_what_is_stored(wire, sort):
    """Values that are stored apart but shown alike make no row repeat or vanish."""
    whole = walk(wire, "sales_list", sort=[sort])
    assert len(whole) == 7
    assert walk(wire, "sales_list", sort=[sort], limit=1) == whole


def test_decimals_keep_their_places(wire):
    """A NUMERIC that SQLite holds as an integer or a float is shown to its scale."""
    page = wire.value("sales_list", {"where": {"Total": {"in": ["1", "1.98"]}}})
    assert [record["Total"] for record in page["docs"]] == ["1.00", "1.98", "1.00"]
