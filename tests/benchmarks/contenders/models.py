"""The table, for every contender that uses SQLAlchemy."""

from sqlalchemy import String, Text, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column


class Base(DeclarativeBase):
    pass


class Post(Base):
    __tablename__ = "posts"

    id: Mapped[int] = mapped_column(primary_key=True)
    title: Mapped[str] = mapped_column(String(200))
    body: Mapped[str] = mapped_column(Text)
    status: Mapped[str] = mapped_column(String(20))
    views: Mapped[int]
    author_id: Mapped[int]


def readable(author_id):
    return (Post.status == "published") | (Post.author_id == author_id)


def page(author_id, limit):
    """Selects columns, which is much quicker than loading instances."""
    columns = Post.id, Post.title, Post.body, Post.status, Post.views, Post.author_id
    return select(*columns).where(readable(author_id)).order_by(Post.id).limit(limit)


def as_dicts(result):
    names = list(result.keys())
    return [dict(zip(names, row, strict=True)) for row in result.all()]
