"""Documents in teams, and a check that one of them is hidden everywhere."""

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import (
    DeclarativeBase,
    relationship,
)

from flask_questpie_mcp import ToolError

from .site import ids


class Base(DeclarativeBase):
    pass


sharing = sa.Table(
    "sharing",
    Base.metadata,
    sa.Column("doc_id", sa.ForeignKey("doc.id")),
    sa.Column("team_id", sa.ForeignKey("team.id")),
)


class Team(Base):
    __tablename__ = "team"
    id = sa.Column(sa.Integer, primary_key=True)
    tenant = sa.Column(sa.Integer)
    parent_id = sa.Column(sa.ForeignKey("team.id"))
    parent = relationship("Team", remote_side=[id])
    docs = relationship("Doc", back_populates="team")


class Doc(Base):
    __tablename__ = "doc"
    id = sa.Column(sa.Integer, primary_key=True)
    owner = sa.Column(sa.Integer)
    title = sa.Column(sa.String(20))
    team_id = sa.Column(sa.ForeignKey("team.id"))
    team = relationship(Team, back_populates="docs")
    shared_with = relationship(Team, secondary=sharing)


class Comment(Base):
    __tablename__ = "comment"
    id = sa.Column(sa.Integer, primary_key=True)
    doc_id = sa.Column(sa.Integer, sa.ForeignKey("doc.id", ondelete="CASCADE"))
    doc = relationship(Doc)


class Entry(Base):
    """Only the mapper has a key."""

    __table__ = sa.Table(
        "entry",
        Base.metadata,
        sa.Column("id", sa.Integer),
        sa.Column("owner", sa.Integer),
        sa.Column("title", sa.String(20)),
    )
    __mapper_args__ = {"primary_key": [__table__.c.id]}


def open_documents(site):
    """Docs 1 and 3 are owner 1's, in tenant 1. Doc 2 is owner 2's, in tenant 2."""
    site.create(
        Base,
        *(Team(tenant=n) for n in (1, 2)),
        *(Doc(owner=n, team_id=n) for n in (1, 2, 1)),
        *(Comment(doc_id=n) for n in (1, 2)),
    )
    site.sql("UPDATE team SET parent_id = id")
    site.sql("INSERT INTO sharing SELECT id, team_id FROM doc")
    return site


def serve(site, rule):
    mcp = site.serve(["docs", "comments"])
    writable = ["title", "owner", "team_id"]
    mcp.collection(
        "docs", Doc, fields=["id", *writable], writable=writable, access=rule
    )
    mcp.collection(
        "comments",
        Comment,
        fields=["id", "doc_id"],
        writable=["doc_id"],
        relations={"doc": "docs"},
        access=True,
    )

    if not isinstance(rule, dict):
        mcp.global_(
            "first", Doc, fields=["id", "title"], writable=["title"], access=rule
        )


def code_of(function, *args):
    with pytest.raises(ToolError) as caught:
        function(*args)

    return caught.value.code


def assert_only_doc_2_is_hidden(site):
    with site.context() as ctx:
        docs, comments = ctx.collections.docs, ctx.collections.comments
        assert (ids(docs.list()), docs.count()) == ([1, 3], {"count": 2})
        assert ids(docs.list({"id": 3})) == [3]
        assert code_of(docs.get, 2) == code_of(docs.delete, 2) == "not_found"
        assert code_of(docs.update, 2, {"title": "x"}) == "not_found"
        related = [each["doc"] for each in comments.list(with_=["doc"])["docs"]]
        assert (related[0]["id"], related[1]) == (1, None)
        assert code_of(comments.create, {"doc_id": 2}) == "invalid_input"
        assert comments.create({"doc_id": 1})["doc_id"] == 1
        assert ctx.globals.first.update({"title": "a"}) == {"id": 1, "title": "a"}
        assert docs.update(3, {"title": "b"})["title"] == "b"
        docs.delete(3)
        ctx.db_session.commit()

    assert site.sql("SELECT id, title FROM doc ORDER BY id") == [(1, "a"), (2, None)]
