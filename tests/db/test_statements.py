"""A statement that is running when its call should stop is stopped, and only it."""

import threading
from contextlib import suppress

import pytest
import sqlalchemy as sa

from flask_questpie_mcp import ToolError, public_error_code
from tests.support.databases import KINDS
from tests.support.servers import serve
from tests.support.wire import text_of

from .remote import Remote
from .site import DEADLINE_MS, Note, Site, once_free
from .slow import MYSQL_ROWS, SLOW, STEADY, slow_site


def connections_of(engine):
    """The driver connections that transactions use from now on."""
    seen = set()
    sa.event.listen(engine, "begin", lambda c: seen.add(c.connection.driver_connection))
    return seen


def test_stopped_at_the_deadline(database_url):
    """A slow query ends at the deadline, and its connection serves the next call."""
    site = slow_site(database_url)
    connections = connections_of(site.engine)
    assert site.fail("slow")["code"] == "timeout"
    assert text_of(once_free(site.wire, "steady")) == "done"
    assert site.stored() == ["next"]
    assert len(connections) == 1


@pytest.mark.parametrize("delay", [0, 0.1])
def test_stopped_on_cancellation(database_url, delay):
    """A cancellation stops the query, even one that overtakes it to the server."""
    site = slow_site(database_url)
    slow = SLOW[site.engine.dialect.name]

    @site.tool()
    def cancelled(args, ctx):
        connection = ctx.db_session.connection()

        @sa.event.listens_for(site.engine, "do_execute", once=True)
        def cancel(*event):
            timer = threading.Timer(delay, ctx.signal.cancel)
            timer.start()

            if not delay:
                timer.join()
                threading.Event().wait(0.05)

        connection.execute(sa.text(slow))

    assert site.fail("cancelled")["code"] == "cancelled"
    assert text_of(once_free(site.wire, "steady")) == "done"


def test_stopped_while_rows_are_fetched(database_url):
    """A streamed result, whose work happens after it is executed, is stopped too."""
    site = slow_site(database_url)
    statement = {
        "sqlite": "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"
        " SELECT i FROM n WHERE i < 5",
        "postgresql": "SELECT pg_sleep(600)",
        "mariadb": "SELECT repeat('x', 20000) FROM seq_1_to_100000000000"
        " WHERE seq % 100000000000 < 5",
        "mysql": f"SELECT repeat('x', 20000) FROM {MYSQL_ROWS}"
        f" WHERE {' + '.join(f'n{n}' for n in range(11))} < 2",
    }[site.engine.dialect.name]

    @site.tool(timeout_ms=DEADLINE_MS)
    def stream(args, ctx):
        query = sa.text(statement).execution_options(stream_results=True)
        ctx.db_session.execute(query).all()

    assert site.fail("stream")["code"] == "timeout"
    assert text_of(once_free(site.wire, "steady")) == "done"


@pytest.mark.parametrize("database_url", ["postgresql", "mariadb"], indirect=True)
def test_stopped_while_waiting_for_a_lock(database_url):
    """A write that waits for another transaction's row gives up at the deadline."""
    site = slow_site(database_url)

    with sa.create_engine(database_url).connect() as other:
        other.execute(sa.insert(Note).values(text="lost"))
        assert site.fail("slow")["code"] == "timeout"

    assert site.stored() == []


def test_later_statements_are_refused(site):
    """After the stop, a handler's next statement never reaches the database."""
    sent, refused = [], []
    sa.event.listen(site.engine, "do_execute", lambda *event: sent.append(event[1]))

    @site.tool()
    def stubborn(args, ctx):
        ctx.signal.cancel()

        try:
            ctx.db_session.execute(sa.select(Note))
        except ToolError as e:
            refused.append(e.code)

    site.fail("stubborn")
    assert (sent, refused) == ([], ["cancelled"])


def test_a_stop_never_reaches_the_next_request(database_url):
    """Cancellations that race with a statement's end leave the connection sound."""
    site = Site(database_url)
    statement, answer = STEADY[site.engine.dialect.name]
    timers = []

    @site.tool()
    def brief(args, ctx):
        timers.append(threading.Timer(len(timers) * 0.0007, ctx.signal.cancel))
        timers[-1].start()

        while True:
            ctx.db_session.execute(sa.select(1))

    for _ in range(8):
        assert site.wire.error("brief")[0] == "cancelled"

        # The pool hands its one connection over the moment that the call lets it go.
        with site.engine.connect() as connection:
            assert connection.scalar(sa.text(statement)) == answer


def test_a_returned_connection_is_not_stopped(database_url):
    """A call's stop spares a connection that it has already given back."""
    site = Site(database_url)
    statement, answer = STEADY[site.engine.dialect.name]
    answers = []

    def other_request(signal):
        with site.engine.connect() as connection:
            threading.Timer(0.02, signal.cancel).start()
            answers.append(connection.scalar(sa.text(statement)))

    @site.tool()
    def lend(args, ctx):
        with site.engine.connect() as connection, suppress(sa.exc.DBAPIError):
            connection.execute(sa.text("SELECT * FROM missing"))

        other = threading.Thread(target=other_request, args=[ctx.signal])
        other.start()
        other.join()
        ctx.signal.wait()

    assert site.fail("lend")["code"] == "cancelled"
    assert answers == [answer]


@pytest.mark.parametrize(
    ("database_url", "kind"),
    [*((each, "gevent") for each in KINDS), ("postgresql", "gevent-preload")],
    indirect=["database_url"],
)
@pytest.mark.integration
def test_stopped_on_gevent(database_url, kind):
    """Under gevent too, a slow query ends, and a late commit is refused."""
    factory = f"tests.db.slow:create_app({database_url!r})"
    env = {"PSYCOPG_WAIT_FUNC": "wait_poll"} if kind == "gevent-preload" else {}

    with serve(factory, kind, env=env) as server:
        wire = Remote(server.port, "ann")
        wire.tools()
        assert wire.error("slow")[0] == "timeout"
        assert public_error_code(once_free(wire, "stubborn")) == "timeout"
        assert text_of(once_free(wire, "steady")) == "done"

    assert Site(database_url).stored() == ["next"]
