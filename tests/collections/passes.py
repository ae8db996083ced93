"""Passes, whose models compute SQL from the current user and the time."""

import marshmallow as ma
import sqlalchemy as sa
from flask import g, has_request_context, request
from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.orm import (
    DeclarativeBase,
    column_property,
    relationship,
    synonym,
)

from flask_questpie_mcp import current_principal

from .site import ALL


class Clock:
    now = 0


class Base(DeclarativeBase):
    pass


class FromNow(sa.Integer):
    """A time that is compared with a distance from now."""

    class comparator_factory(sa.Integer.Comparator):
        def __gt__(self, other):
            return sa.type_coerce(self.expr, sa.Integer) > other + Clock.now


class Gate(Base):
    __tablename__ = "gate"
    id = sa.Column(sa.Integer, primary_key=True)
    keeper = sa.Column(sa.Integer)
    passes = relationship("Pass", back_populates="gate")

    @hybrid_property
    def kept(self) -> bool:
        return self.keeper == g.me


class Pass(Base):
    __tablename__ = "pass"
    id = sa.Column(sa.Integer, primary_key=True)
    owner = sa.Column(sa.Integer)
    until = sa.Column(sa.Integer)
    due = sa.Column(FromNow)
    gate_id = sa.Column(sa.ForeignKey("gate.id"))
    gate = relationship(Gate, back_populates="passes")
    age = column_property(
        sa.bindparam("now", callable_=lambda: Clock.now, type_=sa.Integer) - id
    )
    own = synonym("mine")

    @hybrid_property
    def mine(self) -> bool:
        return self.owner == g.me

    @hybrid_property
    def live(self):
        return self.until > Clock.now

    @hybrid_property
    def left(self):
        return self.until - Clock.now

    @hybrid_property
    def note(self):
        return sa.case((self.owner == g.get("me", 0), self.until))


class Greeting:
    """A lazy string, as translations are."""

    def __str__(self):
        return f"For {request.authorization.token}." if has_request_context() else "Hi."


class GateSchema(ma.Schema):
    id = ma.fields.Integer()
    kept = ma.fields.Boolean(metadata={"description": Greeting()})


RULES = [
    {"mine": True},
    {"own": True},
    {"live": True},
    {"note": {"isNotNull": True}},
    {"gate.kept": True},
    {"due": {"gt": 1}},
    {"OR": [{"mine": True}, {"left": {"gt": 2}}]},
]
FIELDS = ["id", "mine", "live", "left", "note", "due", "age"]


def open_passes(site):
    passes = [
        Pass(owner=n % 3 or None, until=n % 5, due=n % 7, gate_id=n % 2 + 1)
        for n in range(12)
    ]
    site.create(Base, Gate(keeper=1), Gate(keeper=2), *passes)
    return site


def serve_passes(site, rule):
    """The user is in ``g.me``. User 0 has no id."""
    mcp = site.serve(dict.fromkeys(["passes", "gates"], [*ALL, "aggregate"]))
    mcp.collection(
        "passes", Pass, fields=FIELDS, relations={"gate": "gates"}, access=rule
    )
    mcp.collection(
        "gates", Gate, schema=GateSchema, relations={"passes": "passes"}, access=True
    )

    @site.app.before_request
    def set_user():
        g.me = int(current_principal().id) or None

    return site.app
