"""Rules that apply Python's own operators to filters."""

from functools import cache

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase

from flask_questpie_mcp import ConfigurationError
from tests.collections.site import Site, ids


class Base(DeclarativeBase):
    pass


class Deal(Base):
    __tablename__ = "deal"
    id = sa.Column(sa.Integer, primary_key=True)
    org = sa.Column(sa.String)
    open = sa.Column(sa.Boolean)

    def same_org(self):
        return {"org": self.org}


OPEN = {"open": True}
PLANS = {"1": "pro"}


def tenant(ctx):
    return {"org": ctx.principal.id}


def tenant_or_false(ctx):
    return {"org": ctx.principal.id} if ctx.principal else False


def tenant_or_none(ctx):
    if ctx.principal is None:
        return None

    if ctx.principal.claims:
        return tenant(ctx)


def only_open(ctx):
    if ctx.principal.id == "admin":
        return

    return OPEN


def either(ctx):
    return {"OR": [tenant(ctx), {"id": 9}]}


@cache
def cached():
    return dict(org="1")


def through_variables(ctx):
    mine = tenant_or_false(ctx)

    if ctx.transport == "stdio":
        return mine

    return mine and OPEN


def profile(ctx):
    return {"plan": PLANS[ctx.principal.id]}


def asks_first(ctx):
    mine = tenant_or_false(ctx)

    if mine and ctx.principal.id == "1":
        return mine | OPEN

    return False


def built_in_steps(ctx):
    found = tenant(ctx)

    if ctx.principal.claims:
        found = found | {"OR": [{"id": 2}]}
    else:
        found = found | {"OR": [OPEN]}

    return found


def reused_variable(ctx):
    found = tenant(ctx)
    found = found["org"] == "1"
    return found and {"id": 1}


def recursive(ctx, depth=1):
    return recursive(ctx, depth - 1) if depth else ctx.principal


@pytest.fixture
def site(dispose_engines):
    site = Site("sqlite://", poolclass=sa.StaticPool)
    rows = [("1", True), ("1", False), ("2", True)]
    site.create(Base, *(Deal(org=org, open=open) for org, open in rows))
    return site


def listed(site, rule):
    site.collection("deals", Deal, fields=["id"], access=rule)

    with site.context() as ctx:
        return ids(ctx.collections.deals.list())


@pytest.mark.parametrize(
    "rule",
    [
        lambda ctx: {"org": ctx.principal.id} and {"open": True},
        lambda ctx: tenant(ctx) and OPEN,
        lambda ctx: OPEN and tenant(ctx),
        lambda ctx: tenant(ctx) or OPEN,
        lambda ctx: tenant(ctx) or OPEN or {},
        lambda ctx: tenant(ctx) and ctx.principal.id == "1",
        lambda ctx: tenant(ctx) and Deal.open.is_(True),
        lambda ctx: ctx.principal and tenant_or_false(ctx) and OPEN,
        lambda ctx: ctx.user.same_org() and OPEN,
        lambda ctx: cached() and OPEN,
        lambda ctx: all([tenant(ctx), OPEN]),
        lambda ctx: any((tenant_or_false(ctx), False)),
        lambda ctx: True if tenant(ctx) and OPEN else False,
        lambda ctx: {"OR": [tenant(ctx)], "OR": [OPEN]},  # noqa: F601
        lambda ctx: {"id": {"lt": 3}, "id": {"gt": 0}},  # noqa: F601
        lambda ctx: {**either(ctx), "OR": [OPEN]},
        lambda ctx: either(ctx) | {"id": 1} | {"OR": [OPEN]},
        lambda ctx: {"NOT": tenant(ctx) and OPEN},
        through_variables,
    ],
)
def test_dropped_filter_is_refused(site, rule):
    with pytest.raises(ConfigurationError, match=r'mistakes.py:\d+.*"AND": \[a, b\]'):
        listed(site, rule)


@pytest.mark.parametrize(
    "rule",
    [
        lambda ctx: {"AND": [tenant(ctx), OPEN]},
        lambda ctx: {**tenant(ctx), **OPEN},
        lambda ctx: {"org": ctx.principal.id, **(only_open(ctx) or {})},
        lambda ctx: OPEN | (tenant(ctx) or {}),
        lambda ctx: tenant(ctx) | (only_open(ctx) or {"id": 2}),
        lambda ctx: {"AND": [OPEN, tenant(ctx) or False]},
        lambda ctx: either(ctx) | OPEN,
        lambda ctx: {**tenant(ctx), "open": False} | OPEN,
        lambda ctx: ctx.principal is not None and {"id": 1},
        lambda ctx: ctx.principal.id == "admin" or {"id": 1},
        lambda ctx: tenant_or_none(ctx) or {"id": 1},
        lambda ctx: tenant_or_false(ctx) and {"AND": [tenant_or_false(ctx), OPEN]},
        lambda ctx: profile(ctx) and PLANS and {"id": 1},
        lambda ctx: recursive(ctx) and {"id": 1},
        asks_first,
        built_in_steps,
        reused_variable,
    ],
)
def test_sound_rule_works(site, rule):
    assert listed(site, rule) == [1]
