"""Lets a route's request past Flask-WTF, which an app may or may not use.

A CSRF token proves that a browser's request came from the app's own page. The MCP
endpoint has its own proof, by the content type and the origin, so this request can be
given one. The view stays guarded for everyone else.
"""

from __future__ import annotations

import sys

from flask import current_app, g, request
from werkzeug.datastructures import ImmutableMultiDict


def vouch_for_request() -> None:
    if "flask_wtf" not in sys.modules:
        return

    # 'FlaskForm' reads this flag. A token among the fields would upset a strict schema.
    g.csrf_valid = True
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
