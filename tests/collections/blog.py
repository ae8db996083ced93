"""A blog with two writers. Each sees what is published, and their own drafts."""

import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from flask_questpie_mcp import authenticated


class Base(DeclarativeBase):
    pass


post_tags = sa.Table(
    "post_tags",
    Base.metadata,
    sa.Column("post_id", sa.ForeignKey("posts.id"), primary_key=True),
    sa.Column("tag_id", sa.ForeignKey("tags.id"), primary_key=True),
)


class User(Base):
    __tablename__ = "users"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(sa.String(20), unique=True)
    email: Mapped[str | None] = mapped_column(sa.String(40))
    password: Mapped[str | None] = mapped_column(sa.String(40))
    posts: Mapped[list["Post"]] = relationship(
        back_populates="author", order_by="Post.views.desc()"
    )


class Post(Base):
    """An article on the blog.

    This paragraph is for programmers.
    """

    __tablename__ = "posts"
    id: Mapped[int] = mapped_column(primary_key=True)
    title: Mapped[str] = mapped_column(sa.String(30), comment="The headline.")
    body: Mapped[str | None] = mapped_column(sa.Text)
    status: Mapped[str] = mapped_column(
        sa.Enum("draft", "published", name="status"), default="draft"
    )
    views: Mapped[int] = mapped_column(default=0)
    author_id: Mapped[int] = mapped_column(sa.ForeignKey("users.id"))
    parent_id: Mapped[int | None] = mapped_column(sa.ForeignKey("posts.id"))
    author: Mapped[User] = relationship(back_populates="posts", lazy="joined")
    parent: Mapped["Post | None"] = relationship(
        remote_side=[id], back_populates="replies"
    )
    replies: Mapped[list["Post"]] = relationship(back_populates="parent")
    tags: Mapped[list["Tag"]] = relationship(secondary=post_tags, backref="posts")


class Tag(Base):
    __tablename__ = "tags"
    id: Mapped[int] = mapped_column(primary_key=True)
    label: Mapped[str] = mapped_column(sa.String(20))


def me(ctx):
    return int(ctx.principal.id)


def is_ann(ctx):
    return ctx.principal is not None and ctx.principal.id == "1"


def own(ctx):
    return ctx.principal is not None and Post.author_id == me(ctx)


def visible(ctx):
    return (Post.status == "published") | own(ctx)


POSTS = {
    "fields": ["id", "title", "body", "status", "views", "author_id", "parent_id"],
    "writable": ["title", "body", "status", "views", "parent_id"],
    "assign": lambda ctx: {"author_id": me(ctx)},
    "access": {"read": visible, "create": authenticated, "update": own, "delete": own},
    "relations": {
        "author": "users",
        "parent": "posts",
        "replies": "posts",
        "tags": "tags",
    },
}
USERS = {
    "fields": ["id", "name", "email"],
    "writable": ["name", "email"],
    "access": authenticated,
    "field_access": {"email": {"read": is_ann, "write": is_ann}},
    "relations": {"posts": "posts"},
}
TAGS = {
    "fields": ["id", "label"],
    "access": {"read": lambda ctx: Tag.label != "secret"},
    "relations": {"posts": "posts"},
}


def serve_blog(site, release=None, *, posts=None, users=None, tags=None, **config):
    """Start the blog's app, with these changes to its declarations."""
    mcp = site.serve(release or ["posts", "users", "tags"], **config)
    mcp.collection("posts", Post, **POSTS | (posts or {}))
    mcp.collection("users", User, **USERS | (users or {}))
    mcp.collection("tags", Tag, **TAGS | (tags or {}))
    return mcp


def open_blog(site):
    """Ann is user 1, with posts 1 and 2. Bob has 3 and 4. The even ones are drafts."""
    published = {"status": "published"}
    site.create(
        Base,
        User(name="ann", email="ann@example.com", password="hunter2"),
        User(name="bob", email="bob@example.com"),
        Post(title="Hello", body="Hi", author_id=1, views=5, **published),
        Post(title="Ann's draft", author_id=1, views=9, parent_id=1),
        Post(title="50% off", author_id=2, parent_id=2, **published),
        Post(title="Bob's draft", author_id=2, parent_id=1),
        Tag(label="news"),
        Tag(label="secret"),
    )
    site.sql(post_tags.insert().values([(1, 1), (3, 2), (4, 1)]))
    serve_blog(site)
    return site
