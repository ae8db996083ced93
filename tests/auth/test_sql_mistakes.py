"""Rules that apply Python's own operators to SQL."""

import enum
from contextlib import suppress
from functools import cache, partial, wraps

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.hybrid import hybrid_method, hybrid_property
from sqlalchemy.orm import DeclarativeBase, aliased
from werkzeug.local import LocalProxy

from flask_questpie_mcp import ConfigurationError, ToolError, authenticated
from tests.collections.site import Site, ids


class Base(DeclarativeBase):
    pass


class Note(Base):
    __tablename__ = "note"
    SHARED = "shared"
    id = sa.Column(sa.Integer, primary_key=True)
    owner = sa.Column("owner_name", sa.String)
    editor = sa.Column(sa.String)
    public = sa.Column(sa.Boolean)

    @hybrid_property
    def is_first(self):
        return self.id == 1 and self.owner == "1"

    @hybrid_property
    def is_edited(self):
        return self.editor is not None

    @hybrid_property
    def has_editor(self):
        return self.editor is not None

    @has_editor.inplace.expression
    @classmethod
    def _has_editor(cls):
        return cls.editor.is_not(None)

    @hybrid_method
    def edited(self):
        return self.editor is not None

    @classmethod
    def readable(cls, ctx):
        return cls.editor is not None

    def readable_by_user(self):
        return Note.editor is not None


class Role(enum.Enum):
    GUEST = "guest"


PINNED = Note(id=1, owner="ann")
TENANT = LocalProxy(lambda: {}["only in a request"])
EDITED = Note.editor is not None
FIRST = Note.id == 1 and Note.owner == "1"
MINE = (Note.id == 1) & (Note.owner == "1")


def own(ctx):
    return Note.owner == ctx.principal.id


def both(model, ctx):
    return model.id == 1 and model.owner == ctx.principal.id


@cache
def cached():
    return Note.id == 1 and Note.owner == "1"


def swallowing(ctx):
    with suppress(Exception):
        return own(ctx) and Note.id == 1

    return True


def edited(model, ctx=None):
    return model.editor is not None


def local_import(ctx):
    from tests.auth.test_sql_mistakes import Note as Imported

    model = Imported
    return model.editor is not None


def decorated(rule):
    return wraps(rule)(lambda *args: rule(*args))


class Policy:
    def __init__(self, model):
        self.model = model

    def __call__(self, ctx):
        return self.model.editor is not None

    def notes(self):
        return Note.editor is not None


def reused_name(ctx):
    ok = int(ctx.principal.id) > 0

    if not ok:
        return False

    ok = own(ctx)
    return ok


def shadowing(ctx):
    Note = ctx.principal
    return Note.id is not None and own(ctx)


def recursive(ctx, again=True):
    return recursive(ctx, False) if again else own(ctx)


def if_it_has_the_column(model, ctx):
    if model.owner is not None:
        return model.owner == ctx.principal.id

    return True


def optional_column(ctx, column=None):
    if column is None or not column:
        return False

    return column == ctx.principal.id


def probing(ctx):
    return Note.owner == "1" if getattr(Note, "owner", None) else True


def by_column_object(ctx):
    (column,) = [c for c in Note.__table__.c if c in [Note.__table__.c["owner_name"]]]
    return column == "1"


def querying(ctx):
    mine = ctx.db_session.query(Note).filter_by(owner="1").order_by(Note.id).all()
    row = ctx.db_session.execute(sa.select(Note.id).where(own(ctx))).one()
    return mine[0].editor is None and Note.id == row._mapping[Note.id]


TRUTH_TESTS = [
    lambda ctx: authenticated(ctx) and Note.id == 1 and own(ctx),
    lambda ctx: Note.owner != "x" or Note.id == 1,
    lambda ctx: not ctx.principal.id == Note.owner,
    lambda ctx: Note.public and own(ctx),
    lambda ctx: Note.public or own(ctx),
    lambda ctx: Note.editor and own(ctx),
    lambda ctx: Note.owner == Note.editor and own(ctx),
    lambda ctx: Note.id > 0 and own(ctx),
    lambda ctx: True if own(ctx) else Note.id == 1,
    lambda ctx: all([Note.owner != "x", Note.id != 1]),
    lambda ctx: all([Note.public, Note.editor]),
    lambda ctx: any(Note.owner != name for name in "ab"),
    lambda ctx: "x" not in (Note.owner, Note.editor),
    lambda ctx: bool(Note.public),
    lambda ctx: Note.id != 0 != Note.owner,
    lambda ctx: both(Note, ctx),
    lambda ctx: Note.is_first,
    lambda ctx: cached(),
    partial(both, Note),
    eval("lambda ctx: Note.id == 1 and own(ctx)"),
    swallowing,
]
NO_TRACE = [
    lambda ctx: Note.editor is not None,
    lambda ctx: None is not Note.editor,
    lambda ctx: (Note.editor is not None) & own(ctx),
    lambda ctx: Note.public is not False,
    lambda ctx: Note.owner is not Role.GUEST,
    lambda ctx: Note.owner not in ("a", "b"),
    lambda ctx: Note.owner not in {"a", "b"},
    lambda ctx: Note.__table__.c.editor is not None,
    lambda ctx: edited(Note),
    lambda ctx: edited(model=aliased(Note)),
    lambda ctx, model=Note: model.editor is not None,
    lambda ctx: Note.is_edited,
    lambda ctx: Note.edited(),
    lambda ctx: EDITED,
    lambda ctx: FIRST,
    partial(edited, Note),
    decorated(partial(edited, Note)),
    Note.readable,
    Policy(Note),
    lambda ctx: Policy(ctx).notes(),
    lambda ctx: ctx.user.readable_by_user(),
    local_import,
    eval("lambda ctx: Note.editor is not None"),
    eval("lambda ctx: Note.owner not in {1, 2}"),
    eval("lambda ctx: True if Note.editor is not None else False"),
]
SOUND = [
    lambda ctx: authenticated(ctx) and own(ctx),
    lambda ctx: ctx.principal.id == Note.SHARED or own(ctx),
    lambda ctx: (Note.id == 1) & own(ctx) | ~Note.public,
    lambda ctx: own(ctx) if ctx.principal.id not in {"a"} else False,
    lambda ctx: PINNED.owner is not None and own(ctx),
    lambda ctx: ctx.principal.id == "x" and TENANT() or own(ctx),
    lambda ctx: edited(PINNED) or own(ctx),
    lambda ctx: ~Note.has_editor,
    lambda ctx: MINE,
    partial(if_it_has_the_column, Note),
    partial(optional_column, column=Note.owner),
    reused_name,
    shadowing,
    recursive,
    probing,
    by_column_object,
    querying,
    eval("lambda ctx: ctx.principal is not None and own(ctx)"),
]


def each(rules):
    return pytest.mark.parametrize("rule", rules, ids=range(len(rules)))


@pytest.fixture
def site(dispose_engines):
    """Note 1 is the caller's."""
    site = Site(
        "sqlite://", poolclass=sa.StaticPool, connect_args={"check_same_thread": False}
    )
    site.create(
        Base, Note(owner="1", public=True), Note(owner="2", editor="2", public=True)
    )
    return site


def listed(site, rule):
    site.collection("notes", Note, fields=["id"], access=rule)

    with site.context() as ctx:
        return ids(ctx.collections.notes.list())


@each(TRUTH_TESTS)
def test_truth_test_denies(site, rule, caplog):
    """It denies every time, and the log names the operators to use."""
    for _ in range(2):
        with pytest.raises(ToolError, match="may not read"):
            listed(site, rule)

    assert caplog.text.count("Join SQL conditions with '&'") == 2


@each(NO_TRACE)
def test_mistake_without_a_trace_is_refused(site, rule):
    """The message names the rule, the line and the fix."""
    with pytest.raises(ConfigurationError, match=r"read rule .*:\d+\).* (Use|Join)"):
        listed(site, rule)


@each(SOUND)
def test_sound_rule_works(site, rule):
    assert listed(site, rule) == [1]


def serve_with(site, place, rule):
    """Put the rule in one place, and return what a caller then reaches."""
    release = {"list": rule if place == "release" else True}
    mcp = site.serve({"notes": {"operations": release}})
    mcp.collection(
        "notes",
        Note,
        fields=["id", "owner"],
        access=True,
        field_access={"owner": {"read": rule if place == "field" else True}},
    )
    access = rule if place == "tool" else True
    mcp.tool("ping", access=access, scopes=False)(lambda args, ctx: "")

    with site.context() as ctx:
        fields = ctx.collections.notes.get(1)

    return {*fields, *site.wire().tools()}


@pytest.mark.parametrize(
    ("place", "guarded"),
    [("field", "owner"), ("release", "notes_list"), ("tool", "ping")],
)
def test_other_kinds_of_rule(site, place, guarded):
    """The same mistakes would make a field, release or tool rule allow everyone."""
    everything = serve_with(site, place, authenticated)
    reached = serve_with(site, place, lambda ctx: all([Note.owner != "1"]))
    assert everything - reached == {guarded}

    with pytest.raises(ConfigurationError, match="is_not"):
        serve_with(site, place, lambda ctx: Note.editor is not None)


def test_other_code_is_unaffected(site):
    """Outside a rule, and in session events that a rule triggers, nothing changes."""
    seen = []

    @sa.event.listens_for(site.sessions, "do_orm_execute")
    def truth_tests(state=None):
        seen.append((bool(Note.id == 1), bool(Note.id != 1), bool(Note.public)))

    assert listed(site, querying) == [1]
    truth_tests()
    assert set(seen) == {(False, True, True)}
