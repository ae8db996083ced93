"""Keeps PostgreSQL from compiling a query that follows many relations.

Nested subqueries inflate its estimate of the cost, even on tiny tables. Its JIT
compiler then takes seconds for each relation, and ignores a cancel request meanwhile.
"""

from __future__ import annotations

import sqlalchemy as sa

from ..access.visibility import CallerView

#: Up to this many relations, a query is not worth another round trip.
MAX_JIT_RELATIONS = 3

_OFF = sa.select(sa.func.set_config("jit", "off", sa.true()))


def limit_jit(view: CallerView, relations: int) -> None:
    """Call this for each relation that a query follows, with their number so far.

    Once they are too many, JIT is off for the rest of the transaction.
    """
    if relations != MAX_JIT_RELATIONS + 1 or view.dialect.name != "postgresql":
        return

    connection = view.session.connection({"mapper": view.entity.mapper, "clause": _OFF})

    if (connection.dialect.server_version_info or ()) >= (11,):
        connection.execute(_OFF)
