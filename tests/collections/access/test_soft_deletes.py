"""The manual's listener that turns a delete into an update."""

from datetime import datetime, timezone
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, with_loader_criteria

from tests.test_docs import FENCE, ROOT


class Base(DeclarativeBase):
    pass


class Memo(Base):
    __tablename__ = "memo"
    id = sa.Column(sa.Integer, primary_key=True)
    deleted_at = sa.Column(sa.DateTime)


@pytest.fixture
def wire(site):
    site.create(Base, Memo(id=1))
    blocks = FENCE.finditer((ROOT / "docs/collections.md").read_text())
    (listener,) = [each["code"] for each in blocks if "def soft_delete" in each["code"]]
    names = {"event": sa.event, "datetime": datetime, "timezone": timezone}
    db = SimpleNamespace(session=site.sessions)
    exec(listener, names | {"db": db, "SoftDeleted": Memo})

    @sa.event.listens_for(site.sessions, "do_orm_execute")
    def hide_deleted(state):
        alive = with_loader_criteria(Memo, Memo.deleted_at.is_(None))
        state.statement = state.statement.options(alive)

    return site.collection(
        "memos",
        Memo,
        fields=["id", "deleted_at"],
        writable=["deleted_at"],
        access=lambda ctx: {"id": 1},
    )


def test_delete_marks_the_row(site, wire):
    assert wire.value("memos_delete", {"id": 1}) == {"deleted": True, "id": 1}
    assert site.sql("SELECT id FROM memo WHERE deleted_at IS NOT NULL") == [(1,)]
    assert wire.error("memos_get", {"id": 1})[0] == "not_found"


def test_update_cannot_hide_the_row(wire):
    arguments = {"id": 1, "data": {"deleted_at": "2026-01-01"}}
    assert wire.error("memos_update", arguments)[0] == "access_denied"
