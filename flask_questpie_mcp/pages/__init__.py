"""What every page for people shares: templates, the stylesheet and translation.

The pages use no JavaScript and no inline style, so they work under a strict CSP.

In an app with Flask-Babel, their text is looked up in the domain ``mcp`` of the app's
own translations, whose template is ``mcp.pot``. Templates call ``mcp_`` and ``mcp_n``,
since an app's layout around them has its own ``_``.
"""

from __future__ import annotations

from datetime import datetime
from gettext import NullTranslations
from importlib import import_module
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from flask import (
    Blueprint,
    Flask,
    Response,
    current_app,
    make_response,
    render_template,
    send_file,
)
from markupsafe import Markup

from ..auth.tenants import here
from ..config import app_zone
from ..server.endpoint import Endpoint

_TEMPLATES = "mcp_templates"
_DOMAIN_KEY = "questpie_mcp.translations"


def init_pages(app: Flask) -> None:
    """Let an app find the templates. Each feature that has a page calls this."""
    if _TEMPLATES not in app.blueprints:
        blueprint = Blueprint(
            _TEMPLATES, __name__, template_folder="templates", cli_group=None
        )
        blueprint.add_app_template_global(_html, "mcp_")
        blueprint.add_app_template_global(_plural_html, "mcp_n")
        blueprint.add_app_template_global(format_time, "mcp_time")
        blueprint.add_app_template_global(_language, "mcp_language")
        app.register_blueprint(blueprint)


def render(
    endpoint: Endpoint, template: str, status: int = 200, **context: Any
) -> Response:
    """Render ``mcp/<template>.html``. Its layout needs a ``stylesheet_url``."""
    defaults = {
        "app_name": endpoint.settings.name,
        "app_host": urlsplit(here(endpoint.settings).public_url or "").netloc,
    }
    html = render_template(f"mcp/{template}.html", **defaults | context)
    return make_response(html, status)


def stylesheet() -> Response:
    return send_file(Path(__file__).with_name("sign-in.css"), "text/css")


def protect(response: Response) -> Response:
    """Keep a page from frames, caches and other origins. The app's CSP applies too."""
    response.headers.add("Content-Security-Policy", "frame-ancestors 'none'")
    response.headers["X-Frame-Options"] = "DENY"
    response.headers["Cache-Control"] = "no-store"
    response.headers["Referrer-Policy"] = "same-origin"
    response.headers.remove("Access-Control-Allow-Origin")
    return response


def _(message: str, /, **values: Any) -> str:
    """Translate plain text, and fill in its ``%(name)s`` placeholders."""
    text: str = _translations().gettext(message)
    return text % values if values else text


def ngettext(singular: str, plural: str, num: int, /, **values: Any) -> str:
    text: str = _translations().ngettext(singular, plural, num)
    return text % {"num": num, **values}


def _html(message: str, /, **values: Any) -> Markup:
    """Translate markup. Its values are escaped."""
    text = Markup(_translations().gettext(message))
    return text % values if values else text


def _plural_html(singular: str, plural: str, num: int, /, **values: Any) -> Markup:
    text = _translations().ngettext(singular, plural, num)
    return Markup(text) % {"num": num, **values}


def format_time(time: datetime, part: Literal["date", "time", None] = None) -> str:
    """Format a time in Flask-Babel's locale and zone, or else in ``MCP_TIMEZONE``."""
    if babel := _babel():
        day = babel.format_date(time)
        clock = babel.format_datetime(time, "HH:mm z")
    else:
        time = time.astimezone(app_zone())
        day, clock = f"{time.day} {time:%b %Y}", f"{time:%H:%M %Z}"

    return str({"date": day, "time": clock, None: f"{day}, {clock}"}[part])


def _language() -> str:
    """Return the language that the text is in, which is English until translated."""
    is_translated = getattr(_translations(), "files", None)
    return str(_babel().get_locale()).replace("_", "-") if is_translated else "en"


def _translations() -> Any:
    if not (babel := _babel()):
        return NullTranslations()

    if _DOMAIN_KEY not in current_app.extensions:
        current_app.extensions[_DOMAIN_KEY] = babel.Domain(domain="mcp")

    return current_app.extensions[_DOMAIN_KEY].get_translations()


def _babel() -> Any:
    # Its forks, such as Flask-BabelEx, use the same key.
    extension = type(current_app.extensions.get("babel"))
    is_used = extension.__module__ == "flask_babel"
    return import_module("flask_babel") if is_used else None
