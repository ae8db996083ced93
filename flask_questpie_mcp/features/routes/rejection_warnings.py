"""Log the likely cause when a view rejects a call without explaining why."""

from __future__ import annotations

from flask import current_app

from ...auth.login import manager_of
from ...context import Context
from ...errors import logger


def warn_of_login(name: str, ctx: Context) -> None:
    fix = (
        "Have '@mcp.before_route' log the caller in as the app does, such as by setting"
        " session['user_id'] or a header."
    )

    if ctx.principal is None:
        fix = "The caller is anonymous. Give the route access=authenticated."
    elif manager_of(current_app) is not None:
        fix += " Flask-Login doesn't need that, but a token's login is never fresh."

    _warn(name, "asked for a login", ctx, fix)


def warn_of_bare_400(name: str, ctx: Context, sent: str | None) -> None:
    """:param sent: The option that declares the request's content, if any does."""
    fix = {
        "body": "It got JSON. If it reads 'request.form', give 'form=', not 'body='.",
        "form": "It got a form. Check that 'form=' requires each field it reads.",
        None: "It got no body. Declare what it reads: 'form=', 'body=' or 'query='.",
    }[sent]
    _warn(name, "answered 400 with no JSON message", ctx, fix)


def warn_of_missing_form(name: str, ctx: Context) -> None:
    fix = (
        "Check that 'form=' and 'form_prefix=' are the view's. If another page has the"
        " form, give its endpoint as 'form_page='. If no page has, give prefill=False."
    )
    _warn(name, "answered GET without its form", ctx, fix)


def _warn(name: str, event: str, ctx: Context, fix: str) -> None:
    logger.warning(
        "The view of %r %s (correlation id %s). %s",
        name,
        event,
        ctx.correlation_id,
        fix,
    )
