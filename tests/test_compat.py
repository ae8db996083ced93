"""The private APIs that we rely on behave as we expect in the installed versions."""

import copy
import sys
from contextvars import ContextVar
from types import SimpleNamespace

import apiflask
import flask
import flask_login
import flask_restx
import flask_smorest
import marshmallow as ma
import pydantic
import pytest
import sqlalchemy as sa
import wtforms
from flask import Flask, session
from flask_wtf import FlaskForm
from gunicorn.config import Config
from gunicorn.workers.gthread import ThreadWorker
from marshmallow import Schema
from sqlalchemy.ext.associationproxy import (
    ColumnAssociationProxyInstance,
    ObjectAssociationProxyInstance,
)
from sqlalchemy.ext.hybrid import Comparator, hybrid_property
from sqlalchemy.orm import (
    DeclarativeBase,
    Query,
    QueryableAttribute,
    Session,
    relationship,
    with_loader_criteria,
)

from flask_questpie_mcp import compat


@pytest.mark.parametrize("limit", [-1, 0, 7])
def test_max_overflow(limit):
    assert compat.max_overflow(sa.QueuePool(object, max_overflow=limit)) == limit


def test_has_foreign_listeners():
    """Ours don't count, though SQLAlchemy wraps a mapper's."""

    class Base(DeclarativeBase):
        pass

    class Row(Base):
        __tablename__ = "row"
        id = sa.Column(sa.Integer, primary_key=True)

    for target, name in (Row.__mapper__, "after_insert"), (Session(), "after_flush"):
        sa.event.listen(target, name, compat.count_changes)
        assert not compat.has_foreign_listeners(target, [name])
        sa.event.listen(target, name, lambda *_: None)
        assert compat.has_foreign_listeners(target, [name])


def test_wrap_session_event():
    """The wrapper runs in place of all listeners, early or late, of one session."""
    maker, seen = sa.orm.sessionmaker(), []
    sa.event.listen(maker, "before_commit", lambda session: seen.append("early"))
    wrapped, other = maker(), maker()
    compat.wrap_session_event(
        wrapped, "before_commit", lambda s, fire: (fire(), fire())
    )
    sa.event.listen(wrapped, "before_commit", lambda session: seen.append("late"))
    wrapped.commit()
    other.commit()
    assert seen == ["early", "late", "early", "late", "early"]


def test_flushing_flag():
    with Session() as session:
        with compat.as_if_flushing(session):
            assert compat.is_flushing(session)

            with pytest.raises(sa.exc.InvalidRequestError, match="already flushing"):
                session.flush()

        assert not compat.is_flushing(session)


@pytest.mark.flask3
def test_open_lite_session(dispose_engines):
    """The session is found once it is open, and looking doesn't open it."""
    import flask_sqlalchemy_lite

    app = Flask(__name__)
    app.config["SQLALCHEMY_ENGINES"] = {"default": "sqlite://"}
    db = flask_sqlalchemy_lite.SQLAlchemy(app)

    with app.app_context():
        assert compat.open_lite_session() is None
        assert db.session is compat.open_lite_session()


@pytest.mark.parametrize("other", [None, "before", "after", "on the engine"])
def test_conditional_engine_events(other, monkeypatch, dispose_engines):
    """Our listener runs when enabled, and any other listener runs always."""
    monkeypatch.setattr(sa.Engine, "_has_events", False)
    # So that the real guard's flag is back afterwards.
    monkeypatch.setattr(sa.Dialect, "_has_events", False)
    engine, enabled = sa.create_engine("sqlite://"), ContextVar("on", default=False)
    ours, theirs, added = [], [], []

    def listen(target, seen):
        added.append((target, "before_cursor_execute", lambda *e: seen.append(e[2])))
        sa.event.listen(*added[-1])

    if other == "before":
        listen(sa.Engine, theirs)

    with compat.conditional_engine_events(enabled.get):
        listen(sa.Engine, ours)

    if other in ("after", "on the engine"):
        listen(sa.Engine if other == "after" else engine, theirs)

    with engine.connect() as connection:
        for number in range(3):
            enabled.set(number == 1)
            connection.exec_driver_sql(f"SELECT {number}")

    for listener in added:
        sa.event.remove(*listener)

    everything = ["SELECT 0", "SELECT 1", "SELECT 2"]
    assert (ours, theirs) == ((everything, everything) if other else (["SELECT 1"], []))


def test_set_session():
    with Flask(__name__).test_request_context():
        compat.set_session(flask.sessions.SecureCookieSession({"org": "acme"}))
        assert session["org"] == "acme"


def test_set_login_user():
    """The user is logged in for one request, and the session is not written."""
    app, user = Flask(__name__), flask_login.UserMixin()
    flask_login.LoginManager(app).user_loader(lambda id: None)

    with app.test_request_context():
        compat.set_login_user(user)
        assert flask_login.current_user.is_authenticated and not session

    with app.test_request_context():
        assert flask_login.current_user.is_anonymous


def test_session_login_id():
    """A user whom the request loader found has none."""
    app, user = Flask(__name__), flask_login.UserMixin()
    app.secret_key, user.id = "test", 7
    flask_login.LoginManager(app).request_loader(lambda request: user)

    with app.test_request_context():
        assert flask_login.current_user.is_authenticated
        assert compat.session_login_id() is None
        flask_login.login_user(user)
        assert compat.session_login_id() == "7"


@pytest.mark.parametrize("passes", [True, False])
def test_pass_session_protection(passes):
    """Without it, strong protection drops a session that it didn't start."""
    app, user = Flask(__name__), flask_login.UserMixin()
    app.secret_key, manager = "test", flask_login.LoginManager(app)
    manager.session_protection = "strong"
    manager.user_loader(lambda id: user)

    with app.test_request_context():
        session["_user_id"] = "7"

        if passes:
            compat.pass_session_protection(manager)

        assert flask_login.current_user.is_authenticated is passes


def test_replace_core_schema():
    """The adapter follows a change inside a model, and the model's class doesn't."""

    class File(pydantic.BaseModel):
        name: str

    adapter = pydantic.TypeAdapter(list[File])
    schema = copy.deepcopy(adapter.core_schema)
    name = schema["items_schema"]["schema"]["fields"]["name"]
    name["schema"]["to_upper"], name["serialization_exclude"] = True, True
    compat.replace_core_schema(adapter, schema)

    [file] = adapter.validate_python([{"name": "a"}])
    assert (file.name, adapter.dump_python([file])) == ("A", [{}])
    assert File(name="a").model_dump() == {"name": "a"}


def test_wrap_request_hooks():
    """Only a request with the key is wrapped, and every request runs the hooks."""
    app = Flask(__name__)
    app.before_request(lambda: "hook")
    compat.wrap_request_hooks(app, "ours", lambda request, run: f"<{run()}>")
    assert app.test_client().get().text == "hook"
    assert app.test_client().get(environ_base={"ours": True}).text == "<hook>"


def test_wrap_form_process():
    """A form's data goes through ``process``, even under the wrapper's own names."""

    class Form(wtforms.Form):
        form = wtforms.StringField()

    compat.wrap_form_process(Form, lambda _, process, /, *a, **k: process(form="new"))
    assert Form(form="old").data == {"form": "new"}


def test_mark_csrf_valid():
    app = Flask(__name__)
    app.secret_key = "test"

    with app.test_request_context(method="POST"):
        assert not FlaskForm().validate()
        compat.mark_csrf_valid()
        assert FlaskForm().validate()


def test_smorest_parameters():
    blueprint, schema = flask_smorest.Blueprint("pets", __name__), Schema()
    view = blueprint.arguments(schema)(blueprint.paginate()(lambda: None))
    body, page = compat.smorest_parameters(view)
    assert (body["in"], body["schema"], page["in"]) == ("json", schema, "query")
    assert compat.smorest_parameters(lambda: None) == []


def test_apiflask_inputs():
    app, query, body = apiflask.APIFlask(__name__), Schema(), Schema()
    view = app.input(query, location="query")(app.input(body)(lambda: None))
    assert compat.apiflask_inputs(view) == [
        ("query", query),
        ("application/json", body),
    ]
    assert compat.apiflask_inputs(lambda: None) == []


def test_restx_doc():
    api = flask_restx.Namespace("pets")
    parser = api.parser()

    @api.param("page")
    class Pets(flask_restx.Resource):
        @api.expect(parser)
        def get(self): ...

    doc = compat.restx_doc(Pets, "get")
    assert [type(each) for each in doc["expect"]] == [type(parser)]
    assert list(doc["params"]) == ["page"]
    assert compat.restx_doc(object, "get") == {"expect": [], "params": {}}


class Hooked(ma.Schema):
    a = ma.fields.Integer()
    b = ma.fields.Nested(lambda: Hooked())

    @ma.validates("a")
    def check(self, value, **kwargs):
        pass

    @ma.post_load
    def build(self, data, **kwargs):
        return "built"


def test_schema_hooks():
    assert compat.schema_hooks(Hooked()) == {"validates", "post_load"}
    assert compat.schema_hooks(ma.Schema()) == set()


def test_remove_hooks():
    """Only the one instance loses its hooks."""
    schema = Hooked()
    compat.remove_hooks(schema, "post_load")
    assert schema.load({"a": 1}) == {"a": 1}
    assert Hooked().load({"a": 1}) == "built"


def test_validated_fields():
    class Whole(Hooked):
        @ma.validates_schema
        def check_all(self, data, **kwargs):
            pass

    assert compat.validated_fields(Hooked()) == {"a"}
    assert compat.validated_fields(Whole()) == {"a", "b"}


def test_built_nested_schema():
    field = Hooked().fields["b"]
    assert compat.built_nested_schema(field) is None
    assert field.schema is compat.built_nested_schema(field)


def test_defer_nested_schema():
    field, schemas = ma.fields.Nested(ma.Schema), [Hooked()]
    compat.defer_nested_schema(field, schemas.pop)
    assert schemas
    assert field.deserialize({"a": 1}) == field.deserialize({"a": 2}) == "built"


def test_overrides_deserialize():
    class Upper(ma.fields.String):
        def _deserialize(self, value, *args, **kwargs):
            return value.upper()

    assert compat.overrides_deserialize(Upper())
    assert not compat.overrides_deserialize(ma.fields.Email())


class Base(DeclarativeBase):
    pass


class Node(Base):
    __tablename__ = "node"
    id = sa.Column("node_id", sa.Integer, primary_key=True)
    parent_id = sa.Column(sa.ForeignKey("node.node_id"))
    parent = relationship("Node", remote_side=[id])


def test_only_changes_of(dispose_engines):
    """Other rows' changes are counted, stay out of the flush, and are kept."""
    Base.metadata.create_all(engine := sa.create_engine("sqlite://"))

    with Session(engine) as session:
        session.add_all(rows := [Node(id=1), Node(id=2)])
        session.flush()
        rows[0].parent_id = 1
        session.delete(rows[1])
        session.add_all(new := [Node(id=3), Node(id=4)])
        assert compat.count_changes(session, new[0]) == (4, 1)
        assert compat.touched_attributes(rows[0]) == {"parent_id"}
        stored = sa.text("SELECT * FROM node")

        with compat.only_changes_of(session, new[:1]):
            session.flush()
            assert session.execute(stored).all() == [(1, None), (2, None), (3, None)]

        session.flush()
        assert session.execute(stored).all() == [(1, 1), (3, None), (4, None)]
        compat.set_row_count(result := session.execute(sa.delete(Node)), 1)
        assert result.rowcount == 1


def test_observe_truth_tests(monkeypatch):
    """Tests are reported only while there is a state, and keep their results."""
    monkeypatch.setattr(sa.BinaryExpression, "__bool__", sa.BinaryExpression.__bool__)
    original = getattr(QueryableAttribute, "__bool__", lambda self: True)
    monkeypatch.setattr(QueryableAttribute, "__bool__", original, raising=False)
    state, seen = ContextVar("state", default=None), []
    compat.observe_truth_tests(
        state.get, lambda seen, tested, frame: seen.append(frame.f_globals["__name__"])
    )
    values = [Node.id == Node.id, Node.id == 1, Node.id != 1, Node.id]

    for current in (None, seen):
        state.set(current)
        assert [bool(value) for value in values] == [True, False, True, True]

    assert seen == [__name__] * 4

    with pytest.raises(TypeError, match="^Boolean value of this clause"):
        bool(Node.id > 1)


def test_attribute_reads():
    """Only reads from the class count, and only in the block."""
    with compat.attribute_reads(Node) as modules:
        assert Node.id.key == "id" and Node(id=1).id == 1

    assert Node.id.key == "id" and modules.count(__name__) == 1


def test_showing_changes():
    with Session() as own:
        own.add(pending := Node())
        flushed, none = sa.util.IdentitySet([Node()]), sa.util.IdentitySet()

        with compat.showing_changes(own, dict(new=flushed, dirty=none, deleted=none)):
            assert set(own.new) == {pending, *flushed}

        assert type(own) is Session and set(own.new) == {pending}


def test_parts_of_an_expression():
    assert compat.attribute_name((Node.id == 1).left) == "id"
    assert compat.from_objects(Node.id == 1) == [Node.__table__]
    assert compat.from_objects(Node.parent.has()) == []


def test_parts_of_a_select():
    condition, select = Node.id == 1, sa.select(1)
    compat.set_where(select, [condition])
    assert select.whereclause is compat.where_of(select)[0] is condition
    assert set(compat.mappers_in_where(select)) == {sa.inspect(Node)}
    assert not compat.has_joins(select)
    assert compat.has_joins(select.join(Node))
    assert not compat.loader_criteria(select)
    criteria = with_loader_criteria(Node, condition)
    assert compat.loader_criteria(select.options(criteria)) == [criteria]


def test_mappers_in():
    inner = sa.select(sa.func.count()).select_from(Node).where(Node.__table__.c[0] > 0)
    assert compat.mappers_in(sa.select(inner.subquery())) == [sa.inspect(Node)]
    assert compat.mappers_in(sa.select(Node.__table__)) == []


def test_as_listeners_leave():
    """The session has no database, so nothing can have run."""
    session = Session()

    @sa.event.listens_for(session, "do_orm_execute")
    def change(state):
        return state.invoke_statement(state.statement.where(Node.id == 1))

    assert compat.as_listeners_leave(session, sa.select(Node)).whereclause is not None


def test_compiled_cache(dispose_engines):
    engine = sa.create_engine("sqlite://")
    assert compat.compiled_cache(engine) is not None
    assert compat.compiled_cache(engine.execution_options(compiled_cache=None)) is None


def test_observe_none_comparisons(monkeypatch):
    for proxy in (ColumnAssociationProxyInstance, ObjectAssociationProxyInstance):
        monkeypatch.setattr(proxy, "__eq__", proxy.__eq__)

    for name in ("__eq__", "__ne__"):
        monkeypatch.setattr(sa.ColumnOperators, name, getattr(sa.ColumnOperators, name))

    state, missing = ContextVar("state", default=None), None
    compat.observe_none_comparisons(
        state.get, lambda column, compare, frame: compare(0)
    )
    assert str(Node.id == missing) == "node.node_id IS NULL"
    state.set(True)
    assert (Node.id == missing).compare(Node.id == 0)
    assert (Node.id != missing).compare(Node.id != 0)
    assert (Node.id == 1).right.value == 1


def test_sources_without_entity():
    where_only = sa.select(1).where(Node.id == 1)
    assert compat.sources_without_entity(where_only) == [Node.__table__]
    assert compat.sources_without_entity(where_only.select_from(Node)) == []
    assert compat.sources_without_entity(sa.select(Node.id)) == []


def test_query_class_and_its_listeners():
    class AppQuery(Query):
        pass

    assert compat.query_class(Session(query_cls=AppQuery)) is AppQuery
    assert not compat.has_compile_listeners(AppQuery)
    sa.event.listen(AppQuery, "before_compile", lambda query: None)
    assert compat.has_compile_listeners(AppQuery)
    assert not compat.has_compile_listeners(Query)


@pytest.mark.parametrize("engine_options", [{}, {"compiled_cache": {}}])
def test_is_flush_statement(engine_options, dispose_engines):
    engine, seen = sa.create_engine("sqlite://", execution_options=engine_options), []
    Base.metadata.create_all(engine)

    @sa.event.listens_for(engine, "after_execute")
    def note(connection, statement, rows, row, options, result):
        seen.append(compat.is_flush_statement(connection, options))

    with Session(engine) as session:
        session.add(Node())
        session.flush()
        session.connection().execute(sa.delete(Node))

    assert seen == [True, False]


def test_type_variant():
    small, big = sa.Integer(), sa.BigInteger()
    varied = small.with_variant(big, "sqlite")
    dialect = sa.create_mock_engine("sqlite://", print).dialect
    assert compat.type_variant(varied, dialect) is big
    assert compat.type_variant(small, dialect) is small


def test_hook_names():
    class Hooked(Schema):
        @ma.post_load
        def build(self, data, **kwargs):
            return data

    assert compat.hook_names(Hooked(), "post_load", "post_dump") == ["build"]
    assert compat.hook_names(Hooked(), "post_dump") == []


def test_current_request():
    with flask.Flask(__name__).test_request_context("/here") as context:
        assert compat.current_request() is context.request


def test_gunicorn_worker():
    """The worker is found only from inside one of its requests."""
    config = Config()
    config.set("threads", 6)
    worker = ThreadWorker(0, 0, [], None, 30, config, None)
    worker.tmp.close()

    def handle_request(self):
        return compat.gunicorn_worker()

    found = handle_request(worker)
    assert (found.capacity, found.retiring) == (6, False)
    worker.alive = False
    assert found.retiring
    assert compat.gunicorn_worker() is None


@pytest.mark.parametrize(
    ("module", "name"), [("uwsgi", "cores"), ("mod_wsgi", "threads_per_process")]
)
def test_threads_of_a_server_that_embeds_python(monkeypatch, module, name):
    """Those of gunicorn and waitress are tested on the real servers."""
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(**{name: 6}))
    assert compat.server_threads({f"{module}.version": b"2"}) == 6
    assert compat.server_threads({}) is None


def test_wtforms_names_and_values():
    class Form(wtforms.Form):
        count = wtforms.IntegerField(default=0)
        tags = wtforms.FieldList(wtforms.StringField(), separator="_", min_entries=1)

    form = Form(prefix="a")
    assert compat.form_prefix(form) + "count" == form.count.name
    assert f"a-tags{compat.list_separator(form.tags)}0" == form.tags[0].name
    assert f'value="{compat.rendered_value(form.count)}"' in form.count()


def test_correlated_locally():
    """The innermost SELECT keeps a table that the outermost has too."""
    outer, near, far = (sa.table(name, sa.column("id")) for name in "abc")
    rule = sa.exists().where(far.c.id == near.c.id, far.c.id == outer.c.id)
    rule = rule.correlate_except(far)

    def sql(condition):
        hop = sa.select(near.c.id).where(condition).exists()
        return " ".join(str(sa.select(outer.c.id).where(hop)).split())

    assert "FROM c WHERE" in sql(rule)
    assert "FROM c, a WHERE" in sql(compat.correlated_locally(rule))


def test_by_position():
    """A repeated statement's rows are right, and don't know its column objects."""
    engine = sa.create_engine("sqlite://")

    with engine.connect() as connection:
        for value in (1, 2):
            column = sa.literal(value).label(None)
            options = {"execution_options": compat.BY_POSITION}
            row = connection.execute(sa.select(column), **options).one()
            assert row == (value,)

    engine.dispose()
    assert column not in row._mapping


def test_unproxied():
    app = Flask(__name__)

    with app.app_context():
        assert compat.unproxied(flask.current_app) is app


def test_query_fetch_methods():
    assert all(callable(vars(Query)[name]) for name in compat.QUERY_FETCH_METHODS)


def test_overrides_serialize():
    class Masked(ma.fields.String):
        def _serialize(self, value, *args, **kwargs):
            return "***"

    assert Masked().serialize("a", {"a": "secret"}) == "***"
    assert compat.overrides_serialize(Masked())
    assert not compat.overrides_serialize(ma.fields.String())


def test_has_own_comparator():
    class Own(Comparator):
        pass

    class Words(DeclarativeBase):
        pass

    class Word(Words):
        __tablename__ = "words"
        id = sa.Column(sa.Integer, primary_key=True)
        plain = hybrid_property(lambda self: self.id)
        own = hybrid_property(lambda self: Own(self.id))
        nested = hybrid_property(lambda self: self.own)

    attributes = Word.id, Word.plain, Word.own, Word.nested
    assert [*map(compat.has_own_comparator, attributes)] == [False, False, True, True]


def test_listening_on_an_engine_with_options(dispose_engines):
    engine, seen = sa.create_engine("sqlite://").execution_options(tenant="a"), []

    def note(connection, cursor, sql, *rest):
        seen.append(sql)

    with engine.connect() as connection, engine.connect() as other:
        with compat.listening(connection, "before_cursor_execute", note):
            connection.exec_driver_sql("SELECT 1")
            other.exec_driver_sql("SELECT 2")

        connection.exec_driver_sql("SELECT 3")

    assert seen == ["SELECT 1"]
