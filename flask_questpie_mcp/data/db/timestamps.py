"""Time zones in the database: which clock a column is on, and converting in SQL.

A naive column holds the time of ``MCP_TIMEZONE``, and any other holds UTC. Values and
filters are converted in Python, so SQL converts only to name the period of a value in
UTC. Neither SQLite nor, as usually installed, MariaDB knows any zone by name.

MySQL's ``TIMESTAMP`` is read and written in the session's time zone. That belongs to
the app and is never changed, so those values are converted in SQL, by the server.
"""

from __future__ import annotations

import datetime as dt
import inspect
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Mapper, Session

from .drivers import MYSQL

_UTC: Any = sa.literal_column("'+00:00'")
_SESSION_ZONE: Any = sa.literal_column("@@session.time_zone")
_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.timezone.utc)
_NOW = re.compile(r"(now|current_timestamp|localtimestamp)(\(\d?\))?", re.IGNORECASE)
#: The names by which Python code asks for the time in a zone.
_ZONE_CALLS = {"ZoneInfo", "astimezone", "gettz", "localize", "pytz"}
_QUARTER_HOUR = dt.timedelta(minutes=15)
_MAX_OFFSET = dt.timedelta(hours=14)


class UTCTimestamp(sa.TypeDecorator[dt.datetime]):
    """Select and compare a ``TIMESTAMP`` as naive UTC. Its index remains usable."""

    impl = sa.TIMESTAMP
    cache_ok = True

    def bind_expression(self, bindparam: Any) -> Any:
        return _from_utc(bindparam)

    def column_expression(self, column: Any) -> Any:
        # Unlike a local time, this is unambiguous in the hour when clocks go back.
        seconds = sa.func.unix_timestamp(column)
        # Zero is the zero date, not 1970.
        seconds = sa.func.nullif(seconds, sa.literal_column("0"))
        micros = seconds * sa.literal_column("1000000")
        epoch: Any = sa.literal_column("TIMESTAMP '1970-01-01 00:00:00'")
        unit: Any = sa.literal_column("MICROSECOND")
        return sa.func.timestampadd(unit, micros, epoch, type_=sa.DateTime)


def to_session_zone(session: Session, mapper: Mapper[Any], value: Any) -> Any:
    """Convert naive UTC to what the model's attribute holds.

    Return ``None`` for the second of two moments that have the same local time.
    """
    local = _evaluate(session, mapper, _from_utc(value))
    return local if from_session_zone(session, mapper, local) == value else None


def from_session_zone(session: Session, mapper: Mapper[Any], value: Any) -> Any:
    """Convert what the model's attribute holds to naive UTC."""
    return _evaluate(session, mapper, sa.func.convert_tz(value, _SESSION_ZONE, _UTC))


def utc_to_zone(moment: Any, zone: dt.tzinfo, connection: sa.Connection) -> Any:
    """Return SQL for a naive time in UTC, as the clocks of a zone show it."""
    dialect, func, sql = connection.dialect.name, sa.func, sa.literal_column

    if dialect == "sqlite":
        name = f"questpie_mcp_{str(zone).encode().hex()}"

        if name not in connection.info:
            driver: Any = connection.connection.driver_connection
            driver.create_function(name, 1, partial(_local_text, zone))
            connection.info[name] = True

        # Without its fraction, which SQLite would round up.
        return getattr(func, name)(func.strftime("%s", func.substr(moment, 1, 19)))

    if dialect not in MYSQL:
        return func.timezone(str(zone), func.timezone("UTC", moment))

    # INTERVAL counts the changes up to the moment, and ELT takes the offset after them.
    changes, offsets = _offset_changes(zone)
    seconds = func.to_seconds(moment) - func.to_seconds(sql("'1970-01-01'"))
    offset = func.elt(func.interval(seconds, sql(changes)) + sql("1"), sql(offsets))
    return func.timestampadd(sql("SECOND"), offset, moment)


def _local_text(zone: dt.tzinfo, seconds: str | None) -> str | None:
    if seconds is None:
        return None

    moment = _EPOCH + dt.timedelta(seconds=int(seconds))

    with suppress(OverflowError):
        moment = moment.astimezone(zone)

    return moment.date().isoformat()


@cache
def _offset_changes(zone: dt.tzinfo) -> tuple[str, str]:
    """List when a zone's offset changes from 1900 to 2100, and the offsets around."""

    def offset(seconds: int) -> int:
        found = (_EPOCH + dt.timedelta(seconds=seconds)).astimezone(zone).utcoffset()
        return int(found.total_seconds()) if found else 0

    start, stop, step = -2_208_988_800, 4_133_980_800, 3 * 86_400
    changes, offsets = [start], [offset(start)] * 2

    for end in range(start, stop, step):
        if offset(end) != offsets[-1]:
            span = range(end - step, end + 1)
            at = bisect_left(span, True, key=lambda each: offset(each) != offsets[-1])
            changes.append(span[at])
            offsets.append(offset(end))

    return ", ".join(map(str, changes)), ", ".join(map(str, offsets))


def database_time(engine: sa.Engine) -> Any:
    """Return the naive time that a server's default stores, if the server answers."""
    if engine.name == "sqlite":
        return dt.datetime.now(dt.timezone.utc)

    with suppress(sa.exc.SQLAlchemyError), engine.connect() as connection:
        return connection.scalar(
            sa.select(sa.literal_column("LOCALTIMESTAMP", sa.DateTime))
        )

    return None


def default_offsets(
    column: Any, dialect: str, clock: Callable[[], Any]
) -> Iterator[dt.timedelta]:
    """Yield the offset from UTC of each clock that a column's defaults store.

    :param clock: Returns :func:`database_time`.
    """
    for default in (column.default, column.onupdate, column.server_default):
        given: Any = getattr(default, "arg", None)
        sample = None

        if getattr(default, "is_callable", False):
            with suppress(Exception):  # It needs a request, or the row.
                sample = given(None)

            # PostgreSQL stores an aware value as the session's clock shows it.
            by_database = dialect == "postgresql" and getattr(sample, "tzinfo", None)
        else:
            by_database = _NOW.fullmatch(str(given))

        if by_database:
            sample = clock()

        if not isinstance(sample, dt.datetime):
            continue

        now = dt.datetime.now(dt.timezone.utc)
        ahead = sample.replace(tzinfo=dt.timezone.utc) - now
        offset = round(ahead / _QUARTER_HOUR) * _QUARTER_HOUR
        known = (now.utcoffset(), now.astimezone().utcoffset(), sample.utcoffset())

        if abs(ahead - offset).total_seconds() > 10 or abs(offset) > _MAX_OFFSET:
            continue

        # An expiry in an hour looks just like Rome's clock, so it takes more evidence.
        if by_database or offset in known or _names_a_zone(given):
            yield offset


def _names_a_zone(function: Any, depth: int = 3) -> bool:
    """Whether a function, or one that it calls, refers to a zone other than UTC."""
    if not depth or not inspect.isfunction(function := inspect.unwrap(function)):
        return False

    try:
        found = inspect.getclosurevars(function)
    except ValueError:  # A variable that is not assigned yet.
        return False

    used = {**found.globals, **found.nonlocals}
    return not _ZONE_CALLS.isdisjoint((*used, *function.__code__.co_names)) or any(
        str(each) != "UTC"
        if issubclass(type(each), dt.tzinfo)
        else type(each) is type(function) and _names_a_zone(each, depth - 1)
        for each in used.values()
    )


def _from_utc(value: Any) -> Any:
    return sa.func.convert_tz(value, _UTC, _SESSION_ZONE)


def _evaluate(session: Session, mapper: Mapper[Any], expression: Any) -> Any:
    with session.no_autoflush:
        return session.scalar(sa.select(expression), bind_arguments={"mapper": mapper})
