"""A rule's SQL admits what its author meant, whatever statement it is part of."""

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.associationproxy import association_proxy
from sqlalchemy.orm import (
    aliased,
    with_loader_criteria,
)

from tests.collections.documents import (
    Base,
    Comment,
    Doc,
    Entry,
    Team,
    assert_only_doc_2_is_hidden,
    code_of,
    open_documents,
    serve,
    sharing,
)
from tests.collections.site import ids

pytestmark = pytest.mark.filterwarnings("ignore:Invoking (or|and)_")


@pytest.fixture
def docs(site):
    return open_documents(site)


@pytest.mark.parametrize(
    "condition",
    [
        lambda: sa.or_(),
        lambda: sa.and_(),
        lambda: ~sa.or_(),
        lambda: (Doc.id > 0) & sa.or_(),
        lambda: (Doc.id < 0) | ((Doc.id > 0) & sa.or_()),
        lambda: Doc.team.has(sa.or_()),
        lambda: Doc.team_id.in_(sa.select(Team.id).where(sa.or_())),
        lambda: Doc.id.in_(sa.select(sa.select(Doc.id).where(sa.or_()).cte())),
    ],
)
def test_empty_clause_denies(lite, condition, caplog):
    serve(lite, lambda ctx: condition())

    with lite.context() as ctx:
        assert code_of(ctx.collections.docs.list) == "access_denied"
        assert code_of(ctx.collections.docs.delete, 1) == "access_denied"
        assert code_of(ctx.globals.first.get) == "access_denied"

    assert "or_(false(), *conditions)" in caplog.text


def mine():
    return sa.select(Doc.id).where(Doc.owner == 1).cte("mine")


def recursive():
    tree = sa.select(Team.id).where(Team.id == 1).cte("tree", recursive=True)
    tree = tree.union(sa.select(Team.id).join(tree, Team.parent_id == tree.c.id))
    return Doc.team_id.in_(sa.select(tree.c.id))


def text(sql):
    return sa.text(sql).bindparams(me=1)


SOUND = {
    "guarded list": lambda: sa.or_(sa.false(), *[]) | (Doc.owner == 1),
    "text": lambda: (Doc.id > 0) & text("doc.owner = :me OR doc.id = 3"),
    "text in and": lambda: (Doc.id != 2) & text("doc.owner = :me OR doc.id = 2"),
    "text in or": lambda: (Doc.id < 0) | text("doc.owner = :me OR doc.id = 3"),
    "literal in not": lambda: (
        (Doc.id > 0) & ~sa.literal_column("doc.id = 0 OR doc.id = 2")
    ),
    "text in has": lambda: Doc.team.has(text("tenant = 3 OR tenant = :me")),
    "literal": lambda: sa.literal_column("doc.id = 1 OR doc.id = 3"),
    "literal operand": lambda: sa.literal_column("doc.id = 3 OR doc.owner") == 1,
    "custom operator": lambda: (Doc.id == 1).bool_op("OR")(Doc.id == 3),
    "cte": lambda: Doc.id.in_(sa.select(mine().c.id)),
    "aliased cte": lambda: Doc.id.in_(
        sa.select(aliased(Doc, sa.select(Doc).where(Doc.owner == 1).cte("mine")).id)
    ),
    "cte and text": lambda: Doc.id.in_(sa.select(mine().c.id)) & text("1 = :me"),
    "recursive cte": recursive,
}


@pytest.mark.parametrize("name", SOUND)
def test_condition_keeps_its_meaning(docs, name):
    serve(docs, lambda ctx: SOUND[name]())
    assert_only_doc_2_is_hidden(docs)


def test_rules_with_a_parameter_of_one_name(docs):
    """The read rule's value doesn't replace the delete rule's."""

    def up_to(n):
        return lambda ctx: Doc.owner <= sa.bindparam("n", n)

    serve(docs, {"read": up_to(2), "delete": up_to(1)})

    with docs.context() as ctx:
        assert code_of(ctx.collections.docs.delete, 2) == "access_denied"
        assert ctx.collections.docs.delete(3)["deleted"]


THROUGH_TEAM = {
    "has": lambda: Doc.team.has(),
    "has with a condition": lambda: Doc.team.has(Team.id > 0),
    "many to many": lambda: Doc.shared_with.any(Team.id > 0),
    "nested": lambda: Doc.team.has(Team.docs.any(Doc.id > 0)),
    "exists": lambda: sa.exists().where(Team.id == Doc.team_id),
    "only in where": lambda: Doc.id.in_(
        sa.select(sharing.c.doc_id).where(sharing.c.team_id == Team.id)
    ),
    "in": lambda: Doc.team_id.in_(sa.select(Team.id)),
    "text": lambda: Doc.team.has(text("tenant = 2 OR tenant = :me")),
}


def only_tenant(site, get_tenant):
    @sa.event.listens_for(site.sessions, "do_orm_execute")
    def add_criteria(state):
        if state.is_select:
            criteria = with_loader_criteria(Team, Team.tenant == get_tenant())
            state.statement = state.statement.options(criteria)


@pytest.mark.parametrize("name", THROUGH_TEAM)
def test_loader_criteria_apply_in_subqueries(docs, name):
    tenant = 2
    only_tenant(docs, lambda: tenant)
    serve(docs, lambda ctx: THROUGH_TEAM[name]())

    with docs.context() as ctx:
        assert ids(ctx.collections.docs.list()) == [2]

    tenant = 1
    assert_only_doc_2_is_hidden(docs)


def test_loader_criteria_apply_to_a_parent_of_the_same_model(docs):
    only_tenant(docs, lambda: 1)
    docs.add(Team(tenant=1, parent_id=2))
    mcp = docs.serve(["teams"])
    mcp.collection("teams", Team, fields=["id"], access=lambda ctx: Team.parent.has())

    with docs.context() as ctx:
        assert ids(ctx.collections.teams.list()) == [1]


@pytest.mark.parametrize(
    ("tool", "arguments", "code"),
    [
        ("entries_delete", {"id": 1}, "internal"),
        ("entries_update", {"id": 1, "data": {"title": "x"}}, "internal"),
        ("entries_create", {"data": {"id": 2, "owner": 2}}, "access_denied"),
    ],
)
def test_shared_key(site, tool, arguments, code):
    """A write can't reach a hidden row through its key, or pass as a visible one."""
    site.create(Base)
    rows = [(1, 1, None), (1, 2, None), (2, 1, None)]
    site.sql(Entry.__table__.insert().values(rows))
    fields = ["id", "owner", "title"]
    site.serve(["entries"]).collection(
        "entries",
        Entry,
        fields=fields,
        writable=fields,
        access=lambda ctx: Entry.owner == 1,
    )
    assert site.wire().error(tool, arguments)[0] == code
    assert sorted(site.sql("SELECT * FROM entry")) == rows
    assert site.wire().value("entries_delete", {"id": 2})["deleted"]


def test_model_event_may_write_many_rows(docs):
    def rename_all(mapper, connection, row):
        connection.execute(sa.update(Doc).values(title="x"))

    serve(docs, True)
    sa.event.listen(Doc, "after_delete", rename_all)

    try:
        docs.wire().value("docs_delete", {"id": 3})
    finally:
        sa.event.remove(Doc, "after_delete", rename_all)

    assert docs.sql("SELECT title FROM doc") == [("x",), ("x",)]


def test_write_inside_a_hook(docs):
    def comment(row, operation, ctx):
        ctx.collections.comments.delete(1)

    mcp = docs.serve(["docs"])
    mcp.collection("docs", Doc, fields=["id"], access=True, before_write=comment)
    mcp.collection("comments", Comment, fields=["id"], access=True)
    docs.wire().value("docs_delete", {"id": 3})
    assert docs.sql("SELECT id FROM comment") == [(2,)]


@pytest.mark.parametrize(
    ("condition", "admitted"),
    [
        (lambda v: Doc.team_id == v, []),
        (lambda v: v == Doc.team_id, []),
        (lambda v: Doc.team_id != v, []),
        (lambda v: ~(Doc.team_id == v), []),
        (lambda v: Doc.team == v, []),
        (lambda v: Doc.__table__.c.team_id == v, []),
        (lambda v: sa.func.abs(Doc.team_id) == v, []),
        (lambda v: Doc.team_id == (1 if v else v), []),
        (lambda v: (Doc.team_id == v) | (Doc.owner == 2), [2]),
        (lambda v: Doc.team.has(Team.tenant == v), []),
        (lambda v: Doc.team.has(tenant=v), []),
        (lambda v: Doc.team_id.in_(sa.select(Team.id).filter_by(tenant=v)), []),
        (lambda v: Doc.id.in_(sa.select(same_team(v).cte().c.id)), []),
        (lambda v: (Doc.team_id == None) & (Doc.id < 0) | (Doc.team_id == v), []),  # noqa: E711
        (lambda v: (Doc.team_id == None) | (Doc.team_id == v), [3]),  # noqa: E711
        (lambda v: Doc.team_id != None, [1, 2]),  # noqa: E711
        (lambda v: Doc.team == None, [3]),  # noqa: E711
        (lambda v: Doc.team != Team(id=1), [2, 3]),
        (lambda v: proxy_to("tenant") == v, []),
        (lambda v: proxy_to("tenant") != v, []),
        (lambda v: proxy_to("tenant") == None, [2, 3]),  # noqa: E711
        (lambda v: Doc.team_id.is_(v), [3]),
        (lambda v: Doc.team.has(tenant=None), [2]),
        (lambda v: Doc.team_id.in_(sa.select(Team.id).filter_by(tenant=None)), [2]),
        (lambda v: {"team_id": v}, []),
        (lambda v: {"team_id": {"in": [v]}}, []),
        (lambda v: {"team.tenant": {"eq": v}}, []),
    ],
)
def test_missing_value_matches_no_row(lite, condition, admitted):
    """Only a ``None`` that is spelled out asks for NULL."""
    open_documents(lite).sql("UPDATE doc SET team_id = NULL WHERE id = 3")
    lite.sql("UPDATE team SET tenant = NULL WHERE id = 2")
    serve(lite, lambda ctx: condition(None))
    assert ids(lite.wire().value("docs_list")) == admitted


def proxy_to(name):
    return association_proxy("team", name).for_class(Doc)


def same_team(team_id):
    return sa.select(Doc.id).where(Doc.team_id == team_id)


def test_missing_value_in_a_write(docs):
    docs.sql("UPDATE doc SET team_id = NULL WHERE id = 3")
    serve(docs, lambda ctx: Doc.team_id == ctx.principal.claims.get("team"))
    wire = docs.wire()
    assert wire.error("docs_delete", {"id": 3})[0] == "not_found"
    assert wire.error("docs_create", {"data": {"title": "x"}})[0] == "access_denied"


def test_a_rules_own_queries_are_as_anywhere(lite):
    open_documents(lite).sql("UPDATE doc SET team_id = NULL WHERE id = 3")
    serve(lite, lambda ctx: {"id": ctx.db_session.scalar(same_team(None))})
    assert ids(lite.wire().value("docs_list")) == [3]
