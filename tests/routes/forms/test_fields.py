"""Each kind of WTForms field is described, prefilled and sent."""

import datetime as dt
import subprocess
import sys
from decimal import Decimal
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest
import wtforms as w
from flask import flash, g, redirect, request, session
from flask_wtf import FlaskForm
from markupsafe import Markup
from wtforms import validators as v

from flask_questpie_mcp import ConfigurationError
from flask_questpie_mcp.schema.nodes import portability_problems

from .app import page

pytestmark = pytest.mark.filterwarnings("ignore:Passing SelectField choices")


def form_of(base=FlaskForm, /, **fields):
    return type("Form", (base,), fields)


def serve(site, form_class, build=None, methods=("GET", "POST"), **options):
    """Release a view of the form. Return the list of the data that it accepts."""
    accepted = []

    @site.app.route("/", methods=methods)
    @site.mcp.expose(access=True, method="POST", form=form_class, **options)
    def view():
        form = (build or form_class)()

        if request.method == "POST" and form.validate():
            accepted.append({k: v for k, v in form.data.items() if k != "csrf_token"})
            return redirect("/done")

        return page(form)

    return accepted


BOTH = pytest.mark.parametrize("methods", [["GET", "POST"], ["POST"]])
SIZES = [("s", "Small"), ("l", "Large")]


@BOTH
@pytest.mark.parametrize(
    ("field", "given", "data"),
    [
        (w.StringField(name="other"), "é&=\n", "é&=\n"),
        (w.PasswordField(), "pw", "pw"),
        (w.IntegerField(), "12", 12),
        (w.IntegerRangeField(), 3.0, 3),
        (w.FloatField(), 1e-7, 1e-7),
        (w.DecimalField(), "0.10", Decimal("0.1")),
        (w.BooleanField(default=True), False, False),
        (w.BooleanField(default=True), None, True),
        (w.DateField(format="%d.%m.%Y"), "2025-03-01", dt.date(2025, 3, 1)),
        (w.MonthField(), "2025-03", dt.date(2025, 3, 1)),
        (w.WeekField(), "2025-W09", dt.date(2025, 3, 3)),
        (w.TimeField(), "14:30", dt.time(14, 30)),
        (
            w.DateTimeLocalField(),
            "2025-03-01T14:30:05Z",
            dt.datetime(2025, 3, 1, 14, 30, 5),
        ),
        (w.RadioField(choices=SIZES), "l", "l"),
        (w.SelectField(choices=SIZES), "large", "l"),
        (w.SelectField(choices={"Group": SIZES}), "l", "l"),
        (w.SelectField(choices=lambda: [request.endpoint]), "view", "view"),
        (w.SelectField(choices=["1", "2"]), 2, "2"),
        (w.SelectMultipleField(choices=SIZES, default=["s"]), None, ["s"]),
        (w.SelectMultipleField(choices=[(1, "A"), (2, "B")], coerce=int), [2], [2]),
        (w.FieldList(w.IntegerField(), separator="_"), [3, "4"], [3, 4]),
        (w.FieldList(w.BooleanField()), [False, True], [False, True]),
        (w.FormField(form_of(w.Form, n=w.IntegerField())), '{"n": "1"}', {"n": 1}),
    ],
)
def test_field_is_sent(site, methods, field, given, data):
    accepted = serve(site, form_of(x=field), methods=methods)
    assert portability_problems(site.wire.tools()["view"]) == []
    assert site.value(x=given) == {"redirect": "/done", "messages": [], "stored": False}
    assert accepted == [{"x": data}]


@pytest.mark.parametrize(
    ("field", "given", "message"),
    [
        (w.IntegerField(), 1.5, "x: Not a valid integer."),
        (w.IntegerField(), True, "x: Not a valid integer."),
        (w.DecimalField(), "1e999999", "x: Number too large"),
        (w.BooleanField(), "maybe", "x: Not a valid boolean."),
        (w.StringField(), ["a"], "x: Not a valid string."),
        (w.DateField(), "01/02/2025", "x: Not a valid date. Write it as 2025-03-01."),
        (w.DateTimeLocalField(), "2025-03-01T14:30+02:00", "x: The form has no time"),
        (w.TimeField(), "19:17:13", "x: The form can't hold this exactly."),
        (w.DateField(format="%d.%m.%y"), "1950-03-01", "x: The form can't hold this"),
        (w.MonthField(), "2025-03-15", "x: Not a valid month."),
        (
            w.FieldList(w.StringField(), max_entries=1),
            ["a", "b"],
            "x: Must have at most",
        ),
        (w.FieldList(w.EmailField(validators=[v.URL()])), ["a"], "x.0: Invalid URL."),
        (
            w.SelectField(choices=SIZES),
            "m",
            "x: Not a valid choice. Choices: s (Small)",
        ),
        (
            w.StringField(validators=[v.Length(2, message=Markup("<b>No</b>"))]),
            "a",
            "x: No",
        ),
    ],
)
def test_bad_value(site, field, given, message):
    accepted = serve(site, form_of(x=field))
    code, text = site.error(x=given)
    assert (code, text[: len(message)], accepted) == ("invalid_input", message, [])


@pytest.mark.parametrize(
    ("field", "node"),
    [
        (
            w.StringField("Name", description="In full"),
            {"description": "Name. In full."},
        ),
        (w.StringField(validators=[v.Length(2, 5)]), {"minLength": 2, "maxLength": 5}),
        (w.StringField(validators=[v.Regexp("a|b")]), {"pattern": "^(?:a|b)"}),
        (
            w.StringField(validators=[v.Regexp(r"a\-{,3}")]),
            {"description": r"Matches Python's re.compile('a\\-{,3}')."},
        ),
        (
            w.FloatField(validators=[v.NumberRange(0, float("inf"))]),
            {"type": "number", "minimum": 0},
        ),
        (w.StringField(validators=[v.URL()]), {"format": "uri"}),
        (w.StringField(validators=[v.UUID()]), {"format": "uuid"}),
        (w.StringField(validators=[v.IPAddress()]), {"format": "ipv4"}),
        (w.StringField(validators=[v.AnyOf(["a"])]), {"enum": ["a"]}),
        (
            w.StringField(validators=[v.NoneOf(["a"])]),
            {"description": "Not one of: a."},
        ),
        (w.StringField(validators=[v.EqualTo("y")]), {"description": "Must equal y."}),
        (
            w.DecimalField(validators=[v.NumberRange(Decimal("0.5"), 9)]),
            {"type": "number", "minimum": 0.5, "maximum": 9},
        ),
        (
            w.SelectField(choices=[("", "Choose"), *SIZES]),
            {"enum": ["s", "l"], "description": "s: Small; l: Large."},
        ),
    ],
)
def test_description(site, field, node):
    serve(site, form_of(x=field))
    assert site.schema()["properties"]["x"] == {"type": "string"} | node


def test_locale_of_a_decimal(site):
    meta = type("Meta", (), {"locales": ["de"]})
    form = form_of(Meta=meta, x=w.DecimalField(use_locale=True, default=Decimal("2.5")))
    accepted = serve(site, form)
    site.value(x=1.5), site.value()
    assert accepted == [{"x": Decimal("1.5")}, {"x": Decimal("2.5")}]


def test_fields_that_are_not_arguments(site):
    """Their values are posted as a browser would post them."""
    form = form_of(
        hidden=w.HiddenField(default="h"),
        widget=w.IntegerField(widget=w.widgets.HiddenInput(), default=1),
        fixed=w.StringField(default="f", validators=[v.ReadOnly()]),
        attribute=w.StringField(default="a", render_kw={"readonly": ""}),
        disabled=w.StringField(default="d", render_kw={"disabled": True}),
        enabled=w.StringField(default="e", render_kw={"disabled": False}),
        secret=w.PasswordField(default="pw"),
    )
    sent = []
    site.app.after_request(lambda r: sent.append(request.form.to_dict()) or r)
    serve(site, form)
    assert list(site.schema()["properties"]) == ["enabled", "secret"]
    site.value()
    assert sent[-2] == dict(
        hidden="h", widget="1", fixed="f", attribute="a", enabled="e", secret=""
    )


def test_field_that_the_view_locks_or_removes(site):
    form_class = form_of(a=w.StringField(), b=w.BooleanField())

    def build():
        form = form_class()
        form.a.render_kw = {"readonly": True}
        del form.b
        return form

    accepted = serve(site, form_class, build)
    assert site.error(a="x", b=True)[1] == (
        "a: This field can't be set here.\nb: This field can't be set here."
    )
    assert accepted == []


@pytest.mark.parametrize(
    ("buttons", "given", "pressed"),
    [
        (["submit"], {}, ["submit"]),
        (["trash"], {}, []),
        (["trash"], {"trash": True}, ["trash"]),
        (["delete"], {}, []),
        (["delete", "save"], {}, ["save"]),
        (["delete", "save"], {"delete": True}, ["delete"]),
        (["publish", "preview"], {}, []),
    ],
)
def test_buttons(site, buttons, given, pressed):
    fields = {name: w.SubmitField(default=True) for name in buttons}
    accepted = serve(site, form_of(x=w.StringField(), **fields))
    site.value(**given)
    assert [name for name in buttons if accepted[0][name]] == pressed


@pytest.mark.parametrize("given", [{}, {"save": True}, {"submit": True}])
def test_neither_of_two_saving_buttons_is_assumed(site, given):
    form = form_of(submit=w.SubmitField("Publish"), save=w.SubmitField("Keep draft"))
    accepted = serve(site, form)
    site.value(**given)
    assert accepted == [{"submit": False, "save": False} | given]


def test_button_that_is_the_only_control_is_pressed(site):
    accepted = serve(site, form_of(id=w.HiddenField(), revoke=w.SubmitField()))
    site.value()
    assert accepted[0]["revoke"] is True


def test_entries_are_laid_over_those_shown(site):
    line = form_of(w.Form, id=w.HiddenField(), n=w.IntegerField(), ok=w.BooleanField())
    form = form_of(lines=w.FieldList(w.FormField(line)))
    lines = [{"id": "a", "n": 1, "ok": True}, {"id": "b", "n": 2, "ok": False}]
    accepted = serve(site, form, lambda: form(data={"lines": lines}))
    site.value(), site.value(lines=[{"n": 5}]), site.value(lines=[{}, {}, {"n": 3}])
    assert [each["lines"] for each in accepted] == [
        lines,
        [{"id": "a", "n": 5, "ok": True}],
        [*lines, {"id": None, "n": 3, "ok": False}],
    ]
    assert site.error(lines=[{"id": "z"}])[1] == "lines.0.id: Unknown field."


def test_unticked_entries_stay_in_their_list(site):
    form = form_of(days=w.FieldList(w.BooleanField()))
    accepted = serve(site, form, lambda: form(days=[False, True, False]))
    site.value()
    assert accepted == [{"days": [False, True, False]}]


@pytest.mark.parametrize(
    ("options", "posted"),
    [
        ({"choices": [("", "None"), *SIZES]}, ""),
        ({"default": "l"}, "l"),
        ({"validators": [v.Optional()]}, None),
    ],
)
def test_omitted_drop_down(site, options, posted):
    field = w.SelectField(**{"choices": SIZES} | options)
    accepted = serve(site, form_of(size=field))
    site.value()
    assert accepted == [{"size": posted}]


def test_first_choice_is_not_made_for_the_caller(site):
    accepted = serve(site, form_of(role=w.SelectField(choices=["admin", "user"])))
    assert site.error()[1] == "role: Not a valid choice. Choices: admin, user."
    assert accepted == []


@pytest.mark.parametrize("checked", [True, False])
def test_retired_value_of_a_multiple_choice_is_not_dropped(site, checked):
    form = form_of(x=w.SelectMultipleField(choices=SIZES, validate_choice=checked))
    accepted = serve(site, form, lambda: form(x=["gone", "s"]))
    assert site.wire.call("view", {}).get("isError", False) is checked
    assert accepted == ([] if checked else [{"x": ["gone", "s"]}])


def filled_on_get(form_class, **stored):
    """Build the form as a view does that gives it the stored values only to show."""

    def build():
        form = form_class()

        for key, value in stored.items() if request.method == "GET" else ():
            form[key].data = value

        return form

    return build


GERMAN = type("Meta", (), {"locales": ["de"]})


@pytest.mark.parametrize("on_get", [True, False])
@pytest.mark.parametrize(
    ("field", "stored"),
    [
        (w.PasswordField(widget=w.widgets.PasswordInput(hide_value=False)), "key"),
        (w.DecimalField(use_locale=True), Decimal("1234.5678")),
        (w.TimeField(), dt.time(19, 17, 13, 5)),
        (w.DateTimeLocalField(), dt.datetime(2025, 3, 1, 19, 17, 13, 5)),
        (w.MonthField(), dt.date(2025, 3, 15)),
        (w.TextAreaField(), "\na\r\nb\n"),
        (w.SelectMultipleField(choices=SIZES), ["l", "s"]),
        (w.BooleanField(render_kw={"disabled": True}), True),
        (w.IntegerField(render_kw={"disabled": True}), 3),
    ],
)
def test_untouched_field_keeps_its_exact_value(site, field, stored, on_get):
    form = form_of(Meta=GERMAN, title=w.StringField(), x=field)
    build = filled_on_get(form, x=stored) if on_get else lambda: form(x=stored)
    accepted = serve(site, form, build)
    site.value(title="new")
    assert accepted == [{"title": "new", "x": stored}]


def test_populate_obj_leaves_what_a_post_cannot_carry(site):
    form_class = form_of(
        title=w.StringField(),
        text=w.StringField(),
        box=w.BooleanField(),
        key=w.PasswordField(),
        day=w.DateField(),
        hours=w.IntegerField(),
        scans=w.MultipleFileField(),
    )
    stored = dict(text=None, box=None, key="k", day=dt.datetime(2025, 3, 1, 9))
    stored |= dict(hours=Decimal("1.5"), scans=["a.png"])
    note = SimpleNamespace(title="old", **stored)

    @site.app.route("/", methods=["GET", "POST"])
    @site.mcp.expose(access=True, method="POST", form=form_class)
    def view():
        if (form := form_class(obj=note)).validate_on_submit():
            assert (form.text.data, form.key.data) == ("", "")
            form.populate_obj(note)

        return page(form)

    site.value(title="new")
    assert vars(note) == {"title": "new", **stored}


def serve_page(site, form_class, html, **stored):
    """Release a view with its own HTML. It answers a post with the form's data."""

    @site.app.route("/", methods=["GET", "POST"])
    @site.mcp.expose(access=True, method="POST", form=form_class)
    def view():
        form = form_class(data=stored, meta={"csrf": False})
        return form.data if form.validate_on_submit() else html


@pytest.mark.parametrize(
    ("field", "html", "stored", "kept"),
    [
        (
            w.SelectField(choices=["S", "L"]),
            "<select name=x><option>S<option selected> L </select>",
            {},
            "L",
        ),
        (w.TextAreaField(), "<textarea name=x><b>a</b></textarea>", {}, "<b>a</b>"),
        (w.TextAreaField(), "<textarea name=x>&lt;</textarea>", {"x": "&lt;"}, "&lt;"),
        (w.FloatField(), "<input name=x value=1.23>", {"x": 1.2345}, 1.2345),
        (w.StringField(), "<input name=x value=local>", {"x": "utc"}, "local"),
        (w.BooleanField(default=True), "<input name=x type=checkbox>", {}, False),
        (w.BooleanField(), "", {"x": True}, True),
    ],
)
def test_page_written_by_hand_keeps_its_value(site, field, html, stored, kept):
    form = form_of(title=w.StringField(), x=field)
    html = f"<form method=post><input name=title>{html}</form>"
    serve_page(site, form, html, **stored)
    assert site.value(title="new") == {"title": "new", "x": kept}


@pytest.mark.parametrize(
    "html",
    [
        "",
        "<input type=hidden name=plan value=free>",
        "<select name=plan><option selected>free<option disabled>pro</select>",
        "<select name=plan><option selected>free</select>",
        "<input type=radio name=plan value=free checked>"
        "<input type=radio name=plan value=pro disabled>",
    ],
)
@pytest.mark.parametrize("title", ["<input name=title>", ""])
def test_what_the_page_does_not_offer_is_refused(site, html, title):
    form = form_of(title=w.StringField(), plan=w.SelectField(choices=["free", "pro"]))
    serve_page(site, form, f"<form method=post>{title}{html}</form>", plan="free")
    code, text = site.error(plan="pro")
    assert (code, text[:5]) == ("invalid_input", "plan:")


@pytest.mark.parametrize(
    ("field", "limit", "fits", "given", "message"),
    [
        (w.IntegerField(), "type=number max=5", 5, 6, "x: Must be at most 5."),
        (w.StringField(), "pattern=a+", "aa", "b", "x: Must match the pattern a+."),
        (
            w.IntegerField(validators=[v.NumberRange(0, message="Its own words.")]),
            "type=number min=0",
            0,
            -1,
            "x: Its own words.",
        ),
    ],
)
def test_limit_in_the_template_is_enforced(site, field, limit, fits, given, message):
    serve_page(site, form_of(x=field), f"<form method=post><input name=x {limit}>")
    assert site.value(x=fits) == {"x": fits}
    assert site.error(x=given) == ("invalid_input", message)


@pytest.mark.interop  # Python 3.10 gets an older WTForms.
@BOTH
@pytest.mark.parametrize("is_callable", [True, False])
@pytest.mark.parametrize("given", ["2025-03-01T12:00:00Z", "2025-10-26T01:30:00Z"])
def test_field_with_a_zone_gets_the_same_instant(site, methods, is_callable, given):
    if not hasattr(w.DateTimeLocalField, "_resolve_tz"):
        pytest.skip("Needs WTForms 3.3.")

    berlin = ZoneInfo("Europe/Berlin")
    site.app.before_request(lambda: setattr(g, "zone", berlin))
    field = w.DateTimeLocalField(tz=(lambda: g.zone) if is_callable else berlin)
    accepted = serve(site, form_of(x=field), methods=methods)
    site.value(x=given)
    assert accepted[0]["x"].tzinfo is berlin
    assert f"{accepted[0]['x'].astimezone(dt.timezone.utc):%FT%TZ}" == given
    assert "skip or repeat this time" in site.error(x="2025-03-30T02:30")[1]


@BOTH
@pytest.mark.parametrize(
    ("field", "given", "message"),
    [
        (w.DateTimeLocalField(), "2024-09-08T00:30", "skip this time"),
        (w.DateTimeLocalField(format="%Y%m%d %H%M%z"), "2024-09-08T00:30", "an offset"),
        (w.DateTimeLocalField(format="%Y%m%d %H%M%z"), "2024-04-06T23:30", "an offset"),
        (w.DateTimeLocalField(), "2024-04-06T23:30", None),
        (w.DateField(), "2024-09-08", None),
    ],
)
def test_time_that_the_clocks_change_over(make_site, methods, field, given, message):
    """What names no moment, or two, is refused. A day without a midnight is not."""
    site = make_site(MCP_TIMEZONE="America/Santiago")
    accepted = serve(site, form_of(x=field), methods=methods)

    if message is None:
        site.value(x=given)
        assert accepted[0]["x"].isoformat().startswith(given)
    else:
        assert (message in site.error(x=given)[1], accepted) == (True, [])


def test_stored_value_that_is_no_longer_a_choice(site):
    """It is not silently replaced with the first choice."""
    form = form_of(size=w.SelectField(choices=SIZES))
    serve(site, form, lambda: form(size="gone"))
    assert site.error()[1].startswith("size: Not a valid choice.")


@pytest.mark.parametrize(
    ("location", "shown"), [("/a/b", "[...]"), ("/?next=/a/b#c", "/?next=[...]#c")]
)
def test_redirect_does_not_quote_a_prefilled_url(site, location, shown):
    form_class = form_of(to=w.HiddenField(default="/a/b"))

    @site.app.route("/", methods=["GET", "POST"])
    @site.mcp.expose(access=True, method="POST", form=form_class)
    def view():
        return page(form_class()) if request.method == "GET" else redirect(location)

    assert site.value()["redirect"] == shown


def test_unavailable_form_does_not_quote_a_prefilled_value(site):
    form_class = form_of(a=w.StringField(default="hush"))

    @site.app.route("/", methods=["GET", "POST"])
    @site.mcp.expose(access=True, method="POST", form=form_class)
    def view():
        flash(f"{form_class().a.data} is locked.")
        return redirect("/done")

    assert site.error()[1].endswith("nothing was sent. [...] is locked.")


def test_error_does_not_quote_a_prefilled_value(site):
    def reject(form, field):
        raise v.ValidationError(f"{field.data} and {form.b.data} differ.")

    fields = {"a": w.StringField(default="hush", validators=[reject])}
    serve(site, form_of(**fields, b=w.StringField()))
    assert site.error(b="mine")[1] == "a: [...] and mine differ."


@BOTH
@pytest.mark.parametrize("base", [FlaskForm, w.Form])
def test_prefix_is_found(site, methods, base):
    form = form_of(base, x=w.StringField())
    args = lambda: [request.form] if base is w.Form else []  # noqa: E731
    accepted = serve(site, form, lambda: form(*args(), prefix="p"), methods)
    site.value(x="a")
    assert accepted == [{"x": "a"}]


@BOTH
def test_several_prefixes_need_a_choice(make_site, methods, caplog):
    form = form_of(x=w.StringField())
    build = lambda: [form(prefix="a"), form(prefix="b")][1]  # noqa: E731
    accepted = serve(site := make_site(), form, build, methods)
    assert (site.error(x="a")[0], accepted) == ("internal", [])
    assert "form_prefix=" in caplog.text

    accepted = serve(site := make_site(), form, build, methods, form_prefix="b")
    site.value(x="a")
    assert accepted == [{"x": "a"}]


def test_session_carries_over_to_the_post(site):
    form = form_of(nonce=w.HiddenField(default="n"))

    def build():
        flash(session.get("nonce", "none"))
        session["nonce"] = "set"
        return form()

    serve(site, form, build)
    assert site.value()["messages"] == [{"category": "message", "text": "set"}]


def test_disabled_fieldset_locks_its_inputs(site):
    form = form_of(role=w.StringField(), name=w.StringField())
    html = """<form><fieldset disabled><fieldset></fieldset><input name=role value=user>
        </fieldset><fieldset><input name=name></fieldset></form>"""

    @site.app.route("/", methods=["GET", "POST"])
    @site.mcp.expose(access=True, method="POST", form=form)
    def view():
        return dict(request.form) if form().validate_on_submit() else html

    assert site.error(role="admin")[1] == "role: This field can't be set here."
    assert site.value(name="Ann") == {"name": "Ann"}


def test_values_that_the_template_wrote(site):
    """The view never fills the form, so only the page knows the stored values."""
    form = form_of(
        q=w.StringField(),
        body=w.TextAreaField(),
        on=w.BooleanField(),
        size=w.SelectField(choices=SIZES),
        role=w.StringField(),
        secret=w.PasswordField(),
    )
    html = """<form><input name=q value=search></form><form>
        <input name=q value="a &amp; b"><textarea name=body>\n&lt;b&gt;\n</textarea>
        <input type=checkbox name=on checked><input name=role value=user readonly>
        <select name=size><option value=s><option value=l selected></select>
        <input name=secret value=pw><input type=hidden name=next value=/n></form>"""

    @site.app.route("/", methods=["GET", "POST"])
    @site.mcp.expose(access=True, method="POST", form=form)
    def view():
        return dict(request.form) if form().validate_on_submit() else html

    assert site.value() == dict(
        q="a & b", body="<b>\n", on="on", size="l", role="user", secret="", next="/n"
    )
    assert site.error(role="admin")[1] == "role: This field can't be set here."


@pytest.mark.parametrize(
    ("language", "node"),
    [
        (lambda: session.get("language", "en"), {"description": "In en."}),
        (lambda: g.user.language, {}),
    ],
)
def test_label_that_is_translated(site, language, node):
    label = type("Lazy", (), {"__str__": lambda self: f"In {language()}"})()
    serve(site, form_of(x=w.StringField(label)))
    assert site.schema()["properties"]["x"] == {"type": "string"} | node


def test_redirect_to_authenticate(site):
    site.route("/", "POST", form=FlaskForm)(lambda: redirect("/authenticate?next=/"))
    assert site.error()[0] == "access_denied"


def test_prefill_from_another_view_of_the_url(site):
    form = form_of(x=w.StringField(), on=w.BooleanField())
    site.app.get("/", endpoint="show")(lambda: page(form(x="shown", on=True)))
    accepted = serve(site, form, methods=["POST"])
    site.value()
    assert accepted == [{"x": "shown", "on": True}]


@pytest.mark.parametrize("has_page", [True, False])
def test_without_a_form_to_read_the_views_own_values_are_kept(site, has_page):
    line = form_of(w.Form, n=w.IntegerField(), ok=w.BooleanField())
    form = form_of(
        on=w.BooleanField(), tags=w.FieldList(w.StringField()), line=w.FormField(line)
    )
    stored = {"on": True, "tags": ["a"], "line": {"n": 1, "ok": True}}

    if has_page:
        site.app.get("/<id>", endpoint="show")(lambda id: "A note")

    view = site.route("/<id>", "POST", form=form)
    view(lambda id: form(data=stored, meta={"csrf": False}).data)
    assert site.value(id="1", line={"n": 2}) == stored | {"line": {"n": 2, "ok": True}}


def test_record_is_not_posted_with_values_that_nothing_shows(site, caplog):
    form = form_of(x=w.StringField(), on=w.BooleanField())
    site.app.get("/<id>", endpoint="show")(lambda id: "A note")
    site.route("/<id>", "POST", form=form)(lambda id: {"on": form().on.data})
    assert site.error(id="1", x="a")[1].endswith("nothing was sent.")
    assert "form_page=" in caplog.text
    assert site.value(id="1", x="a", on=True) == {"on": True}


def test_list_page_with_an_instance_for_each_row(site):
    form = form_of(a=w.StringField(), b=w.StringField())
    rows = {1: {"a": "one"}, 2: {"a": "two", "b": "of two"}}

    @site.app.get("/")
    def index():
        forms = {id: form(data=row) for id, row in rows.items()}
        return "".join(
            f"<form method=post action=/{id}>{each.a()}{each.b()}</form>"
            for id, each in forms.items()
        )

    view = site.route("/<int:id>", "POST", form=form, form_page="index")
    view(lambda id: form(meta={"csrf": False}).data)
    assert site.value(id=1) == {"a": "one", "b": ""}


def test_new_record_takes_no_values_from_a_listed_one(site):
    form = form_of(a=w.StringField(), b=w.StringField())
    row = lambda each: f"<form method=post action=/1>{each.a}{each.b}</form>"  # noqa: E731
    site.app.get("/", endpoint="index")(lambda: row(form(a="one", b="of one")))
    accepted = serve(site, form, methods=["POST"])
    site.value(a="new")
    assert accepted == [{"a": "new", "b": None}]


def test_get_form_is_the_query_string(site):
    form = form_of(w.Form, day=w.DateField(format="%d/%m/%Y"))
    site.route("/", form=form)(lambda: dict(request.args))
    assert site.value(day="2025-03-01") == {"day": "01/03/2025"}


def test_field_that_shares_a_name_with_the_path(site):
    form = form_of(name=w.StringField(validators=[v.Length(3)]))
    site.route("/<name>", "POST", form=form)(lambda name: str(form().validate()))
    assert site.error(name="a", body={"name": "b"})[1].startswith("body.name: Field")


def test_field_that_cannot_be_described(site):
    class TagsField(w.Field):
        widget = w.widgets.TextInput()

        def _value(self):
            return ""

    form = form_of(tags=w.FieldList(TagsField()))

    with pytest.raises(ConfigurationError, match="'tags'.*TagsField.json_schema"):
        site.mcp.expose_endpoint("view", access=True, form=form)

    TagsField.json_schema = {"type": "string", "description": "With commas."}
    accepted = serve(site, form)
    assert site.schema()["properties"]["tags"]["items"] == TagsField.json_schema
    site.value(tags=["a,b"])
    assert accepted == [{"tags": ["a,b"]}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"body": FlaskForm}, "as 'form='"),
        ({"query": FlaskForm}, "as 'form='"),
        ({"prefill": True}, "need a WTForms class"),
        ({"form": FlaskForm, "prefill": "no"}, "True or False"),
        ({"result": "files"}, "a function, or 'file'"),
    ],
)
def test_wrong_option(site, options, message):
    with pytest.raises(ConfigurationError, match=message):
        site.mcp.expose_endpoint("view", access=True, **options)


def test_flashes_in_any_route(site):
    view = site.route("/", "POST", result=lambda response: response.flashes)
    view(lambda: flash(Markup("<b>No</b> &amp; no"), "error") or redirect("/"))
    assert site.value() == {"value": [["error", "No & no"]]}


def test_wtforms_is_not_imported_by_other_apps():
    code = (
        "import sys, flask, flask_questpie_mcp as q;"
        "app = flask.Flask('a'); app.config['MCP_ROUTES'] = ['v'];"
        "mcp = q.QuestpieMCP(app); app.get('/', endpoint='v')(lambda: {});"
        "mcp.expose_endpoint('v', 'v', access=True);"
        "assert not mcp.test_client(app, q.Principal('a')).call_tool('v').is_error;"
        "assert 'wtforms' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
