"""Every use of another library's private API, and every patch of its classes.

Each has a test in test_compat.py. Importing this module patches nothing: a feature
applies the patch that it needs, and the manual lists them under "What is patched".
"""

from __future__ import annotations

import gc
import inspect
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from importlib import import_module
from traceback import walk_stack
from types import FrameType, ModuleType
from typing import Any, TypeVar

from flask import Flask, Request, g, has_request_context, request
from flask import globals as flask_globals
from flask import session as flask_session
from marshmallow import Schema, fields
from sqlalchemy import (
    BinaryExpression,
    ColumnOperators,
    Connection,
    Dialect,
    Engine,
    Join,
    Select,
    UnaryExpression,
)
from sqlalchemy.event.registry import _EventKey
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.ext.hybrid import ExprComparator
from sqlalchemy.orm import (
    InstrumentedAttribute,
    LoaderCriteriaOption,
    QueryableAttribute,
    Session,
)
from sqlalchemy.orm.attributes import instance_state
from sqlalchemy.pool import ConnectionPoolEntry, QueuePool
from sqlalchemy.pool.base import _ConnectionRecord
from sqlalchemy.sql import visitors
from werkzeug.local import LocalProxy

T = TypeVar("T")


# Python

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    # Annotations are evaluated when they are read, and may name what is imported only
    # under TYPE_CHECKING. In this format, such a name is a ForwardRef and not an error.
    signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
    _read_annotations = partial(get_annotations, format=Format.FORWARDREF)
else:
    signature = inspect.signature
    _read_annotations = inspect.get_annotations


def annotations_of(owner: Any) -> Mapping[str, Any]:
    """Return a function's or a class's own annotations. Anything else has none."""
    return _read_annotations(owner) if callable(owner) else {}


# Flask, Werkzeug and WSGI servers

#: Return the request itself. Each attribute of the proxy costs four calls.
current_request: Callable[[], Request] = request._get_current_object  # type: ignore[attr-defined]


def enclosing_request() -> Request | None:
    """Return the current request, which from Flask 3.2 a nested app context hides."""
    if has_request_context():
        return current_request()

    context: Any = flask_globals._cv_app.get(None)

    while token := getattr(context, "_cv_token", None):
        if getattr(context := token.old_value, "has_request", False):
            return context.request  # type: ignore[no-any-return]

    return None


def unproxied(proxy: Any) -> Any:
    """Return the object behind a Werkzeug proxy, such as ``current_user``."""
    return proxy._get_current_object()


def set_session(session: object) -> None:
    """Replace the current request's session. Flask 3.2 keeps it on the app context."""
    context = (vars(flask_globals).get("_cv_request") or flask_globals._cv_app).get()
    setattr(context, "_session" if hasattr(context, "_session") else "session", session)


def limit_body(max_bytes: int) -> None:
    """Set the current request's ``max_content_length``: read-only before Flask 3.1."""
    current: Any = current_request()
    current.__class__ = _with_settable_limit(current.__class__)
    current.max_content_length = max_bytes


@cache
def _with_settable_limit(base: Any) -> Any:
    return type(base.__name__, (base,), {"max_content_length": None})


def wrap_request_hooks(
    app: Flask, key: str, around: Callable[[Request, Callable[[], Any]], Any]
) -> None:
    """Call ``around(request, run_hooks)`` for a request with ``key`` in its environ.

    No hook is sure to run first, and a hook or a signal receiver would cost each of
    the app's own requests four times as much as this wrapper.
    """
    original = app.preprocess_request

    def preprocess_request(*args: Any) -> Any:
        if (request := current_request()).environ.get(key):
            return around(request, partial(original, *args))

        return original(*args)

    app.preprocess_request = preprocess_request  # type: ignore[method-assign]


class GunicornWorker:
    """A gunicorn worker, whose state WSGI doesn't expose."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker

    @property
    def retiring(self) -> bool:
        """Whether it is waiting for its open requests to end, in order to exit."""
        return not self._worker.alive

    @property
    def capacity(self) -> int:
        """How many requests it handles at once."""
        config = self._worker.cfg
        threaded = hasattr(self._worker, "tpool")
        return int(config.threads if threaded else config.worker_connections)


def gunicorn_worker() -> GunicornWorker | None:
    """Return the worker that is calling the WSGI app, from the caller's stack."""
    if (base := sys.modules.get("gunicorn.workers.base")) is None:
        return None

    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_code.co_name.startswith("handle") and isinstance(
            worker := frame.f_locals.get("self"), base.Worker
        ):
            return GunicornWorker(worker)

    return None


def server_threads(environ: Mapping[str, Any]) -> int | None:
    """Return how many requests this process of the calling server handles at once."""
    if "gunicorn.socket" in environ:
        return _gunicorn_capacity()

    if check := environ.get("waitress.client_disconnected"):
        return int(check.__self__.adj.threads)

    for module, name in (("uwsgi", "cores"), ("mod_wsgi", "threads_per_process")):
        if f"{module}.version" in environ:
            return getattr(sys.modules.get(module), name, None)

    return None


@cache  # A process is one worker, and reading the stack is slow.
def _gunicorn_capacity() -> int | None:
    worker = gunicorn_worker()
    return worker.capacity if worker else None


# Flask extensions


def open_lite_session() -> Session | None:
    """Return Flask-SQLAlchemy-Lite's default session, without opening one."""
    session: Session | None = g.get("_sqlalchemy_sessions", {}).get("default")
    return session


def extension_of(app: Flask, package: str) -> Any:
    """Return an extension that is not in ``app.extensions``, by its request hook."""
    if package in sys.modules:
        for hook in app.before_request_funcs.get(None, ()):
            if str(getattr(hook, "__module__", None)).partition(".")[0] == package:
                return getattr(hook, "__self__", None)

    return None


def exempt_from_csrf(app: Flask, *blueprints: str) -> None:
    """Exempt these blueprints' views from Flask-WTF's and Flask-SeaSurf's checks."""
    if csrf := app.extensions.get("csrf"):
        for name in blueprints:
            csrf.exempt(app.blueprints[name])

    if seasurf := extension_of(app, "flask_seasurf"):
        for endpoint, view in app.view_functions.items():
            if endpoint.rpartition(".")[0] in blueprints:
                seasurf.exempt(view)


def login_package(manager: object) -> ModuleType:
    """Return the Flask-Login that a ``LoginManager`` is from: an app may vendor it."""
    for base in reversed(type(manager).__mro__):
        package = sys.modules.get(base.__module__.rpartition(".")[0])

        if package and "user_loader" in vars(base) and "login_fresh" in vars(package):
            return package

    return import_module("flask_login")


def set_login_user(user: object) -> None:
    """Set Flask-Login's ``current_user`` for the current request only.

    ``login_user`` would also write the session and send signals.
    """
    g._login_user = user


def session_login_id() -> object:
    """Return the id of the user whom Flask-Login has logged in to this session.

    Its public API doesn't tell such a user from one that a ``request_loader`` found.
    """
    return flask_session.get("_user_id")


def pass_session_protection(manager: Any) -> None:
    """Tell Flask-Login that the session was made for the current client."""
    flask_session["_id"] = manager._session_identifier_generator()


def mark_csrf_valid() -> None:
    """Make ``FlaskForm`` accept the current request without a CSRF token."""
    g.csrf_valid = True


def smorest_parameters(view: object) -> list[dict[str, Any]]:
    """Return the parameters that flask-smorest's decorators declared on a view.

    Each item has a ``schema``, and its location under ``in``.
    """
    doc = getattr(view, "_apidoc", {})
    pagination = [doc["pagination"]["parameters"]] if "pagination" in doc else []
    return [*doc.get("arguments", {}).get("parameters", ()), *pagination]


def apiflask_inputs(view: object) -> list[tuple[str, Any]]:
    """Return the schemas of APIFlask's ``input``, each after its location or type."""
    spec = getattr(view, "_spec", None)

    if not isinstance(spec, dict):
        return []

    inputs = [(location, schema) for schema, location in spec.get("args") or ()]

    if spec.get("body") is None:
        return inputs

    kind = spec.get("content_type", "application/json")
    return [*inputs, (kind if isinstance(kind, str) else kind[-1], spec["body"])]


def restx_doc(resource: type, method: str) -> dict[str, Any]:
    """Return the ``expect`` and ``params`` of a method of a Flask-RESTX resource."""
    shared = getattr(resource, "__apidoc__", None) or {}
    own = getattr(getattr(resource, method, None), "__apidoc__", None)
    found: dict[str, Any] = {"expect": [], "params": {}}

    for doc in filter(None, (shared, shared.get(method), own)):
        expect = doc.get("expect", found["expect"])
        found["expect"] = expect if isinstance(expect, list | tuple) else [expect]
        found["params"] |= doc.get("params", {})

    return found


# WTForms


def wrap_form_process(form_class: Any, around: Callable[..., Any]) -> None:
    """Have a form class call ``around(form, process, ...)`` in place of ``process``."""
    own = vars(form_class).get("process")

    def process(form: Any, /, *args: Any, **kwargs: Any) -> Any:
        original = own.__get__(form) if own else super(form_class, form).process
        return around(form, original, *args, **kwargs)

    form_class.process = process


def form_prefix(form: Any) -> str:
    """Return what the HTML name of each of a WTForms form's fields starts with."""
    return str(form._prefix)


def list_separator(field: Any) -> str:
    """Return the separator between a ``FieldList``'s name and an entry's index."""
    return str(field._separator)


def rendered_value(field: Any) -> str:
    """Return the text that a WTForms field's widget puts in its input."""
    value = field._value() if hasattr(field, "_value") else field.data
    return "" if value is None else f"{value!s}"


# marshmallow


def schema_hooks(schema: Schema) -> set[str]:
    """Return the kinds of hook that a marshmallow schema has, such as ``pre_load``."""
    return {kind for kind, _, _ in _hooks(schema)}


def hook_names(schema: Schema, *kinds: str) -> list[str]:
    """Return the names of a marshmallow schema's hook methods of these kinds."""
    return [name for each in kinds for kind, name, _ in _hooks(schema) if kind == each]


def remove_hooks(schema: Schema, kind: str) -> None:
    """Turn off one kind of hook on this instance. Its class keeps them."""
    hooks = schema._hooks.copy()
    hooks.update({key: [] for key in hooks if _hook_kind(key) == kind})
    schema._hooks = hooks


def validated_fields(schema: Schema) -> set[str]:
    """Return the fields that ``validates`` and ``validates_schema`` hooks receive."""
    if "validates_schema" in schema_hooks(schema):
        return set(schema.fields)

    return {
        name
        for kind, _, options in _hooks(schema)
        if kind == "validates"
        for name in options.get("field_names") or [options["field_name"]]
    }


def _hooks(schema: Any) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    """Yield each hook's kind, method name and options."""
    # A copy, since marshmallow adds a key whenever it looks for a kind of hook.
    for key, hooks in schema._hooks.copy().items():
        for hook in hooks:
            if isinstance(hook, str):  # Before marshmallow 3.22.
                hook = hook, None, getattr(schema, hook).__marshmallow_hook__[key]

            yield _hook_kind(key), hook[0], hook[2]


def _hook_kind(key: str | tuple[str, bool]) -> str:
    return key if isinstance(key, str) else key[0]


def built_nested_schema(field: object) -> Schema | None:
    """Return a ``Nested`` field's schema if it exists, without building it."""
    return field._schema if isinstance(field, fields.Nested) else None


def defer_nested_schema(field: fields.Nested, build: Callable[[], Schema]) -> None:
    """Replace a ``Nested`` field's schema with one that is built on first use."""
    field._schema = LocalProxy(cache(build))  # type: ignore[assignment]


def overrides_deserialize(field: fields.Field[Any]) -> bool:
    """Return whether a field is loaded by anything but a built-in field's code."""
    method = type(field)._deserialize
    return method is fields.Field._deserialize or method.__module__ != fields.__name__


def overrides_serialize(field: fields.Field[Any]) -> bool:
    """Return whether a field is dumped by anything but a built-in field's code."""
    return any(
        getattr(type(field), method).__module__ != fields.__name__
        for method in ("serialize", "_serialize", "get_value")
    )


# pydantic


def replace_core_schema(adapter: Any, schema: Any) -> None:
    """Make a ``TypeAdapter`` follow a changed schema, even inside its models.

    Each model would otherwise reuse the validator and the serializer of its class.

    :raises TypeError: Before pydantic 2.13.
    """
    from pydantic_core import SchemaSerializer, SchemaValidator

    adapter.validator = SchemaValidator(schema, _use_prebuilt=False)
    adapter.serializer = SchemaSerializer(schema, _use_prebuilt=False)
    adapter.core_schema = schema


# SQLAlchemy


def max_overflow(pool: QueuePool) -> int:
    """Return the pool's ``max_overflow``. Its public API has only the current use."""
    return pool._max_overflow


def existing_pool_entries() -> list[ConnectionPoolEntry]:
    """Return the entries of all pools. Only the garbage collector knows of them all."""
    found = gc.get_referrers(_ConnectionRecord)
    return [each for each in found if type(each) is _ConnectionRecord]


def pool_dialect(entry: Any) -> Dialect:
    dialect: Dialect = entry._ConnectionRecord__pool._dialect
    return dialect


def reopen_on_use(entry: Any) -> None:
    """Make a pool entry, and whoever has it checked out, forget their connection.

    It is not closed. The next use opens another, with the same isolation level.
    """
    entry.dbapi_connection = None
    dialect: Any = pool_dialect(entry)

    def reopen() -> Any:
        connection = entry.fairy_ref().dbapi_connection = entry.get_connection()

        # Each of these would undo some execution options, and has them as its argument.
        for reset in entry.finalize_callback:
            for name, value in reset.args[0].items():
                if (option := dialect.connection_characteristics[name]).transactional:
                    option.set_characteristic(dialect, connection, value)

        return connection

    if entry.fairy_ref and (holder := entry.fairy_ref()) is not None:
        holder.dbapi_connection = LocalProxy(cache(reopen))


@contextmanager
def conditional_engine_events(enabled: Callable[[], bool]) -> Iterator[None]:
    """Add ``Engine`` listeners in the block that cost nothing unless ``enabled()``.

    One listener on the class sets a flag that makes every engine dispatch all of its
    events, for every statement. This replaces the flag with an object whose truth is
    ``enabled()``. Any other listener sets the real flag again, so it loses nothing,
    and ours must still expect to be called at any time.
    """
    # 'handle_error' is an event of the dialect, which has a flag of its own.
    owners: list[Any] = [Engine, Dialect]
    unheard = [each for each in owners if getattr(each, "_has_events", True) is False]
    yield
    flag = type("EventsEnabled", (), {"__bool__": staticmethod(enabled)})()

    for each in unheard:
        each._has_events = flag


def wrap_session_event(
    session: Session, name: str, around: Callable[[Session, Callable[[], None]], None]
) -> None:
    """Have a session call ``around(session, fire)`` in place of some listeners."""
    listeners = getattr(session.dispatch, name).for_modify(session.dispatch)
    setattr(session.dispatch, name, _WrappedListeners(listeners, around))


class _WrappedListeners:
    """Listeners can still be added, removed and counted."""

    def __init__(self, listeners: Any, around: Callable[..., None]) -> None:
        self._listeners, self._around = listeners, around

    def __call__(self, session: Session) -> None:
        self._around(session, lambda: self._listeners(session))

    def __bool__(self) -> bool:
        return bool(self._listeners)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._listeners, name)


def has_foreign_listeners(target: Any, names: Iterable[str]) -> bool:
    """Whether a mapper or a session has listeners of these events, other than ours.

    Importing SQLAlchemy-Utils adds one to every session. That counts only if some model
    has one of its aggregates, since otherwise it does nothing.
    """
    for listener in (each for n in names for each in getattr(target.dispatch, n)):
        # SQLAlchemy wraps most listeners, and doesn't copy their names.
        if getattr(listener, "__module__", None) == "sqlalchemy.orm.events":
            listener = inspect.getclosurevars(listener).nonlocals.get("fn")

        module = str(getattr(listener, "__module__", ""))

        if module == "sqlalchemy_utils.aggregates":
            if sys.modules[module].manager.generator_registry:
                return True
        elif not module.startswith(f"{__package__}."):
            return True

    return False


def count_changes(session: Session, row: Any = None) -> tuple[int, int]:
    """Count the session's unflushed changes, and those of them that are one row's.

    ``new``, ``dirty`` and ``deleted`` would each make a copy.
    """
    new, dirty, deleted = session._new, session.identity_map._modified, session._deleted
    state = None if row is None else instance_state(row)
    own = (state in new) + (state in dirty) + (state in deleted)
    return len(new) + len(dirty) + len(deleted), own


def touched_attributes(row: Any) -> Set[str]:
    """Return the attributes that have been set since a flush, even to equal values."""
    return instance_state(row).committed_state.keys()


@contextmanager
def only_changes_of(session: Session, rows: Iterable[Any]) -> Iterator[None]:
    """Hide other rows' changes from a flush. Drop them if the block raises.

    ``flush(objects)`` is deprecated, and shows all changes to the app's listeners.
    """
    kept, dirty = set(map(instance_state, rows)), session.identity_map._modified
    new, deleted = (
        {state: each.pop(state) for state in [*each] if state not in kept}
        for each in (session._new, session._deleted)
    )
    hidden = dirty - kept
    dirty -= hidden

    try:
        yield
    except BaseException:
        session._new.update(new)
        session._expunge_states(list(new))
        session.expire_all()
        raise

    session._new.update(new)
    session._deleted.update(deleted)
    session.identity_map._modified |= hidden


def set_row_count(result: Any, count: int) -> None:
    """Change the number of rows that a statement's result says it matched."""
    result.rowcount = count


def is_flushing(session: Session) -> bool:
    return session._flushing


@contextmanager
def as_if_flushing(session: Session) -> Iterator[None]:
    """Set the flag by which SQLAlchemy's own recipe for replicas tells a write."""
    outer, session._flushing = session._flushing, True

    try:
        yield
    finally:
        session._flushing = outer


@contextmanager
def showing_changes(session: Session, rows: Mapping[str, Any]) -> Iterator[None]:
    """Add flushed rows to the session's ``new``, ``dirty`` and ``deleted``, by name."""
    own_class: Any = type(session)
    outer, session.info[_SHOWN] = session.info.get(_SHOWN), rows
    session.__class__ = _showing_class(own_class)

    try:
        yield
    finally:
        session.info[_SHOWN], session.__class__ = outer, own_class


_SHOWN = "questpie_mcp.shown"


@cache
def _showing_class(base: Any) -> Any:
    def with_flushed(change: str) -> property:
        def get(session: Session) -> Any:
            rows, shown = getattr(base, change).fget(session), session.info[_SHOWN]

            # A listener may flush, and that flush has nothing to do with those rows.
            if is_flushing(session):
                return rows

            return shown[change] | (rows - shown["new"] if change == "dirty" else rows)

        return property(get)

    def is_modified(session: Session, instance: Any, *args: Any, **kwargs: Any) -> Any:
        shown = session.info[_SHOWN]
        flushed = instance in shown["new"] or instance in shown["dirty"]
        return base.is_modified(session, instance, *args, **kwargs) or (
            flushed and not is_flushing(session)
        )

    members = {change: with_flushed(change) for change in ("new", "dirty", "deleted")}
    return type(base.__name__, (base,), {**members, "is_modified": is_modified})


def forget_tracked_inserts(session: Session, rows: Iterable[object]) -> None:
    """Keep Flask-SQLAlchemy's ``models_committed`` from listing new rows twice.

    It notes a row by ``id()`` before its flush, and by its key if it sees it again.
    """
    for row in rows:
        getattr(session, "_model_changes", {}).pop(id(row), None)


def observe_truth_tests(
    state: Callable[[], T | None], observe: Callable[[T, Any, FrameType], None]
) -> None:
    """Report truth tests of comparisons and mapped attributes while ``state()`` is set.

    The result of a test doesn't change. SQLAlchemy's method for comparisons is repeated
    rather than wrapped, so that other code makes no more Python calls than before.
    """
    original: Any = BinaryExpression.__bool__

    def comparison_is_true(self: Any) -> Any:
        if self.operator not in (operator.eq, operator.ne):
            return original(self)

        if (current := state()) is not None:
            observe(current, self, sys._getframe(1))

        return self.operator(*self._orig)

    def attribute_is_true(self: Any) -> bool:
        if (current := state()) is not None:
            observe(current, self, sys._getframe(1))

        return True

    BinaryExpression.__bool__ = comparison_is_true  # type: ignore[method-assign]
    QueryableAttribute.__bool__ = attribute_is_true  # type: ignore[attr-defined]


def observe_none_comparisons(
    state: Callable[[], object], compare: Callable[[Any, Any, FrameType], Any]
) -> None:
    """Hand ``column == None`` and ``!= None`` to ``compare`` while ``state()`` is set.

    It gets the column, a function that compares it with a value, and the frame.
    As above, SQLAlchemy's methods are repeated rather than wrapped. An association
    proxy has an ``==`` of its own, which also matches if there is no related row.
    """
    from sqlalchemy.ext import associationproxy

    def wrap(original: Any) -> Any:
        def method(self: Any, other: Any) -> Any:
            if other is None and state() is not None:
                return compare(self, partial(original, self), sys._getframe(1))

            return original(self, other)

        return method

    proxy: Any

    for proxy in (
        associationproxy.ColumnAssociationProxyInstance,
        associationproxy.ObjectAssociationProxyInstance,
    ):
        proxy.__eq__ = wrap(proxy.__eq__)

    def method_for(how: Any) -> Any:
        def method(self: Any, other: Any) -> Any:
            if other is None and state() is not None:
                return compare(self, partial(self.operate, how), sys._getframe(1))

            return self.operate(how, other)

        return method

    ColumnOperators.__eq__ = method_for(operator.eq)  # type: ignore[method-assign]
    ColumnOperators.__ne__ = method_for(operator.ne)  # type: ignore[method-assign]


@contextmanager
def attribute_reads(model: type) -> Iterator[list[str]]:
    """Collect the name of each module that reads a mapped attribute from a class."""
    original: Any = InstrumentedAttribute.__get__
    modules: list[str] = []

    def get(self: Any, instance: object, owner: Any = None) -> Any:
        if instance is None and self.class_ is model:
            modules.append(str(sys._getframe(1).f_globals.get("__name__")))

        return original(self, instance, owner)

    InstrumentedAttribute.__get__ = get  # type: ignore[method-assign]

    try:
        yield modules
    finally:
        InstrumentedAttribute.__get__ = original  # type: ignore[method-assign]


def attribute_name(column: Any) -> str:
    """Return the name of the mapped attribute that a column expression came from."""
    return str(column._annotations.get("proxy_key", column.key))


def has_own_comparator(attribute: Any) -> bool:
    """Whether the app decides how a hybrid or a synonym compares, as without case."""
    while isinstance(attribute, QueryableAttribute | ExprComparator):
        is_hybrid = isinstance(attribute, ExprComparator)
        attribute = attribute.expression if is_hybrid else attribute.comparator

    return not type(attribute).__module__.startswith("sqlalchemy.")


def from_objects(element: Any) -> list[Any]:
    """Return the tables that an expression adds to FROM, without building a SELECT."""
    return [source._deannotate() for source in element._from_objects]


def where_of(select: Select[Any]) -> Sequence[Any]:
    return select._where_criteria


def set_where(select: Select[Any], conditions: Sequence[Any]) -> None:
    """Replace the WHERE clause in place. Only for a copy made by a traversal."""
    select._where_criteria = tuple(conditions)


def has_joins(select: Select[Any]) -> bool:
    return bool(select._setup_joins) or any(
        isinstance(source, Join) and source.isouter for source in select._from_obj
    )


def sources_without_entity(select: Select[Any]) -> list[Any]:
    """Return the FROM objects that a SELECT doesn't select, or name as a model."""
    if has_joins(select):
        return []

    covered = {s for column in select._raw_columns for s in from_objects(column)}

    for source in select._from_obj:
        entity = source._annotations.get("parententity")

        if entity is not None and entity.selectable == source:
            covered.update(from_objects(source))

    # In 'has()' and 'any()', the others are correlated or a secondary table.
    is_relationship = select._correlate_except is not None and select._from_obj
    parts = (
        select._from_obj[:1]
        if is_relationship
        else (*select._from_obj, *where_of(select))
    )
    sources = dict.fromkeys(s for part in parts for s in from_objects(part))
    return [source for source in sources if source not in covered]


def mappers_in_where(select: Select[Any]) -> list[Any]:
    """Return the mappers whose attributes the WHERE clause uses."""
    elements = (e for each in where_of(select) for e in visitors.iterate(each))
    return [m for e in elements if (m := e._annotations.get("parentmapper"))]


def mappers_in(select: Select[Any]) -> list[Any]:
    """Return the mappers that a SELECT uses anywhere, also in subqueries."""
    found: dict[Any, None] = {}

    for element in visitors.iterate(select):
        # Of a model and its plain table, the traversal gives only the first it meets.
        for each in (element, *getattr(element, "__dict__", {}).get("_from_obj", ())):
            if (entity := each._annotations.get("parententity")) is not None:
                found[entity.mapper] = None

    return list(found)


def loader_criteria(select: Any) -> list[LoaderCriteriaOption]:
    return [
        each for each in select._with_options if isinstance(each, LoaderCriteriaOption)
    ]


class _Intercepted(BaseException):
    """Not an ``Exception``, which a listener that runs the statement may catch."""


def as_listeners_leave(session: Session, select: Select[Any]) -> Select[Any]:
    """Return a statement as ``do_orm_execute`` listeners leave it. It doesn't run."""

    def intercept(state: Any) -> None:
        raise _Intercepted(state.statement)

    try:
        Session.execute(session, select, _add_event=intercept)
    except _Intercepted as e:
        select = e.args[0]

    return select


def compiled_cache(bind: Engine | Connection) -> Any:
    """Return the cache that statements are compiled into, or ``None`` if it is off."""
    options: Mapping[str, Any] = bind._execution_options
    return options.get("compiled_cache", bind.engine._compiled_cache)


def query_class(session: Session) -> Any:
    """Return the session's ``query_cls``."""
    return session._query_cls


def has_compile_listeners(query_class: Any) -> bool:
    """Return whether queries of this class have ``before_compile`` listeners."""
    return bool(_compile_listeners(query_class))


@lru_cache(maxsize=64)
def _compile_listeners(query_class: Any) -> Any:
    """Return a live view, which also shows listeners that are added later."""
    return query_class.dispatch._for_class(query_class).before_compile


@contextmanager
def listening(connection: Connection, name: str, listener: Any) -> Iterator[None]:
    """Listen to one connection's event during the block.

    In SQLAlchemy 2.0.23, ``event.listen`` refuses a connection of an engine that
    ``execution_options`` made, as for a tenant's schema.
    """
    key = _EventKey(connection, name, listener, connection)
    key.listen()

    try:
        yield
    finally:
        key.remove()


def is_flush_statement(connection: Connection, options: Mapping[str, Any]) -> bool:
    """Whether a flush emitted the statement, rather than one of the app's events."""
    own = connection.get_execution_options().get("compiled_cache")
    return options.get("compiled_cache") is not own


def type_variant(sql_type: Any, dialect: Dialect) -> Any:
    """Return the type that ``with_variant`` gave for a dialect, or the type itself."""
    return sql_type._variant_mapping.get(dialect.name, sql_type)


def correlated_locally(condition: Any) -> Any:
    """Return a condition whose subqueries correlate only to the SELECT that holds it.

    ``any()`` and ``has()`` correlate to every enclosing SELECT. So a rule that joins
    another table inside one would change its meaning under a query of that table.
    """
    return _CorrelatedLocally(condition, type_=condition.type)


class _CorrelatedLocally(UnaryExpression[bool]):
    inherit_cache = True

    def self_group(self, against: Any = None) -> Any:
        return self


@compiles(_CorrelatedLocally)
def _compile_correlated_locally(element: Any, compiler: Any, **options: Any) -> str:
    entry = compiler.stack[-1]
    compiler.stack.append({**entry, "correlate_froms": entry["asfrom_froms"]})

    try:
        return f"({compiler.process(element.element, **options)})"
    finally:
        compiler.stack.pop()


#: Execution options for a result that is read only by position. The ORM sets the same:
#: they skip mapping a statement's column objects onto those of its cached twin.
BY_POSITION = {"_result_disable_adapt_to_context": True}

#: The methods that a query class may override to filter rows as they are fetched.
QUERY_FETCH_METHODS = ("__iter__", "_iter", "all", "first")
