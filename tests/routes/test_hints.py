"""What the developer is told of a route that is wired wrongly."""

import pytest
from flask import abort, redirect, request
from marshmallow import fields

from flask_questpie_mcp import ConfigurationError
from tests.support.wire import Wire, text_of

from .apps import login_app

TITLE = {"title": fields.String()}


def warned(result, caplog):
    """The one record of a failed call."""
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert result["_meta"]["questpie/error"]["correlationId"] in record.getMessage()
    return record.getMessage()


@pytest.mark.parametrize(
    "reply",
    [lambda title: redirect(f"/login?next={title}"), lambda title: abort(401)],
    ids=["redirect", "401"],
)
def test_login_names_before_route(site, caplog, reply):
    """A view that wants a login is explained in the log, without the caller's text."""
    site.route("/<title>")(lambda title: reply(title))
    result = site.wire.call("view", {"title": "secret"})
    assert text_of(result) == "Access denied."
    assert "'@mcp.before_route'" in warned(result, caplog)
    assert "secret" not in caplog.text


@pytest.mark.parametrize(
    ("token", "tool", "fix"),
    [(None, "whoami", "access=authenticated"), ("ann", "sensitive", "never fresh")],
)
def test_flask_login_has_other_causes(caplog, token, tool, fix):
    """With Flask-Login, the cause is an anonymous caller or a stale login."""
    assert fix in warned(Wire(login_app(), token).call(tool), caplog)


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"body": TITLE}, "give 'form=', not 'body='"),
        ({"form": TITLE}, "'form=' requires each field"),
        ({"query": TITLE}, "It got no body"),
    ],
)
def test_bare_400_names_the_option(site, caplog, options, fix):
    """A 400 that says nothing is explained by what the view was sent."""
    site.route("/", "POST", **options)(lambda: request.form["text"])
    result = site.wire.call("view", {"title": "secret"})
    assert text_of(result) == "The input is not valid."
    assert fix in warned(result, caplog)
    assert "secret" not in caplog.text


@pytest.mark.parametrize("reply", [({"message": "No."}, 400), ("", 404), ("", 403)])
def test_ordinary_refusal_is_not_logged(site, caplog, reply):
    """A view that refuses on purpose leaves no warning."""
    site.route("/", "POST")(lambda: reply)
    site.error()
    assert caplog.records == []


def test_form_that_is_no_schema(site):
    """The error names the option that was given, and what to give in its place."""
    site.route("/", "POST", form=["title"])(lambda: {})

    with pytest.raises(ConfigurationError, match="The form of 'view' must be a"):
        site.mcp.test_client(site.app).list_tools()
