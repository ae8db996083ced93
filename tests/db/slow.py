"""Statements that would run for minutes, and an app that runs them."""

import sqlalchemy as sa

from .site import DEADLINE_MS, Note, Site

_COUNT = (
    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {})"
    " SELECT count(*) FROM n"
)
_DIGITS = " UNION SELECT ".join("0123456789")
#: MySQL has no sequence tables.
MYSQL_ROWS = ", ".join(
    f"(SELECT 0 n{n} UNION SELECT {_DIGITS}) t{n}" for n in range(11)
)
SLOW = {
    "sqlite": _COUNT.format(10**10),
    "postgresql": "SELECT pg_sleep(600)",
    "mariadb": "SELECT sum(seq * seq % 7) FROM seq_1_to_100000000000",
    "mysql": f"SELECT sum(n0 * n10 % 7) FROM {MYSQL_ROWS}",
}

#: Slow enough for a stray stop to hit. Each gives its last number.
STEADY = {
    "sqlite": (_COUNT.format(200_000), 200_000),
    "postgresql": ("SELECT 7 FROM pg_sleep(0.15)", 7),
    "mariadb": ("SELECT 7 + sleep(0.15)", 7),
    "mysql": ("SELECT 7 + sleep(0.15)", 7),
}


def slow_site(url, **options):
    """One permit and one connection, so a call that follows proves both came back."""
    site = Site(url, MCP_MAX_CONCURRENCY=1, **options)
    kind = site.engine.dialect.name

    @site.tool(timeout_ms=DEADLINE_MS)
    def slow(args, ctx):
        ctx.db_session.execute(sa.insert(Note).values(text="lost"))
        ctx.db_session.execute(sa.text(SLOW[kind]))

    @site.tool(timeout_ms=DEADLINE_MS)
    def stubborn(args, ctx):
        ctx.db_session.execute(sa.insert(Note).values(text="late"))
        ctx.signal.wait()
        ctx.db_session.commit()

    @site.tool()
    def steady(args, ctx):
        statement, answer = STEADY[kind]
        assert ctx.db_session.scalar(sa.text(statement)) == answer
        ctx.db_session.add(Note(text="next"))
        return "done"

    return site


def create_app(url):
    return slow_site(url).app
