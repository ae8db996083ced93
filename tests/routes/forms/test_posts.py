"""A WTForms view is used as a browser uses it: get the form, fill it in, post it."""

import datetime as dt
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from flask import abort, flash, redirect, request

from tests.support.wire import Wire

from .app import Blog


@pytest.fixture
def blog(tmp_path, dispose_engines):
    return Blog(f"sqlite:///{tmp_path}/blog.sqlite")


def edit(blog, **arguments):
    return blog.wire.value("edit", {"id": 1} | arguments)


def failure(blog, **arguments):
    """The code, the text, and whether the call may have committed."""
    result = blog.wire.call("edit", {"id": 1} | arguments)
    error = result["_meta"]["questpie/error"]
    return error["code"], result["content"][0]["text"], "mayHaveCommitted" in error


def test_edit_changes_one_field(database_url):
    """No other field is blanked, unticked or rounded, and the GET stores nothing."""
    blog = Blog(database_url)
    blog.expose()
    before = blog.row()

    def count_view(post):
        post.views += 1
        blog.db.session.commit()

    blog.on["GET"] = count_view
    assert edit(blog, body="New") == {
        "redirect": "/posts",
        "messages": [{"category": "message", "text": "Saved."}],
        "stored": True,
    }
    assert blog.methods == ["GET", "POST"]
    assert blog.row() == before | {"body": "New"}
    assert edit(blog, body="New")["stored"] is False


@pytest.mark.parametrize(
    ("arguments", "changed"),
    [
        ({"public": False}, {"public": False}),
        ({"public": "false", "body": None}, {"public": False}),
        ({"body": ""}, {"body": ""}),
        ({"tags": []}, {"tags": []}),
        ({"tags": '["b"]', "author": "1"}, {"tags": ["b"], "author": 1}),
        ({"due": "2026-02-03"}, {"due": dt.date(2026, 2, 3)}),
        ({"clear": ["due", "price"]}, {"due": None, "price": None}),
    ],
)
def test_arguments_replace_shown_values(blog, arguments, changed):
    blog.expose()
    before = blog.row()
    edit(blog, **arguments)
    assert blog.row() == before | changed


def test_nothing_runs_after_a_discarded_commit(blog):
    ran = []
    blog.mcp.collection(
        "posts",
        blog.Post,
        fields=["id", "views"],
        writable=["views"],
        access=True,
        after_commit=lambda row, operation, ctx: ran.append(f"hook {row.views}"),
    )

    def count_view(post):
        ctx, method = blog.mcp.context(), request.method
        ctx.collections.posts.update(1, {"views": len(method)})
        ctx.after_commit(lambda: ran.append(method))
        blog.db.session.commit()

    blog.on.update(GET=count_view, POST=count_view)
    blog.expose()
    edit(blog, body="New")
    assert ran == ["hook 4", "POST"]


def test_schema_has_only_editable_fields(blog):
    """Listing runs no view, so it holds no stored value. Nothing must be repeated."""
    blog.expose()
    schema = blog.wire.tools()["edit"]["inputSchema"]
    assert list(schema["properties"]) == (
        "id title body public price due author tags clear".split()
    )
    assert schema["required"] == ["id"]
    assert blog.methods == []
    assert failure(blog, version="8")[:2] == (
        "invalid_input",
        "version: Unknown field.",
    )


def test_field_errors(blog):
    """They come by field, with the choices that the view set, and store nothing."""
    blog.expose()
    assert failure(blog, title="x" * 21, author=9) == (
        "invalid_input",
        "title: Field cannot be longer than 20 characters.\n"
        "author: Not a valid choice. Choices: 1, 2.",
        False,
    )


def test_without_prefill(blog):
    blog.expose(prefill=False)
    assert blog.wire.tools()["edit"]["inputSchema"]["required"] == ["id", "title"]
    assert failure(blog)[1] == "title: Missing data for required field."
    assert edit(blog, title="New")["stored"] is True
    assert blog.methods == ["POST"]


@pytest.mark.parametrize(
    ("reply", "code", "text"),
    [
        (lambda: abort(403), "access_denied", "Access denied."),
        (lambda: abort(404), "not_found", "Not found."),
        (lambda: redirect("/login"), "access_denied", "Access denied."),
        (lambda: flash("Locked.") or redirect("/"), "tool_error", "sent. Locked."),
        (lambda: "This post is locked.", "tool_error", "nothing was sent."),
        (lambda: ("", 500), "internal", "Internal error"),
    ],
)
def test_nothing_is_posted_without_the_form(blog, reply, code, text):
    blog.expose()
    blog.on["GET"] = lambda post: reply()
    found, message, may_have_committed = failure(blog, body="New")
    assert (found, may_have_committed, blog.methods) == (code, False, ["GET"])
    assert text in message


@pytest.mark.parametrize("category", ["error", "danger", "warning"])
@pytest.mark.parametrize("result", [None, lambda response: "Done."])
def test_refusal_by_flash(blog, category, result):
    """Neither the GET's flashes nor a hook's own commit are part of the outcome."""
    blog.expose(result=result)

    @blog.app.before_request
    def last_seen():
        if request.endpoint == "edit":
            blog.db.session.get(blog.Post, 1).views += 1
            blog.db.session.commit()

    blog.app.after_request(lambda response: last_seen() or response)
    blog.on["GET"] = lambda post: flash("Earlier.", "error")
    blog.on["POST"] = lambda post: flash("Not yours.", category) or redirect("/")
    assert failure(blog, body="New") == ("tool_error", "Not yours.", False)


def test_flashes_and_redirect_quote_no_prefilled_value(blog):
    """Nor one that the call replaces. What the caller sent is kept."""
    blog.expose()

    def view(post):
        flash(f"Renamed '{post.title}' to '{request.form['title']}'.")
        return redirect("/posts/Secret%20plan/1?q=Secret+plan&price=1.2345&to=Open")

    blog.on["POST"] = view
    value = edit(blog, title="Open")
    assert value["messages"][0]["text"] == "Renamed '[...]' to 'Open'."
    assert value["redirect"] == "/posts/[...]/1?q=[...]&price=[...]&to=Open"

    blog.on["POST"] = lambda post: flash(f"{post.title} is shut.", "error") or "Page"
    assert failure(blog, body="New")[:2] == ("tool_error", "[...] is shut.")


@pytest.mark.parametrize("guess", ["Secret plan", "Open plan, Secret plan, No plan"])
def test_redaction_confirms_no_guess(blog, guess):
    blog.expose()
    blog.on["POST"] = lambda post: flash(f"Got {request.form['body']}.") or "Page"
    assert edit(blog, body=guess)["messages"][0]["text"] == f"Got {guess}."


def test_result_function_gets_the_whole_location(blog):
    blog.expose(result=lambda response: {"to": response.location})
    blog.on["POST"] = lambda post: redirect("/prices/1.2345")
    assert edit(blog) == {"to": "/prices/1.2345"}


def test_warning_after_a_write_is_a_success(blog):
    blog.expose()
    blog.on["POST"] = lambda post: flash("No mail was sent.", "warning")
    value = edit(blog, body="New")
    assert [each["category"] for each in value["messages"]] == ["warning", "message"]
    assert value["stored"] is True


def test_stored_means_a_committed_write(database_url):
    blog = Blog(database_url)
    blog.expose()
    session, update = blog.db.session, "UPDATE form_posts SET views = views + 1"

    def stored(*steps):
        def view(post):
            for step in steps:
                session.execute(sa.text(step)) if isinstance(step, str) else step()

            return redirect("/")

        blog.on["POST"] = view
        return edit(blog)["stored"]

    def in_savepoint(end):
        savepoint = session.begin_nested()
        session.execute(sa.text(update))
        getattr(savepoint, end)()

    assert stored(f"/* why */ {update}", session.commit)
    assert stored(lambda: in_savepoint("commit"), session.commit)
    assert not stored(lambda: in_savepoint("rollback"), session.commit)
    assert not stored(update)
    assert not stored(update, session.rollback, "SELECT 1", session.commit)
    assert not stored(f"{update} WHERE id = 9", session.commit)
    assert not stored("WITH t AS (SELECT 1 AS n) SELECT n FROM t", session.commit)


def test_commit_by_a_hook_after_the_view(blog):
    """It stores the POST's changes, but not the GET's."""
    blog.expose()
    blog.app.after_request(lambda response: blog.db.session.commit() or response)
    blog.on["GET"] = lambda post: setattr(post, "views", 5)
    blog.on["POST"] = lambda post: setattr(post, "body", "Late") or redirect("/")
    assert edit(blog)["stored"] is True
    assert (blog.row()["views"], blog.row()["body"]) == (0, "Late")


def test_calls_at_once_keep_each_others_changes(blog):
    """The second call's GET waits for the first call's post."""
    blog.expose()
    first_posts, second_started = threading.Event(), threading.Event()

    def post(post):
        if not first_posts.is_set():
            first_posts.set()
            assert second_started.wait(10)

    store = blog.app.extensions["questpie_mcp"].store
    acquire = store.acquire

    def report_waiting(bucket, limit):
        return acquire(bucket, limit) or second_started.set()

    store.acquire, blog.on["POST"] = report_waiting, post

    with ThreadPoolExecutor() as pool:
        first = pool.submit(edit, blog, title="One")
        assert first_posts.wait(10)
        Wire(blog.app, "bob").value("edit", {"id": 1, "body": "Two"})
        first.result()

    assert blog.methods == ["GET", "POST", "GET", "POST"]
    assert (blog.row()["title"], blog.row()["body"]) == ("One", "Two")


def test_call_in_another_process_waits_and_gives_up(blog, tmp_path):
    """It needs no shared store to do so."""
    script = f"""if True:
        from flask_questpie_mcp.routes.forms import submit
        from tests.routes.forms.app import Blog
        submit._MAX_WAIT_SECONDS = 0
        blog = Blog("sqlite:///{tmp_path}/other.sqlite")
        blog.app.root_path = "{tmp_path}"
        blog.expose()
        print(blog.wire.error("edit", {{"id": 1}})[0], blog.methods)"""
    # Tests that run beside this one must not wait for it.
    blog.app.root_path, printed = str(tmp_path), []
    blog.expose()
    blog.on["POST"] = lambda post: printed.append(
        subprocess.check_output([sys.executable, "-c", script], text=True)
    )
    edit(blog, title="One")
    assert printed == ["conflict []\n"]


def test_change_by_another_process_after_the_get_is_kept(blog):
    """The view builds its form from the row again, and that value is the newer."""
    blog.expose()

    def change_row(post):
        post.body, post.public = "Theirs", False
        blog.db.session.commit()

    blog.on["POST"] = change_row
    edit(blog, title="Mine")
    row = blog.row()
    assert (row["title"], row["body"], row["public"]) == ("Mine", "Theirs", False)


def test_browsers_still_need_a_csrf_token(blog):
    blog.expose()
    edit(blog, body="New")
    assert (
        blog.app.test_client().post("/posts/1", data={"title": "x"}).status_code == 400
    )
