"""``MCP_TIMEZONE`` names the zone of naive columns, and of days and periods."""

import datetime as dt
import time
from zoneinfo import ZoneInfo

import pytest
import sqlalchemy as sa
import sqlalchemy_utils as utils
from marshmallow import fields
from sqlalchemy.orm import DeclarativeBase

from flask_questpie_mcp import ConfigurationError
from tests.collections.column_table import decorated
from tests.collections.site import ALL, Site, ids, walk

ROME, UTC = ZoneInfo("Europe/Rome"), dt.timezone.utc
OPEN = dict.fromkeys(["read", "create", "update"], True)


def serve(site, column, *values, zone="Europe/Rome", access=OPEN, **options):
    class Base(DeclarativeBase):
        pass

    class Event(Base):
        __tablename__ = "events"
        id = sa.Column(sa.Integer, primary_key=True)
        at = column

    site.create(Base, *(Event(at=value) for value in values))
    mcp = site.serve({"events": [*ALL, "aggregate"]}, MCP_TIMEZONE=zone)
    options = options or {"fields": ["id", "at"]}
    mcp.collection("events", Event, writable=["at"], access=access, **options)
    return site.wire()


def stored(site):
    """The wall time that the database holds, without seconds."""
    return [str(at)[:16] for (at,) in site.sql("SELECT at FROM events ORDER BY id")]


@pytest.mark.parametrize(
    "options",
    [{}, {"schema": {"id": fields.Integer(dump_only=True), "at": fields.DateTime()}}],
    ids=["fields", "schema"],
)
def test_a_naive_column_holds_the_zones_time(site, options):
    wire = serve(site, sa.Column(sa.DateTime), **options)
    shown = {
        "2025-01-10T08:00:00+01:00": "2025-01-10T08:00:00+01:00",
        "2025-07-10T07:00:00Z": "2025-07-10T09:00:00+02:00",
        "2025-07-10 10:00": "2025-07-10T10:00:00+02:00",
        "2025-10-26T00:30:00Z": "2025-10-26T02:30:00+02:00",
    }

    for sent, expected in shown.items():
        record = wire.value("events_create", {"data": {"at": sent}})
        assert record["at"] == expected
        assert ids(wire.value("events_list", {"where": {"at": sent}})) == [record["id"]]

    assert stored(site) == [text[:16].replace("T", " ") for text in shown.values()]


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        ("2025-03-30T02:30:00", "skip"),
        ("2025-03-30T02:30:00+01:00", "skip"),
        ("2025-10-26T02:30:00+01:00", "twice"),
        ("2025-10-26T01:30:00Z", "twice"),
    ],
)
def test_a_time_that_would_read_back_as_another_is_refused(lite, sent, cause):
    wire = serve(lite, sa.Column(sa.DateTime))
    code, text = wire.error("events_create", {"data": {"at": sent}})
    assert (code, cause in text, stored(lite)) == ("invalid_input", True, [])


def test_pages_cross_a_change_of_the_clocks(site):
    """Even with a stored time that the clocks skipped."""
    times = [dt.datetime(2025, 3, 30, hour, 30) for hour in (3, 1, 2)]
    wire = serve(site, sa.Column(sa.DateTime), *times)
    records = walk(wire, "events_list", sort=["at"], limit=1)
    assert [record["id"] for record in records] == [2, 3, 1]


def to_naive_utc(value):
    return value.astimezone(UTC).replace(tzinfo=None)


@pytest.mark.parametrize(
    ("column", "held"),
    [
        (sa.Column(sa.DateTime, info={"mcp_utc": True}), "2025-06-30 22:30"),
        (sa.Column(sa.DateTime(timezone=True)), "2025-06-30 22:30"),
        (sa.Column(utils.ArrowType), "2025-06-30 22:30"),
        (
            sa.Column(decorated(sa.DateTime, to_naive_utc, lambda v: v)),
            "2025-06-30 22:30",
        ),
        (
            sa.Column(decorated(sa.DateTime, lambda v: v, lambda v: v)),
            "2025-07-01 00:30",
        ),
        (
            sa.Column(sa.DateTime(timezone=True), info={"mcp_utc": False}),
            "2025-07-01 00:30",
        ),
    ],
)
def test_each_column_keeps_its_own_clock_and_has_the_zones_days(lite, column, held):
    wire = serve(lite, column)
    shown = wire.value("events_create", {"data": {"at": "2025-07-01 00:30"}})["at"]
    assert dt.datetime.fromisoformat(shown) == dt.datetime(
        2025, 7, 1, 0, 30, tzinfo=ROME
    )
    assert stored(lite) == [held]
    assert wire.value("events_count", {"where": {"at": "2025-07-01"}}) == {"count": 1}
    groups = wire.value("events_aggregate", {"group_by": ["day(at)"]})["groups"]
    assert groups == [{"day(at)": "2025-07-01", "count()": 1}]


@pytest.mark.parametrize(
    "edge",
    [dt.datetime(2025, 7, 1, 9, 30), dt.datetime(2025, 7, 1, 7, 30, tzinfo=UTC)],
    ids=["naive", "aware"],
)
def test_a_rule_compares_in_the_zone(lite, edge):
    access = {"read": lambda ctx: {"at": {"gt": edge}}}
    times = [dt.datetime(2025, 7, 1, hour) for hour in (8, 9, 10)]
    wire = serve(lite, sa.Column(sa.DateTime), *times, access=OPEN | access)
    assert ids(wire.value("events_list")) == [3]


@pytest.mark.parametrize(
    ("zone", "info", "own_zone", "held"),
    [
        ("Europe/Rome", {}, None, "2025-07-01 09:00"),
        ("Europe/Rome", {"mcp_utc": True}, None, "2025-07-01 07:00"),
        (None, {}, ROME, "2025-07-01 09:00"),
    ],
)
def test_a_schemas_naive_field_reads_back_as_the_same_moment(
    lite, zone, info, own_zone, held
):
    at = fields.NaiveDateTime(timezone=own_zone)
    schema = {"id": fields.Integer(dump_only=True), "at": at}
    wire = serve(lite, sa.Column(sa.DateTime, info=info), zone=zone, schema=schema)
    shown = wire.value("events_create", {"data": {"at": "2025-07-01T07:00Z"}})["at"]
    assert dt.datetime.fromisoformat(shown) == dt.datetime(2025, 7, 1, 7, tzinfo=UTC)
    assert stored(lite) == [held]


def test_a_zone_that_does_not_exist(lite):
    with pytest.raises(ConfigurationError, match="MCP_TIMEZONE must name a time zone"):
        lite.serve(MCP_TIMEZONE="Europe/Roma")


def rome_now():
    return dt.datetime.now(ROME)


def utc_now():
    return dt.datetime.now(UTC).replace(tzinfo=None)


@pytest.fixture
def machine_zone(monkeypatch):
    def set_zone(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    yield set_zone
    monkeypatch.undo()
    time.tzset()


def start(site, zone=None, **default):
    serve(site, sa.Column(sa.DateTime, **default), zone=zone)
    site.mcp.test_client(site.app).list_tools()


@pytest.mark.parametrize(
    ("machine", "default"),
    [
        ("Europe/Rome", {"default": dt.datetime.now}),
        ("Europe/Rome", {"onupdate": lambda: dt.datetime.now()}),
        ("UTC", {"default": rome_now}),
        ("UTC", {"default": lambda: rome_now().replace(tzinfo=None)}),
    ],
)
def test_a_default_on_another_clock_requires_the_key(
    lite, machine_zone, caplog, machine, default
):
    machine_zone(machine)

    with pytest.raises(ConfigurationError, match=r"'at' of .* Set MCP_TIMEZONE"):
        start(lite, **default)

    caplog.clear()
    start(lite, "Europe/Rome", **default)
    assert caplog.records == []


@pytest.mark.parametrize(
    ("machine", "default"),
    [
        ("UTC", {"default": dt.datetime.now}),
        ("UTC", {"default": lambda: utc_now() + dt.timedelta(hours=1)}),
        ("UTC", {"default": lambda context: context.current_parameters["id"]}),
        ("UTC", {"default": dt.datetime(2020, 1, 1)}),
        ("Europe/Rome", {"default": utc_now}),
        ("Europe/Rome", {"default": lambda: dt.datetime.now(UTC)}),
        ("Europe/Rome", {"server_default": sa.func.now()}),
    ],
)
def test_an_app_on_utc_needs_no_key(lite, machine_zone, caplog, machine, default):
    machine_zone(machine)
    start(lite, **default)
    assert caplog.records == []


def test_a_default_on_the_databases_clock_requires_the_key(database_url):
    """SQLite's clock is always UTC."""
    arguments = {
        "postgresql": {"options": "-c timezone=Asia/Kolkata"},
        "mariadb": {"init_command": "SET time_zone = '+05:30'"},
        "mysql": {"init_command": "SET time_zone = '+05:30'"},
    }.get(sa.make_url(database_url).get_backend_name(), {})
    site = Site(database_url, connect_args=arguments)

    if not arguments:
        start(site, server_default=sa.func.now())
        return

    with pytest.raises(ConfigurationError, match=r"UTC\+05:30"):
        start(site, server_default=sa.func.now())


def test_a_default_in_utc_beside_the_key_is_reported(lite, caplog):
    start(lite, "Europe/Rome", default=utc_now)
    assert "info={'mcp_utc': True}" in caplog.text
    caplog.clear()
    start(lite, "Europe/Rome", default=utc_now, info={"mcp_utc": True})
    assert caplog.records == []
