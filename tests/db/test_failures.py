"""What the database refuses reaches the caller as a code, without SQL or values."""

import pytest
import sqlalchemy as sa

from .site import Note, Site


def insert(**values):
    return lambda session: session.execute(sa.insert(Note).values(**values))


def add_duplicate(session):
    session.add(Note(text="secret"))


def delete_parent(session):
    session.execute(sa.insert(Note).values(text="child", parent_id=900))
    session.execute(sa.delete(Note).where(Note.id == 900))


def update_stale(session):
    note = session.get(Note, 900)
    session.connection().execute(sa.update(Note).values(version=7))
    note.stars = 1


REFUSALS = [
    (insert(text="secret"), "conflict", "already exists"),
    (add_duplicate, "conflict", "already exists"),
    (insert(text="a", parent_id=12345), "conflict", "refers to"),
    (delete_parent, "conflict", "refers to"),
    (update_stale, "conflict", "Read it again"),
    (insert(text="a", stars=-(2**70)), "invalid_input", "out of range"),
    (insert(text=None), "invalid_input", "required value"),
    (insert(stars=1), "invalid_input", "required value"),
    (insert(text="a", stars=12345), "invalid_input", "allows"),
    (insert(text="a", id=sa.literal_column("'x'")), "invalid_input", "wrong type"),
    (
        lambda s: s.execute(sa.text("SELECT secret FROM missing")),
        "internal",
        "Internal",
    ),
]

# SQLite stores these as they are.
OUT_OF_BOUNDS = [
    (insert(text="secret" * 9), "invalid_input", "too long"),
    (insert(text="a", stars=-(2**40)), "invalid_input", "out of range"),
]


def test_refusals(site):
    """Each kind of refusal has its code, names its cause and quotes nothing."""
    on_sqlite = site.engine.dialect.name == "sqlite"

    with site.engine.begin() as connection:
        if on_sqlite:
            connection.exec_driver_sql("PRAGMA foreign_keys = ON")

        connection.execute(sa.insert(Note).values(id=900, text="secret"))

    cases = REFUSALS if on_sqlite else REFUSALS + OUT_OF_BOUNDS

    for number, (work, _, _) in enumerate(cases):
        site.tool(name=f"case_{number}")(lambda args, ctx, w=work: w(ctx.db_session))

    for number, (_, code, words) in enumerate(cases):
        error = site.fail(f"case_{number}")
        said = error["text"].replace(error["correlationId"], "")
        assert (error["code"], words in said) == (code, True), (number, error)
        assert "mayHaveCommitted" not in error
        assert not any(w in said for w in ("secret", "12345", "note", "INSERT"))

    assert site.stored() == ["secret"]


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_deferred_constraint(site):
    """A constraint that is checked only at the commit is a conflict all the same."""

    with site.engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE t (n int UNIQUE INITIALLY DEFERRED)")

    @site.tool()
    def add(args, ctx):
        ctx.db_session.execute(sa.text("INSERT INTO t VALUES (1), (1)"))

    assert site.fail("add")["code"] == "conflict"
    assert site.stored() == []


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_serialization_failure(database_url):
    """Losing a race under strict isolation is a conflict that says to try again."""
    site = Site(database_url, pool={"pool_size": 2, "isolation_level": "SERIALIZABLE"})

    with site.engine.begin() as connection:
        connection.execute(sa.insert(Note).values(text="a"))

    @site.tool()
    def race(args, ctx):
        ctx.db_session.execute(sa.select(Note))

        with site.engine.begin() as other:
            other.execute(sa.update(Note).values(stars=1))

        ctx.db_session.execute(sa.update(Note).values(stars=2))

    error = site.fail("race")
    assert (error["code"], "Try again" in error["text"]) == ("conflict", True)


def test_empty_pool_is_busy(sqlite_url):
    """A call that can't get a connection is busy, not broken."""
    site = Site(sqlite_url, pool={"pool_timeout": 0.01})
    site.tool(name="read")(lambda args, ctx: ctx.db_session.scalar(sa.select(1)))

    with site.engine.connect():
        error = site.fail("read")

    assert error["code"] == "busy"
    assert "connections are in use" in error["text"]
    assert "fewer calls at once" in error["text"]


def test_held_lock_is_busy(site):
    """A call that gives up on a lock says so, and what to do."""
    no_wait = {
        "sqlite": "PRAGMA busy_timeout = 0",
        "postgresql": "SET LOCAL lock_timeout = 1",
    }.get(site.engine.dialect.name, "SET SESSION innodb_lock_wait_timeout = 0")

    @site.tool()
    def write(args, ctx):
        ctx.db_session.execute(sa.text(no_wait))
        ctx.db_session.execute(sa.update(Note).values(stars=2))

    with site.engine.begin() as connection:
        connection.execute(sa.insert(Note).values(text="a"))

    other = sa.create_engine(site.engine.url, poolclass=sa.NullPool)

    with other.begin() as connection:
        connection.execute(sa.update(Note).values(stars=1))
        error = site.fail("write")

    assert error["code"] == "busy"
    assert "held a database lock" in error["text"]
    assert "one at a time" in error["text"]


def test_lost_connection(site):
    """When the connection dies under a call, the next call gets a sound one."""

    @site.tool()
    def broken(args, ctx):
        ctx.db_session.execute(sa.insert(Note).values(text="lost"))
        ctx.db_session.connection().connection.driver_connection.close()
        ctx.db_session.execute(sa.select(1))

    site.tool(name="add")(lambda args, ctx: ctx.db_session.add(Note(text="next")))
    assert site.fail("broken")["code"] == "internal"
    assert not site.wire.call("add").get("isError")
    assert site.stored() == ["next"]
