"""A call changes exactly the fields that it names, or changes nothing and says why."""

import datetime as dt
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from types import SimpleNamespace
from typing import Any

import pytest
import wtforms as w
from flask import redirect, request
from flask_wtf import FlaskForm
from hypothesis import given, settings
from hypothesis import strategies as st
from markupsafe import escape
from marshmallow import fields
from wtforms.validators import Optional

from tests.routes.conftest import Routed

CHOICES = ["admin", "a & b", "user"]
WORDS = ["a", " ", "é", "<b>", "&amp;", '"', "</form>", "</textarea>", "None"]


def texts(*more):
    return st.lists(st.sampled_from([*WORDS, *more]), min_size=1, max_size=4).map(
        "".join
    )


def typed(kind):
    return lambda name, value: (
        f'<input type={kind} name={name} value="{escape(value)}">'
    )


def checkbox(name, value):
    box = f"<input type=checkbox name={name} value=1 {'checked' * value}>"
    return f"{box}<input type=hidden name={name} value=0>"


def select(name, value, attribute=""):
    chosen = value if isinstance(value, list) else [value]
    options = (f"<option {'selected' * (c in chosen)}>{escape(c)}" for c in CHOICES)
    return f"<select name={name} {attribute}>{''.join(options)}</select>"


def last(parse):
    return lambda posted: parse(posted[-1]) if posted[-1] else None


@dataclass
class Kind:
    values: st.SearchStrategy
    field: Callable[[], Any]
    schema: Callable[[], Any]
    #: How a template writes it by hand, and how a view reads what was posted.
    html: Callable[[str, Any], str]
    read: Callable[[list[str]], Any]
    #: What else may be stored: NULL, or a choice that has been retired.
    others: tuple = (None,)


KINDS = {
    "text": Kind(texts(), w.StringField, fields.Str, typed("text"), last(str)),
    "area": Kind(
        texts("\n", "\r\n"),
        w.TextAreaField,
        fields.Str,
        lambda name, value: f"<textarea name={name}>\r\n{escape(value)}</textarea>",
        last(str),
    ),
    "box": Kind(
        st.booleans(), w.BooleanField, fields.Bool, checkbox, lambda p: "1" in p, ()
    ),
    "integer": Kind(
        st.integers(-9, 9999),
        lambda: w.IntegerField(validators=[Optional()]),
        fields.Int,
        typed("number"),
        last(int),
    ),
    "decimal": Kind(
        st.decimals(0, 9999, places=4),
        lambda: w.DecimalField(validators=[Optional()]),
        fields.Decimal,
        typed("number"),
        last(Decimal),
    ),
    "date": Kind(
        st.dates(dt.date(1950, 1, 1), dt.date(2050, 1, 1)),
        lambda: w.DateField(validators=[Optional()]),
        fields.Date,
        typed("date"),
        last(dt.date.fromisoformat),
    ),
    "time": Kind(
        st.builds(
            dt.time, st.integers(0, 23), st.just(17), st.sampled_from([0, 0, 13])
        ),
        lambda: w.TimeField(validators=[Optional()]),
        fields.Time,
        typed("time"),
        last(dt.time.fromisoformat),
    ),
    "choice": Kind(
        st.sampled_from(CHOICES),
        lambda: w.SelectField(choices=CHOICES),
        fields.Str,
        select,
        last(str),
        (None, "retired"),
    ),
    "choices": Kind(
        st.sets(st.sampled_from(CHOICES)).map(lambda s: [c for c in CHOICES if c in s]),
        lambda: w.SelectMultipleField(choices=CHOICES),
        lambda: fields.List(fields.Str()),
        lambda name, value: select(name, value, "multiple"),
        list,
        (),
    ),
}
PLACES = {
    "inside": "{}",
    "outside": "",
    "disabled": "<fieldset disabled>{}</fieldset>",
    "omitted": "",
}


@st.composite
def cases(draw):
    """Each field's kind and place on the page, the stored row, and the changes."""
    kinds, places, row, changes = {}, {}, {}, {}

    for key in draw(st.lists(st.sampled_from(list(KINDS)), min_size=1, unique=True)):
        kind = kinds[key] = KINDS[key]
        places[key] = draw(st.sampled_from(["inside"] * 4 + list(PLACES)))
        is_other = kind.others and draw(st.integers(0, 3)) == 0
        row[key] = draw(st.sampled_from(kind.others) if is_other else kind.values)

        if draw(st.integers(0, 2)) == 0:
            changes[key] = draw(kind.values)

    return kinds, places, row, changes


def render(places, control):
    """The form, after a search box and another form that share its names."""
    key = next(iter(places))
    inside = "".join(PLACES[place].format(control(k)) for k, place in places.items())
    outside = "".join(
        control(k).replace(" name=", " form=edit name=")
        for k, place in places.items()
        if place == "outside"
    )
    return f"""<form method=get><input name={key}></form>
        <form method=post action=/other><input name={key} value=other></form>
        <form method=post id=edit><input name=title value=t>{inside}
        <button>Save</button><button name=trash value=1>Trash</button></form>
        {outside}"""


def wtforms_view(kinds, places, row, fills_on_get):
    declared = {key: kind.field() for key, kind in kinds.items()}
    declared |= {"title": w.StringField(), "trash": w.SubmitField()}
    form_class = type("Form", (FlaskForm,), declared)

    def view():
        form = form_class() if fills_on_get else form_class(obj=row)

        if form.validate_on_submit():
            assert not form.trash.data

            for key in kinds:
                form[key].populate_obj(row, key)

            return redirect("/done")

        for key in kinds if fills_on_get and request.method == "GET" else ():
            form[key].data = getattr(row, key)

        return render(places, lambda key: str(form[key]))

    return form_class, view


def plain_view(kinds, places, row):
    def control(key):
        value = getattr(row, key)
        return kinds[key].html(key, "" if value is None else value)

    def view():
        if request.method == "GET":
            return render(places, control)

        assert "trash" not in request.form

        for key, kind in kinds.items():
            if places[key] in ("inside", "outside"):
                setattr(row, key, kind.read(request.form.getlist(key)))

        return redirect("/done")

    schema = {key: kind.schema() for key, kind in kinds.items()}
    return schema | {"title": fields.Str()}, view


@pytest.mark.parametrize("style", ["obj", "filled on GET", "by hand"])
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(cases())
def test_call_changes_exactly_what_it_names(style, case):
    kinds, places, before, changes = case
    row, site = SimpleNamespace(**before), Routed()

    if style == "by hand":
        form, view = plain_view(kinds, places, row)
    else:
        form, view = wtforms_view(kinds, places, row, style != "obj")

    site.app.add_url_rule("/", view_func=view, methods=["GET", "POST"])
    site.mcp.expose_endpoint("view", access=True, method="POST", form=form)
    arguments = {
        key: str(value) if isinstance(value, Decimal | dt.date | dt.time) else value
        for key, value in changes.items()
    }
    result = site.wire.call("view", arguments)
    on_page = {key for key in kinds if places[key] in ("inside", "outside")}
    causes = changes.keys() - on_page

    if style != "by hand" and changes.get("time", dt.time()).second:
        causes.add("time")

    if changes.get("choice", before.get("choice", "user")) not in CHOICES:
        if style != "by hand" or "choice" in on_page:
            causes.add("choice")

    if causes:
        assert result["_meta"]["questpie/error"]["code"] == "invalid_input"
        named = {
            line.split(":")[0] for line in result["content"][0]["text"].split("\n")
        }
        assert named <= causes
        assert vars(row) == before
    else:
        assert not result.get("isError"), result
        assert vars(row) == before | changes
