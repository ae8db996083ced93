"""A pattern that is slow to match on SQLite stops at the deadline."""

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from flask_questpie_mcp import Principal, public_error_code
from tests.support.apps import make_app

SLOW = "a" * 489 + "b"
#: Matches that SQLite may still start after the call is cancelled.
MAX_LATE_MATCHES = 12


class Base(orm.DeclarativeBase):
    pass


class Page(Base):
    __tablename__ = "page"

    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    body: orm.Mapped[str] = orm.mapped_column(sa.Text)
    #: Each search of it calls 'glob', which the test counts.
    counted = orm.column_property(sa.func.glob(body, body, type_=sa.Text))


@pytest.mark.parametrize(
    "where",
    [
        {"body": {"contains": SLOW}},
        {"body": {"contains": "é" + SLOW}},
        {"body": {"startsWith": SLOW}},
        {"body": {"endsWith": SLOW}},
        {"body": {"like": f"%{SLOW}%"}},
        {"body": {"ilike": f"%_{SLOW}"}},
        {"NOT": {"body": {"notIlike": f"%{SLOW}%"}}},
        {"OR": [{"OR": [{"body": {"contains": SLOW}}] * 8}] * 8},
        SLOW[-200:],
    ],
    ids=lambda where: str(where)[:28],
)
def test_few_matches_run_after_the_signal(sqlite_url, where):
    """Each match can take a long time, so SQLite checks the signal every few."""
    engine, signals, matches = sa.create_engine(sqlite_url), [], []

    def match(*arguments):
        matches.append(signals[-1].cancel())
        return False

    @sa.event.listens_for(engine, "connect")
    def count_matches(driver, record):
        driver.create_function("like", 3, match)
        driver.create_function("glob", 2, match)

    def rule(ctx):
        signals.append(ctx.signal)
        return True

    Base.metadata.create_all(engine)

    with engine.begin() as connection:
        connection.execute(sa.insert(Page), [{"body": "a"}] * 1000)

    app, mcp = make_app(
        db_session=orm.sessionmaker(engine),
        MCP_COLLECTIONS={"pages": ["count"]},
        MCP_INLINE=True,
    )
    mcp.collection(
        "pages",
        Page,
        fields=["id", "body", "counted"],
        search=["counted"],
        access={"read": rule},
    )
    client = mcp.test_client(app, Principal("ann", scopes=["collections:pages:read"]))
    argument = "search" if isinstance(where, str) else "where"
    result = client.call_tool("pages_count", {argument: where})
    assert public_error_code(result) == "cancelled"
    assert 0 < len(matches) <= MAX_LATE_MATCHES
