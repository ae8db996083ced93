"""Let a route tool's request pass Flask-WTF's CSRF check, if the app uses it.

The MCP endpoint has already ruled out a forged request, by its content type and
origin. The view stays protected for every other request.
"""

from __future__ import annotations

import sys

from flask import current_app, request, session
from werkzeug.datastructures import ImmutableMultiDict

from ...auth.login import manager_of
from ...compat import mark_csrf_valid, pass_session_protection


def pass_csrf_check() -> None:
    if "flask_wtf" not in sys.modules:
        return

    # Flask-Login trusts an empty session, and the token must not change that.
    if not session and (manager := manager_of(current_app)) is not None:
        pass_session_protection(manager)

    # A token among the form's fields would fail a schema that rejects unknown ones.
    mark_csrf_valid()
    config = current_app.config

    if "csrf" not in current_app.extensions or not config.get("WTF_CSRF_ENABLED"):
        return

    from flask_wtf.csrf import generate_csrf

    request.environ["HTTP_REFERER"] = request.host_url

    if headers := config["WTF_CSRF_HEADERS"]:
        key = f"HTTP_{headers[0].upper().replace('-', '_')}"
        request.environ[key] = generate_csrf()
    else:
        token = (config["WTF_CSRF_FIELD_NAME"], generate_csrf())
        request.form = ImmutableMultiDict([*request.form.items(multi=True), token])
