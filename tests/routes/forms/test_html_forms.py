"""A view that reads ``request.form``, with a page that is written by hand."""

import pydantic
import pytest
from flask import flash, redirect, request, session
from marshmallow import fields

from flask_questpie_mcp import ConfigurationError

TITLE = "<input name=title value=old>"


def serve(site, html, on_post=None, **form):
    """Release a view of a page. By default it answers with what it was posted."""
    html = html if "<form" in html else f"<form method=post>{html}</form>"

    @site.app.route("/", methods=["GET", "POST"])
    @site.mcp.expose(access=True, method="POST", form=form)
    def view():
        if request.method == "GET":
            return html

        return on_post() if on_post else request.form.to_dict(flat=False)


TWIN = "<input type=hidden name=x value=0><input type=checkbox name=x value=1 checked>"
YES_NO = "<select name=x><option>yes<option selected>no</select>"
SIZES = "<select name=x><option value=1 selected>Small<option value=2>Large</select>"
BOXES = (
    "<input type=checkbox name=x value=1 checked><input type=checkbox name=x value=2>"
)


@pytest.mark.parametrize(
    ("field", "html", "given", "sent"),
    [
        (fields.Bool(), "<input type=checkbox name=x>", True, ["on"]),
        (fields.Bool(), "<input type=checkbox name=x value=y>", True, ["y"]),
        (fields.Bool(), "<input type=checkbox name=x checked>", False, None),
        (fields.Bool(), "<input type=checkbox name=x checked>", "no", None),
        (fields.Bool(), TWIN, True, ["0", "1"]),
        (fields.Bool(), TWIN, False, ["0"]),
        (fields.Bool(), YES_NO, True, ["yes"]),
        (fields.Bool(), "<button name=x value=1>Trash</button>", True, ["1"]),
        (fields.Int(), SIZES, 2, ["2"]),
        (fields.Str(), SIZES, "large", ["2"]),
        (fields.List(fields.Int()), BOXES, [2], ["2"]),
        (fields.List(fields.Int()), BOXES, [], None),
        (fields.List(fields.Str()), "<input name=x><input name=x>", ["a"], ["a"]),
        (fields.Float(), "<input type=number name=x>", 1e-7, ["0.0000001"]),
        (fields.Int(), "<input type=number name=x min=2 max=2>", 2, ["2"]),
        (fields.Int(), "<input type=number name=x min='' max=None>", 2, ["2"]),
        (fields.Str(), "<input name=x value=a minlength=2>", "", [""]),
        (
            fields.List(fields.Int()),
            "<input type=number name=x max=9><input type=number name=x max=1>",
            [9, 1],
            ["9", "1"],
        ),
        (
            fields.Time(),
            "<input type=time name=x min=22:00 max=06:00>",
            "1am",
            ["01:00"],
        ),
        (fields.Float(), "<input type=number name=x step=0.1>", 0.3, ["0.3"]),
        (fields.Float(), "<input type=number name=x step=any>", 0.3, ["0.3"]),
        (fields.Float(), "<input type=number name=x step=0>", 0.3, ["0.3"]),
        (fields.Int(), "<input type=number name=x min=1 step=2>", 3, ["3"]),
        (fields.Int(), "<input type=number name=x value=3 step=2>", 3, ["3"]),
        (fields.Str(), "<input type=email name=x>", " é@host ", ["é@host"]),
        (fields.Str(), "<input type=email name=x multiple>", "a@b, c@d", ["a@b, c@d"]),
        (fields.Str(), "<input type=url name=x>", "https://a.test", ["https://a.test"]),
        (fields.Str(), r"<input name=x pattern='\p{L}+'>", "é", ["é"]),
        (fields.Str(), "<input type=month name=x>", "2025-10", ["2025-10"]),
        (fields.Str(), "<input type=week name=x>", "2025-W09", ["2025-W09"]),
        (fields.Str(), "<input type=color name=x>", "#00ff7f", ["#00ff7f"]),
        (fields.Str(), "<input name=x pattern='['>", "a", ["a"]),
        (fields.Str(), "<input name=x pattern=a value=a>", "", [""]),
        (fields.Time(), "<input type=time name=x>", "09:30:00", ["09:30"]),
        (
            fields.DateTime(),
            "<input type=datetime-local name=x>",
            "2025-03-01 09:30:00",
            ["2025-03-01T09:30"],
        ),
    ],
)
def test_argument_is_sent_as_a_browser_sends_it(site, field, html, given, sent):
    serve(site, TITLE + html, title=fields.Str(), x=field)
    assert site.value(x=given) == {"title": ["old"]} | ({"x": sent} if sent else {})


@pytest.mark.parametrize(
    ("field", "true", "false"),
    [
        (fields.Bool(), {"x": "on"}, {}),
        (
            fields.Bool(truthy={True, "ja"}, falsy={False, "nee"}),
            {"x": "ja"},
            {"x": "nee"},
        ),
    ],
)
def test_boolean_without_a_page(site, field, true, false):
    site.route("/", "POST", form={"x": field})(lambda: request.form.to_dict())
    assert (site.value(x=True), site.value(x=False)) == (true, false)


@pytest.mark.parametrize(
    ("html", "given", "message"),
    [
        ("", "b", "x: This field can't be set here."),
        ("<input type=hidden name=x value=a>", "b", "x: This field can't be set"),
        ("<input name=x readonly>", "b", "x: This field can't be set"),
        ("<fieldset disabled><input name=x></fieldset>", "b", "x: This field can't"),
        ("<input name=x form=other>", "b", "x: This field can't be set"),
        ("<input name=x maxlength=2>", "abc", "x: Its length must be at most 2."),
        ("<input name=x minlength=2>", "a", "x: Its length must be at least 2."),
        ("<input name=x value=a required>", "", "x: This field is required."),
        ("<input name=x type=number min=1>", "-3", "x: Must be at least 1."),
        ("<input name=x type=range max=9>", "10", "x: Must be at most 9."),
        ("<input name=x type=date min=2025-03-02>", "2025/3/1", "x: Must be at least"),
        ("<input name=x type=time max=17:00>", "6 pm", "x: Must be at most 17:00."),
        ("<input name=x type=time min=22:00 max=06:00>", "12:00", "x: Must be from"),
        ("<input name=x type=number step=0.5>", "1.2", "x: Must be in steps of 0.5"),
        ("<input name=x type=range min=1 step=2 value=1>", "4", "x: Must be in steps"),
        ("<input name=x type=email>", "none", "x: Not a valid email address."),
        ("<input name=x type=email>", "a@b,c@d", "x: Not a valid email address."),
        ("<input name=x type=url>", "a.test", "x: Not a valid URL."),
        ("<input name=x type=month>", "March", "x: Not a valid month."),
        ("<input name=x type=week>", "2025-9", "x: Not a valid week."),
        ("<input name=x type=color>", "red", "x: Not a valid color."),
        ("<input name=x>", "a\nb", "x: Must be a single line."),
        ("<input name=x pattern=a|b>", "ab", "x: Must match the pattern a|b."),
        ("<input name=x pattern=(a+)+b>", "a" * 60, "x: Must match the pattern"),
        ("<input name=x type=date>", "soon", "x: Not a valid date."),
        ("<input name=x type=datetime-local>", "2025-03-01T09:30+01:00", "x: The form"),
        (SIZES, "3", "x: Not a valid choice. Choices: 1 (Small), 2 (Large)."),
        (SIZES.replace("value=2", "value=2 disabled"), "2", "x: Not a valid choice."),
        (SIZES.replace("selected", ""), None, "x: The form has no value to keep"),
        ("<select name=y><option>admin</select>", None, "y: The form has no value"),
    ],
)
def test_what_a_user_could_not_send_is_refused(site, html, given, message):
    serve(site, TITLE + html, pytest.fail, title=fields.Str(), x=fields.Str())
    code, text = site.error(title="new", x=given)
    assert (code, text[: len(message)]) == ("invalid_input", message)


FILE = fields.Raw(metadata={"type": "file"})


@pytest.mark.parametrize(
    ("field", "html"),
    [
        (fields.Str(), "<input name=x required>"),
        (fields.Str(), "<textarea name=x required></textarea>"),
        (fields.Str(), "<select name=x required><option value=''><option>a</select>"),
        (fields.Str(), "<input type=radio name=x value=a required>"),
        (fields.Bool(), "<input type=checkbox name=x required>"),
        (FILE, "<input type=file name=x required>"),
    ],
)
def test_empty_required_input_is_not_posted(site, field, html):
    """What the page requires and has no value for can't be left out."""
    serve(site, html, x=field)
    assert site.error() == ("invalid_input", "x: Missing data for required field.")


def test_required_input_that_needs_no_argument(site):
    """One that has a value keeps it, and one that is disabled is not sent."""
    html = "<input name=x value=a required><input name=y required disabled>"
    serve(site, html, x=fields.Str(), y=fields.Str())
    assert site.value() == {"x": ["a"]}


def test_file_input_that_is_not_declared_as_one(site):
    """The error says that the app's schema is at fault."""
    serve(site, "<input type=file name=x>", x=fields.Raw())
    assert "must declare it as a file in 'form='" in site.error(x="text")[1]


def test_required_field_may_keep_its_value(site):
    required = {"title": fields.Str(required=True), "due": fields.Date(required=True)}
    html = f"{TITLE}<input type=date name=due><input name=n value=1>"
    serve(site, html, n=fields.Int(), **required)
    assert "required" not in site.schema()
    assert site.error()[1] == "due: Missing data for required field."
    assert site.value(due="2025-03-01", clear=["n"]) == {
        "title": ["old"],
        "due": ["2025-03-01"],
        "n": [""],
    }


def test_any_kind_of_schema_describes_the_form(site):
    class Note(pydantic.BaseModel):
        title: str
        public: bool = False

    html = f"<form method=post>{TITLE}<input type=checkbox name=public></form>"
    site.app.get("/", endpoint="page")(lambda: html)
    site.route("/", "POST", form=Note)(lambda: request.form.to_dict())
    assert site.value(public=True) == {"title": "old", "public": "on"}


@pytest.mark.parametrize(
    ("html", "pressed"),
    [
        ("<button name=trash>Trash</button>", {}),
        ("<button name=trash></button><button name=save></button>", {"save": [""]}),
        ("<input type=submit name=submit value=Go>", {"submit": ["Go"]}),
        ("<button name=do value=drop><button name=do value=save>", {"do": ["save"]}),
        ("<button name=submit value=drop><button name=submit value=keep>", {}),
        ("<button>Save</button><input type=submit name=submit value=Drop>", {}),
        ("<input type=submit name=submit value=Go><button>", {"submit": ["Go"]}),
        ("<button name=save formaction=/drafts></button>", {}),
    ],
)
def test_default_button(site, html, pressed):
    serve(site, TITLE + html, title=fields.Str())
    assert site.value(title="new") == {"title": ["new"]} | pressed


def test_form_that_is_only_a_button(site):
    serve(site, "<input type=hidden name=id value=7><button name=revoke value=1>")
    assert site.value() == {"id": ["7"], "revoke": ["1"]}


def test_the_form_that_posts_to_the_route_is_chosen(site):
    html = """<form method=get><input name=title><input name=body></form>
        <form method=post action=/other><input name=title><input name=body></form>
        <form method=post><input name=title><input type=hidden name=drop></form>
        <form method=post action="?tab=1" id=edit><input name=title value=old></form>
        <textarea name=body form=edit>text</textarea>"""
    echo = lambda: request.values.to_dict()  # noqa: E731
    serve(site, html, echo, title=fields.Str(), body=fields.Str())
    assert site.value(title="new") == {"tab": "1", "title": "new", "body": "text"}


def test_hidden_input_tells_forms_apart(site):
    form = "<form method=post><input type=hidden name=status value={}></form>"
    serve(site, form.format("todo") + form.format("done"), status=fields.Str())
    assert site.value(status="done") == {"status": ["done"]}
    assert site.error(status="lost")[1] == "status: This field can't be set here."
    assert "several forms" in site.error()[1]


def test_page_at_another_url(site):
    html = "<form method=post action=../{0}><input name=a><input name=b value={0}>"
    site.app.get("/notes/<int:id>/edit", endpoint="edit")(lambda id: html.format(id))
    view = site.route(
        "/notes/<int:id>", "POST", form={"a": fields.Str()}, form_page="edit"
    )
    view(lambda id: request.form.to_dict())
    assert site.value(id=7, a="new") == {"a": "new", "b": "7"}


def test_page_with_a_variable_that_the_route_lacks(site):
    site.app.get("/<id>", endpoint="edit")(lambda id: "")
    site.route("/", "POST", form={}, form_page="edit")(lambda: "")

    with pytest.raises(ConfigurationError, match="'form_page' of 'view' must be"):
        site.mcp.test_client(site.app).list_tools()


def test_page_without_the_form(site):
    serve(site, "<form></form>Locked.", pytest.fail, title=fields.Str())
    assert (
        site.error(title="new")[1] == "The form is not available, so nothing was sent."
    )


@pytest.mark.parametrize("listing", ["<ul></ul>", {"notes": []}])
def test_list_at_the_url_of_a_view_that_adds_to_it(site, listing):
    site.app.get("/notes", endpoint="index")(lambda: listing)
    form = {"title": fields.Str(required=True), "body": fields.Str()}
    site.route("/notes", "POST", form=form)(lambda: request.form.to_dict())
    assert site.value(title="new") == {"title": "new"}
    assert site.error()[1] == "title: Missing data for required field."


def test_flash_and_redirect_are_the_result(site):
    serve(
        site, TITLE, lambda: flash("Saved old.") or redirect("/n"), title=fields.Str()
    )
    assert site.value(title="new") == {
        "redirect": "/n",
        "messages": [{"category": "message", "text": "Saved [...]."}],
        "stored": False,
    }


def test_reply_says_in_words_that_nothing_was_stored(site):
    """A refusal that is flashed with no category looks just like "Saved."."""
    serve(site, TITLE, lambda: flash("No.") or redirect("/n"), title=fields.Str())
    _, note = site.wire.call("view", {"title": "new"})["content"]
    assert note["text"].startswith("No write to the database was seen")


@pytest.mark.parametrize(
    ("field", "kind"),
    [
        (fields.Str(), "datetime-local"),
        (fields.DateTime(), "text"),
        (fields.NaiveDateTime(), "text"),
    ],
)
def test_time_that_the_clocks_skip_is_refused(make_site, field, kind):
    site = make_site(MCP_TIMEZONE="Europe/Rome")
    serve(site, f"<input name=x type={kind}>", x=field)
    message = "x: The clocks of Europe/Rome skip this time."
    assert site.error(x="2025-03-30T02:30") == ("invalid_input", message)
    assert site.value(x="2025-03-30T03:30") == {"x": ["2025-03-30T03:30"]}


def test_flashed_error_is_the_error(make_site, tmp_path, dispose_engines):
    from flask_sqlalchemy import SQLAlchemy

    site = make_site(SQLALCHEMY_DATABASE_URI=f"sqlite:///{tmp_path}/site.sqlite")
    SQLAlchemy(site.app)
    serve(site, TITLE, lambda: flash("Taken.", "error") or "Page", title=fields.Str())
    result = site.wire.call("view", {"title": "new"})
    assert result["content"][0]["text"] == "Taken."
    assert "mayHaveCommitted" not in result["_meta"]["questpie/error"]


def test_token_of_the_apps_own_and_an_empty_file(site):
    html = f"""<form method=post enctype=multipart/form-data>{TITLE}
        <input type=hidden name=token value=t><input type=file name=photo>"""

    @site.app.route("/", methods=["GET", "POST"])
    @site.mcp.expose(access=True, method="POST", form={"title": fields.Str()})
    def view():
        if request.method == "GET":
            session["token"] = "t"
            return html

        passes = session["token"] == request.form["token"]
        return {"passes": passes, "photo": request.files["photo"].filename}

    assert site.value(title="new") == {"passes": True, "photo": ""}
