"""Filters that an app adds to its ``Query`` apply to collections."""

import pytest
import sqlalchemy as sa
from flask_sqlalchemy import SQLAlchemy
from flask_sqlalchemy.query import Query as FlaskQuery
from sqlalchemy.orm import (
    Query,
    sessionmaker,
)

from tests.data.documents import (
    Doc,
    Team,
    assert_only_doc_2_is_hidden,
    code_of,
    open_documents,
    serve,
)
from tests.data.site import ids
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

    app, mcp = make_app(SQLALCHEMY_DATABASE_URI="sqlite://")
    db = SQLAlchemy(app)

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
