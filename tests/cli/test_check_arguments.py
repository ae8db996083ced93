"""``check`` finds arguments that a tool was meant to have, and spares sound apps."""

from functools import wraps

import pytest
from flask_wtf import FlaskForm
from wtforms import StringField
from wtforms.validators import DataRequired, InputRequired

from flask_questpie_mcp import JSONSchema, authenticated
from tests.support.apps import make_app

from .running import invoke, only


class ExpenseForm(FlaskForm):
    what = StringField("What", [DataRequired()])


class RefundForm(FlaskForm):
    why = StringField(validators=[InputRequired()])


class NoteForm(FlaskForm):
    note = StringField()


def check_view(view, method="POST", **options):
    app, mcp = make_app(MCP_ROUTES=["add"])
    app.add_url_rule("/add", "add", view, methods=["GET", "POST"])
    mcp.expose_endpoint(
        "add", "add", access=authenticated, method=method, description="Add.", **options
    )
    return invoke(app, "check", "--strict", "--json")


def validating(form):
    return lambda: {"valid": form().validate_on_submit()}


@pytest.mark.parametrize("form", [ExpenseForm, RefundForm])
def test_forgotten_form(form):
    ran = check_view(validating(form))
    finding = only(ran.json["findings"], "form")
    assert (ran.code, finding["level"]) == (1, "warning")
    assert finding["fix"].startswith(f"Pass form={form.__name__},")


@pytest.mark.parametrize(
    ("view", "options"),
    [
        (validating(ExpenseForm), {"form": ExpenseForm}),
        (validating(ExpenseForm), {"infer": False}),
        (validating(ExpenseForm), {"method": "GET"}),
        (validating(NoteForm), {}),
        (validating(FlaskForm), {}),
        (lambda: {"html": ExpenseForm().what()}, {}),
    ],
)
def test_view_that_needs_no_more_fields(view, options):
    ran = check_view(view, **options)
    assert (ran.code, ran.json["findings"]) == (0, [])


def test_form_is_only_a_note_beside_a_result_function():
    ran = check_view(validating(ExpenseForm), result=lambda response: {})
    assert (ran.code, only(ran.json["findings"], "form")["level"]) == (0, "ok")


def check_handler(handler, kind="tool", **options):
    app, mcp = make_app()
    usual = {"access": authenticated, "scopes": False, "description": "Split."}
    getattr(mcp, kind)("split", **usual | options)(handler)
    return invoke(app, "check", "--strict", "--json")


def passing_on(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def converting(function):
    @wraps(function)
    def wrapper(given, who):
        return function(len(given), 2)

    return wrapper


def split(total, people):
    return total / people


def annotated(total: float, people: int):
    return total / people


@pytest.mark.parametrize("kind", ["tool", "prompt"])
@pytest.mark.parametrize(
    "handler",
    [split, passing_on(split), lambda total, people=2: [total for _ in range(people)]],
)
def test_forgotten_annotations(handler, kind):
    ran = check_handler(handler, kind)
    finding = only(ran.json["findings"], "signature")
    assert (ran.code, finding["level"]) == (1, "warning")
    assert f"The {kind} 'split'" in finding["message"]
    assert "(total, people)" in finding["message"]
    assert finding["fix"].startswith("Annotate them to make them arguments")


@pytest.mark.parametrize(
    "handler",
    [
        annotated,
        converting(split),
        lambda: 1,
        lambda *given: given,
        lambda a, c: a,
        lambda values, _: values,
        lambda values, tool_context: values,
        lambda params, who: params,
        lambda unused, who: str(who),
        lambda values, who: [values, who.principal.id],
    ],
)
def test_handler_that_may_be_sound(handler):
    ran = check_handler(handler)
    assert (ran.code, ran.json["findings"]) == (0, [])


def test_names_are_free_with_a_schema():
    ran = check_handler(split, input_schema=JSONSchema({"type": "object"}))
    assert "signature" not in [each["check"] for each in ran.json["findings"]]
