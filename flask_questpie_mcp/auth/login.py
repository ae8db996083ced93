"""Integration with Flask-Login, which is optional."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flask import Flask, current_app

from ..compat import set_login_user, unproxied


def manager_of(app: Flask) -> Any:
    """Return the app's ``LoginManager``, or ``None``."""
    return getattr(app, "login_manager", None)


def user_loader_of(app: Flask) -> Callable[[str], Any] | None:
    return getattr(manager_of(app), "user_callback", None)


def logged_in_user() -> Any:
    """Return the current request's logged-in user, or ``None``."""
    from flask_login import current_user

    user = unproxied(current_user)
    return user if user is not None and user.is_authenticated else None


def set_current_user(user: Any) -> None:
    """Make ``current_user`` this user, or anonymous, for the current request only."""
    if manager_of(current_app) is not None:
        set_login_user(as_login_user(user))


def as_login_user(user: Any) -> Any:
    """Return the user, or the anonymous one if it is not a Flask-Login user."""
    is_user = hasattr(user, "is_authenticated")
    return user if is_user else manager_of(current_app).anonymous_user()
