"""The pages in the language of an app that has Flask-Babel."""

import re
from html import unescape

import pytest
from babel.messages.mofile import write_mo
from babel.messages.pofile import read_po
from flask import request
from flask_babel import Babel, lazy_gettext

from .flows import Browser, Client
from .messages import TEMPLATE, extract
from .site import READ, create_site

pytestmark = pytest.mark.usefixtures("dispose_engines")


def test_template_is_current():
    assert TEMPLATE.read_bytes() == extract(), "Run: python -m tests.signin.messages"


def test_all_text_is_translated(tmp_path):
    """The translation here puts each message of the shipped template in brackets."""
    with TEMPLATE.open("rb") as file:
        catalog = read_po(file, locale="es")

    for each in catalog:
        if each.pluralizable:
            each.string = (f"«{each.id[1]}»",) * catalog.num_plurals
        elif each.id:
            each.string = f"«{each.id}»"

    catalog.add("Have a look", "«Echar un vistazo»")
    (folder := tmp_path / "es" / "LC_MESSAGES").mkdir(parents=True)

    for domain in ("mcp", "messages"):
        with (folder / f"{domain}.mo").open("wb") as file:
            write_mo(file, catalog)

    app = create_site(
        MCP_AUDIT=True,
        MCP_SCOPE_DESCRIPTIONS={READ: lazy_gettext("Have a look")},
        BABEL_TRANSLATION_DIRECTORIES=str(tmp_path),
        BABEL_DEFAULT_TIMEZONE="Europe/Madrid",
    )
    Babel(app, locale_selector=lambda: request.cookies.get("language", "es"))
    client, ann = Client(app), Browser(app).log_in()
    client.register()
    client.call(client.connect(ann), "notes_create", {"data": {}})
    (id,) = ann.connections().connection_ids
    shown = [
        ann.get(client.url()).text,
        ann.get(f"/mcp/connections?connection={id}").text,
        ann.submit(name="", days=0).text,
        ann.submit(revoke=id, csrf_token="old").text,
    ]
    assert "Echar un vistazo" in shown[0]
    assert all('<html lang="es">' in each for each in shown)

    text = re.sub(
        r"<(code|time)\b.*?</\1>|<h3 class.*?</h3>|<[^>]*>", " ", "".join(shown)
    )
    text = re.sub(r"«[^«»]*(«[^«»]*»[^«»]*)*»", " ", unescape(text))
    names = (
        "Notes notes Desk client example Claude ChatGPT Code Codex Cursor VS Gemini CLI"
    )
    assert set(re.findall(r"[A-Za-z]{2,}", text)) <= set(names.split())

    ann.http.set_cookie("language", "fr", domain="notes.example")
    html = ann.get(client.url()).text
    assert '<html lang="en">' in html and "Have a look" in html and "«" not in html
