"""Every use of another library's private API. Each has a test in test_compat.py."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from flask import g
from sqlalchemy import Engine
from sqlalchemy.orm import Session
from sqlalchemy.pool import QueuePool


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
