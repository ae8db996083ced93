"""A page's forms are read as Chromium posts them."""

from urllib.parse import parse_qs

import pytest

from flask_questpie_mcp.routes.forms.pages import read_forms

URL = "http://127.0.0.1/notes/1"
FORM = "<form method=post id=f>"
#: Each is a page whose form has the id ``f``.
PAGES = [
    FORM + each
    for each in [
        "<input name=a value='&lt;&amp;&#233;&copy=1'><input name=b><input value=c>",
        "<INPUT NAME=a TYPE=Hidden VALUE=1 value=2><input type=odd name=a value=3>",
        "<input type=hidden name=a value=0><input type=checkbox name=a checked>",
        "<input type=checkbox name=a checked><input type=hidden name=a value=0>",
        "<input type=checkbox name=a><input type=checkbox name=b value='' checked>",
        "<input type=radio name=a value=1 checked><input type=radio name=a checked>",
        "<select name=a><option>S<option selected> L\n x&nbsp;</select>",
        "<select name=a><option selected>1<optgroup><option selected>2</select>",
        "<select name=a><option value=''>None<option>1</select>",
        "<select name=a><option selected disabled>Choose<option>1</select>",
        "<select name=a size=3><option>1</select><select name=b></select>",
        "<select name=a multiple><option selected>1<option>2<option selected disabled>3"
        "<optgroup disabled><option selected>4</optgroup><option selected>5</select>",
        "<textarea name=a>\n\n<b>x</b> &amp; <!-- y --></form></textarea>",
        "<textarea name=a>\r\nx\r\ny</textarea><input\r\nname=b value='</form>'>",
        "<input name=a value=1 disabled><input name=b value=2 readonly>",
        "<fieldset disabled><legend><input name=a></legend><legend><input name=b>"
        "</legend><fieldset><input name=c></fieldset></fieldset><input name=d>",
        "<input name=a form=other><input name=b form=''></form><input name=c form=f>",
        "<input name=a><form method=post><input name=b></form><input name=c>",
        "<div><input name=a></form><input name=b></div><input name=c>",
        "<template><input name=a></template><script>'<input name=b></form>'</script>"
        "<!-- </form><input name=c> --><input name=d>",
        "<input type=reset name=a><input type=button name=b><button name=c></button>",
        "<input type=date name=a value=None><input type=number name=b value=None>",
        "<input type=datetime-local name=a value='2025-03-01 09:30:00'>"
        "<input type=datetime-local name=b value='2025-03-01T09:30:05'>",
        "<input type=email name=a value=' a@b.c '><input type=password name=b value=p>",
    ]
] + [
    f"<input name=a form=f>{FORM}<input name=b></form>",
    f"<table>{FORM}<tr><td><input name=a></tr></form><tr><td><input name=b></table>",
    f"<div>{FORM}<input name=a></div><input name=b></form><input name=c>",
]


def test_untouched_form_is_read_as_chromium_posts_it(open_page):
    page = open_page()
    served = {}

    def answer(route):
        route.fulfill(body=served["html"], content_type="text/html; charset=utf-8")

    page.route("**/*", answer)

    for html in PAGES:
        served["html"] = html = f"<!doctype html>{html}"
        page.goto(URL)

        with page.expect_navigation(), page.expect_request(URL) as posted:
            page.evaluate("document.getElementById('f').submit()")

        # A browser rewrites every line break, which would change the stored text.
        body = (posted.value.post_data or "").replace("%0D%0A", "%0A")
        inputs = read_forms(html, URL, URL)[0].inputs
        read = {
            name: [text.replace("\r\n", "\n") for text in each.submitted()]
            for name, each in inputs.items()
            if each.submitted()
        }
        assert read == parse_qs(body, keep_blank_values=True), html


@pytest.mark.parametrize(
    ("head", "action", "is_target"),
    [
        ("", "", True),
        ("", "#top", True),
        ("", "../notes/1/?a=b", True),
        ("", "2", False),
        ("", "//example.test/notes/1", False),
        ("", "http://[", False),
        ("<base href=/other/>", "1", False),
        ("<base href=/other/>", "", True),
    ],
)
def test_action_is_resolved(head, action, is_target):
    form, _ = read_forms(f"{head}<form action='{action}'></form>", URL, URL)
    assert form.is_target is is_target
