"""MySQL's ``TIMESTAMP``, which is read and written in the session's time zone.

The zone belongs to the app and is never changed. Values are converted in SQL instead,
since only the server knows its zones.
"""

from __future__ import annotations

import datetime as dt
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Mapper, Session

_UTC: Any = sa.literal_column("'+00:00'")
_SESSION_ZONE: Any = sa.literal_column("@@session.time_zone")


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


def _from_utc(value: Any) -> Any:
    return sa.func.convert_tz(value, _UTC, _SESSION_ZONE)


def _evaluate(session: Session, mapper: Mapper[Any], expression: Any) -> Any:
    with session.no_autoflush:
        return session.scalar(sa.select(expression), bind_arguments={"mapper": mapper})
