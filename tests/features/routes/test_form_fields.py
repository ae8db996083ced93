"""Each kind of WTForms field is described, prefilled and sent."""

import datetime as dt
import subprocess
import sys
from decimal import Decimal

import pytest
import wtforms as w
from flask import flash, g, redirect, request, session
from flask_wtf import FlaskForm
from markupsafe import Markup
from wtforms import validators as v

from flask_questpie_mcp import ConfigurationError
from flask_questpie_mcp.schema.portable_profile import portability_problems

from .forms_app import page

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
        (w.DecimalField(), "1e999999", "x: Not a valid number."),
        (w.BooleanField(), "maybe", "x: Not a valid boolean."),
        (w.StringField(), ["a"], "x: Not a valid string."),
        (w.DateField(), "01/02/2025", "x: Not a valid date. Write it as 2025-03-01."),
        (w.DateTimeLocalField(), "2025-03-01T14:30+02:00", "x: The form has no time"),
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
        (["login"], {}, ["login"]),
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
    ("options", "posted", "is_noted"),
    [
        ({}, "s", True),
        ({"default": "l"}, "l", False),
        ({"validators": [v.Optional()]}, None, False),
    ],
)
def test_omitted_drop_down(site, options, posted, is_noted):
    """The caller hasn't seen the form, so is told if the first choice would be sent."""
    accepted = serve(site, form_of(size=w.SelectField(choices=SIZES, **options)))
    site.value()
    assert accepted == [{"size": posted}]
    description = site.schema()["properties"]["size"]["description"]
    assert ("first choice" in description) is is_noted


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


def test_prefill_from_another_view_is_asked_for(site):
    form = form_of(x=w.StringField())
    site.app.get("/", endpoint="show")(lambda: page(form(x="shown")))
    accepted = serve(site, form, methods=["POST"], prefill=True)
    site.value()
    assert accepted == [{"x": "shown"}]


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
