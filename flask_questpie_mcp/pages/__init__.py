"""The templates of sign-in's and approvals' pages, their stylesheet and translation.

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

from flask import Blueprint, Flask, Response, current_app, send_file
from markupsafe import Markup

from ..config import app_zone

_DOMAIN_KEY = "questpie_mcp.translations"


def init_pages(app: Flask) -> None:
    """Let an app find the templates, and their functions."""
    blueprint = Blueprint(
        "mcp_templates", __name__, template_folder="templates", cli_group=None
    )
    blueprint.add_app_template_global(_html, "mcp_")
    blueprint.add_app_template_global(_plural_html, "mcp_n")
    blueprint.add_app_template_global(format_time, "mcp_time")
    blueprint.add_app_template_global(_language, "mcp_language")
    app.register_blueprint(blueprint)


def stylesheet() -> Response:
    return send_file(Path(__file__).with_name("sign-in.css"), "text/css")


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
