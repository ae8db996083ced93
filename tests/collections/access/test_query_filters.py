"""Filters that an app adds to its ``Query`` apply to collections."""

import pytest
import sqlalchemy as sa
from flask import request
from flask_sqlalchemy.query import Query as FlaskQuery
from sqlalchemy.orm import (
    Query,
    sessionmaker,
    with_loader_criteria,
)

from tests.collections.documents import (
    Comment,
    Doc,
    Team,
    assert_only_doc_2_is_hidden,
    code_of,
    open_documents,
    serve,
)
from tests.collections.site import ALL, ids
from tests.support.apps import make_app


@pytest.fixture
def docs(site):
    return open_documents(site)


@pytest.mark.parametrize("join", [False, True])
def test_before_compile_filters(docs, join):
    class AppQuery(Query):
        pass

    @sa.event.listens_for(AppQuery, "before_compile", retval=True)
    def hide(query):
        if query.column_descriptions[0]["entity"] is not Doc:
            return query

        if join:
            return query.join(Doc.team).filter(Team.tenant == 1)

        return query.filter((Doc.id == 1) | (Doc.id == 3))

    docs.sessions = sessionmaker(docs.engine, query_cls=AppQuery)
    serve(docs, True)
    assert_only_doc_2_is_hidden(docs)


def test_before_compile_on_every_query(docs):
    def hide(query):
        is_doc = query.column_descriptions[0]["entity"] is Doc
        return query.filter(Doc.owner == 1) if is_doc else query

    serve(docs, True)
    sa.event.listen(Query, "before_compile", hide, retval=True)

    try:
        assert_only_doc_2_is_hidden(docs)
    finally:
        sa.event.remove(Query, "before_compile", hide)


def test_query_class_filters(dispose_engines):
    class Undeleted(FlaskQuery):
        def __new__(cls, *args, **kwargs):
            query = super().__new__(cls)

            if not args:
                return query

            FlaskQuery.__init__(query, *args, **kwargs)
            return query.filter_by(deleted=False)

        def __init__(self, *args, **kwargs):
            pass

    app, mcp = make_app(database="sqlite://")
    db = app.db

    class Page(db.Model):
        query_class = Undeleted
        id = db.Column(db.Integer, primary_key=True)
        deleted = db.Column(db.Boolean)

    mcp.collection("pages", Page, fields=["id"], access=True)

    with app.test_request_context():
        db.create_all()
        db.session.add_all([Page(deleted=True), Page(deleted=False)])
        pages = mcp.context().collections.pages
        assert (ids(pages.list()), code_of(pages.delete, 1)) == ([2], "not_found")


@pytest.mark.parametrize(
    "rule",
    [
        {"team.id": {"gt": 0}},
        {"team.parent.id": {"gt": 0}},
        {"shared_with": {"some": {}}},
        {"NOT": {"shared_with": {"none": {}}}},
    ],
)
def test_a_rule_does_not_see_filtered_rows(docs, rule):
    """A soft-deleted row grants nothing, though its model is not a collection."""

    class AppQuery(Query):
        pass

    @sa.event.listens_for(AppQuery, "before_compile", retval=True)
    def hide(query):
        is_team = query.column_descriptions[0]["entity"] is Team
        return query.filter(Team.tenant == 1) if is_team else query

    docs.sessions = sessionmaker(docs.engine, query_cls=AppQuery)
    serve(docs, lambda ctx: rule)
    assert_only_doc_2_is_hidden(docs)


def by_criteria(state, model, condition):
    if sa.inspect(model) in state.all_mappers:
        criteria = with_loader_criteria(model, condition, include_aliases=True)
        state.statement = state.statement.options(criteria)


def by_lambda(state, model, condition):
    """The usual recipe, which applies to every statement."""
    owner = condition.right.value
    criteria = with_loader_criteria(
        model, lambda cls: cls.owner == owner, include_aliases=True
    )
    state.statement = state.statement.options(criteria)


def by_where(state, model, condition):
    if sa.inspect(model) in state.all_mappers:
        state.statement = state.statement.where(condition)


def by_first_entity(state, model, condition):
    if state.statement.column_descriptions[0].get("entity") is model:
        criteria = with_loader_criteria(model, condition)
        state.statement = state.statement.options(criteria)


def by_bind_mapper(state, model, condition):
    if state.bind_mapper is sa.inspect(model):
        state.statement = state.statement.where(condition)


def for_instances(apply):
    """As in SQLAlchemy's recipe for ``before_compile``, which columns don't meet."""

    def listen(state, model, condition):
        if any(each["type"] is model for each in state.statement.column_descriptions):
            apply(state, model, condition)

    return listen


@pytest.mark.parametrize(
    "apply",
    [
        *(by_criteria, by_lambda, by_where, by_first_entity, by_bind_mapper),
        *map(for_instances, [by_criteria, by_where]),
    ],
)
def test_listener_that_looks_at_the_selected_models(docs, apply):
    """It also applies where a model is counted, grouped, joined or in a subquery."""

    @sa.event.listens_for(docs.sessions, "do_orm_execute")
    def hide(state):
        if state.is_select:
            user = request.headers.get("X-User") or request.authorization.token
            apply(state, Doc, Doc.owner == int(user))

    release = dict.fromkeys(["docs", "comments", "teams"], [*ALL, "aggregate"])
    mcp = docs.serve(release, MCP_BATCH_WRITES=True)
    mcp.collection("docs", Doc, fields=["id", "title"], writable=["title"], access=True)

    for name, model, to in [("comments", Comment, "doc"), ("teams", Team, "docs")]:
        mcp.collection(name, model, fields=["id"], relations={to: "docs"}, access=True)

    for user, own, commented, of_teams in [
        ("1", [1, 3], [1, None], [2, 0]),
        ("2", [2], [None, 2], [0, 1]),
    ]:
        wire, any_doc = docs.wire(user), {"id": {"gt": 0}}
        assert wire.value("docs_count") == {"count": len(own)}
        assert wire.value("docs_aggregate")["groups"] == [{"count()": len(own)}]
        where = {"doc.id": {"gt": 0}}
        assert wire.value("comments_count", {"where": where}) == {"count": 1}
        page = wire.value("comments_list", {"columns": ["doc.id"]})
        assert [each["doc.id"] for each in page["docs"]] == commented
        page = wire.value("teams_list", {"with": ["docs"]})
        assert [len(each["docs"]) for each in page["docs"]] == of_teams
        step = {"collection": "docs", "operation": "delete", "expected_count": 0}
        _, text = wire.error(
            "collections_write", {"steps": [step | {"where": any_doc}]}
        )
        assert f"matches {len(own)}," in text

    serve(docs, True)
    assert_only_doc_2_is_hidden(docs)


@pytest.mark.parametrize(
    "rule", [lambda ctx: {"team.id": {"gt": 0}}, lambda ctx: Doc.team.has()]
)
def test_such_a_listener_applies_inside_a_rule(docs, rule):
    def hide(state):
        by_criteria(state, Team, Team.tenant == 1)

    sa.event.listen(docs.sessions, "do_orm_execute", hide)
    serve(docs, rule)
    assert_only_doc_2_is_hidden(docs)


@pytest.mark.parametrize("apply", [by_criteria, by_where])
def test_listener_that_names_a_cte(lite, apply):
    """Its filter is added only once, since two CTEs can't share a name."""

    @sa.event.listens_for(open_documents(lite).sessions, "do_orm_execute")
    def hide(state):
        teams = sa.select(sa.literal(1).label("id")).cte("own_teams")
        apply(state, Doc, Doc.team_id.in_(sa.select(teams.c.id)))

    wire = lite.collection("docs", Doc, fields=["id"], access=True)
    assert ids(wire.value("docs_list")) == [1, 3]
    assert wire.value("docs_count") == {"count": 2}
