"""Every use of another library's private API. Each has a test in test_compat.py."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from flask import g
from marshmallow import Schema, fields
from sqlalchemy import Engine
from sqlalchemy.orm import Session
from sqlalchemy.pool import QueuePool
from werkzeug.local import LocalProxy


def max_overflow(pool: QueuePool) -> int:
    """Return the pool's ``max_overflow``. Its public API has only the current use."""
    return pool._max_overflow


def open_lite_session() -> Session | None:
    """Return Flask-SQLAlchemy-Lite's default session, without opening one."""
    session: Session | None = g.get("_sqlalchemy_sessions", {}).get("default")
    return session


@contextmanager
def conditional_engine_events(enabled: Callable[[], bool]) -> Iterator[None]:
    """Add ``Engine`` listeners in the block that cost nothing unless ``enabled()``.

    One listener on the class sets a flag that makes every engine dispatch all of its
    events, for every statement. This replaces the flag with an object whose truth is
    ``enabled()``. Any other listener sets the real flag again, so it loses nothing,
    and ours must still expect to be called at any time.
    """
    had_listeners = getattr(Engine, "_has_events", True)
    yield

    if had_listeners is False:
        flag: Any = type("EventsEnabled", (), {"__bool__": staticmethod(enabled)})()
        Engine._has_events = flag


def set_login_user(user: object) -> None:
    """Set Flask-Login's ``current_user`` for the current request only.

    ``login_user`` would also write the session and send signals.
    """
    g._login_user = user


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


def schema_hooks(schema: Schema) -> set[str]:
    """Return the kinds of hook that a marshmallow schema has, such as ``pre_load``."""
    return {kind for kind, hooks in schema._hooks.items() if hooks}


def remove_hooks(schema: Schema, kind: str) -> None:
    """Turn off one kind of hook on this instance. Its class keeps them."""
    hooks = schema._hooks.copy()
    hooks[kind] = []
    schema._hooks = hooks


def validated_fields(schema: Schema) -> set[str]:
    """Return the fields that ``validates`` and ``validates_schema`` hooks receive."""
    if schema._hooks.get("validates_schema"):
        return set(schema.fields)

    return {
        name
        for _, _, options in schema._hooks.get("validates", ())
        for name in options.get("field_names") or [options["field_name"]]
    }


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
