"""A fault of the app or its stored data is ``internal``, and is named in the log."""

import pytest
import sqlalchemy as sa
import sqlalchemy_utils as utils
from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.orm import DeclarativeBase, relationship, validates

from .column_table import decorated
from .site import ids


class Base(DeclarativeBase):
    pass


def secretive(text):
    return object() if text == "odd" else text


class Event(Base):
    __tablename__ = "events"
    id = sa.Column(sa.Integer, primary_key=True)
    title = sa.Column(sa.String(9))
    ends = sa.Column(sa.DateTime)
    state = sa.Column(utils.ChoiceType([("on", "On")]))
    note = sa.Column(decorated(sa.String(9), str, secretive))
    seats = sa.Column(sa.Integer, default=1)
    owner = sa.Column(sa.String(9), nullable=False)
    parent_id = sa.Column(sa.ForeignKey("events.id"))
    parent = relationship("Event", remote_side=id)

    @hybrid_property
    def share(self):
        return 100 // self.seats

    @validates("owner")
    def check_owner(self, key, value):
        if not value.islower():
            raise ValueError(value)

        return value


def serve(site, **options):
    site.create(Base, Event(owner="ann"), Event(owner="ann", parent_id=1))
    return site.collection(
        "events",
        Event,
        fields=["id", "title", "ends", "state", "note", "share"],
        writable=["title"],
        relations={"parent": "events"},
        access=True,
        **options,
    )


def logged(wire, caplog, tool, arguments=None):
    """Return the exception that was logged for a call that must be ``internal``."""
    caplog.clear()
    assert wire.error(tool, arguments)[0] == "internal"
    [error] = [record.exc_info[1] for record in caplog.records if record.exc_info]
    return error


def test_unreadable_values(site, caplog):
    """Whether the driver, the column's type or the conversion to JSON fails on it."""
    wire = serve(site)
    faults = {"state": "gone", "note": "odd"}

    if site.kind != "mariadb":
        faults["ends"] = "infinity"

    for name, stored in faults.items():
        site.sql(f"UPDATE events SET {name} = '{stored}' WHERE id = 1")

        for tool, arguments in [
            ("events_list", {}),
            ("events_get", {"id": 1}),
            ("events_get", {"id": 2, "with": ["parent"]}),
            ("events_update", {"id": 1, "data": {"title": "New"}}),
        ]:
            error = logged(wire, caplog, tool, arguments)
            assert f"of {name!r} in the collection 'events'" in str(error), tool
            assert error.__cause__ is not None

        assert ids(wire.value("events_list", {"columns": ["id", "title"]})) == [1, 2]
        site.sql(f"UPDATE events SET {name} = NULL")

    assert site.sql("SELECT title FROM events WHERE id = 1") == [(None,)]


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_expression_that_fails_on_a_row(site, caplog):
    wire = serve(site)
    site.sql("UPDATE events SET seats = 0")
    assert "'share'" in str(logged(wire, caplog, "events_list"))
    assert "'share'" in str(
        logged(wire, caplog, "events_count", {"where": {"share": 1}})
    )


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_operand_that_fails_is_still_the_callers(site):
    class Base(DeclarativeBase):
        pass

    class Row(Base):
        __tablename__ = "things"
        id = sa.Column(sa.Integer, primary_key=True)
        scaled = sa.Column(decorated(sa.Integer, lambda v: v * 10, lambda v: v // 10))
        numbers = sa.Column(sa.ARRAY(sa.Integer))

    site.create(Base, Row(scaled=1, numbers=[1]))
    site.collection("rows", Row, fields=["scaled", "numbers"], access=True)

    for where in ({"scaled": 2**40}, {"numbers": {"arrayOverlaps": [2**40]}}):
        for tool in ("rows_list", "rows_count"):
            assert site.wire().error(tool, {"where": where})[0] == "invalid_input"


def test_required_column_that_nothing_fills(site, caplog):
    error = logged(serve(site), caplog, "events_create", {"data": {"title": "New"}})
    assert "left 'owner' without" in str(error)


def test_rejected_assignment(lite, caplog):
    """The caller didn't choose the value, so it isn't their invalid input."""
    wire = serve(lite, assign=lambda ctx: {"owner": "ANN"})
    error = logged(wire, caplog, "events_create", {"data": {"title": "New"}})
    assert repr(error) == "ValueError('ANN')"


@pytest.mark.parametrize("database_url", ["postgresql", "mariadb"], indirect=True)
def test_assignment_that_does_not_fit(site, caplog):
    wire = serve(site, assign=lambda ctx: {"owner": "a" * 10})
    error = logged(wire, caplog, "events_create", {"data": {"title": "New"}})
    assert "a value for 'owner'" in str(error)
