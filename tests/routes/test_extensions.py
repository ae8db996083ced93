"""Views guarded by real extensions decide as for a browser, over HTTP and stdio."""

import json
import subprocess
import sys
from contextlib import ExitStack
from functools import cache

import flask_restful
import flask_restx
import flask_session
import pytest
from cachelib import FileSystemCache

from tests.support.servers import ROOT
from tests.support.wire import MODERN, Wire, message, text_of, validate

from . import apps


class Piped(Wire):
    """The same client, talking to ``flask mcp stdio``."""

    def __init__(self, process):
        self.process = process

    def send(self, method, params=None):
        print(json.dumps(message(method, params)), file=self.process.stdin, flush=True)
        return validate(json.loads(self.process.stdout.readline()), method, MODERN)


@pytest.fixture(scope="module", params=["http", "stdio"])
def connect(request):
    with ExitStack() as processes:

        @cache
        def connect(factory, user="ann"):
            if request.param == "http":
                return Wire(factory(), user)

            command = [sys.executable, "-m", "flask", "--app"]
            command += [f"{apps.__name__}:{factory.__name__}", "mcp", "stdio"]
            command += ["--user", user] if user else ["--anonymous"]
            pipe = subprocess.PIPE
            process = subprocess.Popen(
                command, cwd=ROOT, stdin=pipe, stdout=pipe, encoding="utf-8"
            )
            return Piped(processes.enter_context(process))

        yield connect


def test_flask_login(connect):
    """'login_required' admits the caller as 'current_user', and no other user."""
    assert connect(apps.login_app).value("whoami") == {"id": "ann"}
    assert connect(apps.login_app, None).error("whoami")[0] == "access_denied"


def test_fresh_login(connect):
    """A view that wants a password typed just now is denied to an agent."""
    assert connect(apps.login_app).error("sensitive")[0] == "access_denied"


def test_csrf_blocks_no_call(connect):
    """CSRFProtect lets JSON and forms through, and adds no field to a form."""
    wire = connect(apps.login_app)
    assert wire.value("rename", {"name": "Anna"}) == {"ann": "Anna"}
    assert wire.value("strict", {"text": "a"}) == {"text": "a"}


def test_flask_form(connect):
    """A FlaskForm validates the fields, and a login redirect is never its success."""
    wire, sent = connect(apps.login_app), {"text": "hello", "notify": False}
    assert wire.value("comment", sent) == {"at": "/comments/hello/False"}
    assert wire.error("comment", {"text": "a"})[0] == "invalid_input"
    assert connect(apps.login_app, None).error("comment", sent)[0] == "access_denied"


def test_flask_httpauth(connect):
    """'before_route' presents the user's key, and the view's roles still hold."""
    assert connect(apps.token_app).value("whoami") == {"id": "ann"}
    assert connect(apps.token_app).error("admin")[0] == "access_denied"
    assert connect(apps.token_app, "bob").error("whoami")[0] == "access_denied"


def test_user_from_the_session(connect):
    """'before_route' logs the caller in for an app that has its own login."""
    assert connect(apps.session_app).value("whoami") == {"id": "ann"}
    assert connect(apps.session_app, "bob").error("whoami")[0] == "access_denied"


def test_smorest_body(connect):
    """A view's declared body is the tool's input, and is loaded once, by the view."""
    wire = connect(apps.smorest_app)
    tool = wire.tools()["pets_all_post"]
    assert tool["description"] == "Add a pet."
    assert list(tool["inputSchema"]["properties"]) == ["name", "owner", "clear"]
    assert wire.value("pets_all_post", {"name": "Tom"}) == {"id": 1, "name": "Tom!"}
    assert wire.error("pets_all_post", {})[0] == "invalid_input"
    assert wire.error("pets_all_post", {"name": "Rex"}) == (
        "conflict",
        "That name is taken.",
    )

    changes = {"id": 2, "name": "Tom", "clear": ["owner"]}
    assert wire.value("pets_one_patch", changes) == {
        "id": 2,
        "name": "Tom!",
        "owner": None,
    }


def test_smorest_query(connect):
    """Query schemas and pagination are picked up, with each list in its own style."""
    search = {"ids": "1,2", "tags": ["a,b", "c"], "page": 2}
    result = connect(apps.smorest_app).call("pets_all_get", search)
    assert result["structuredContent"] == search | {"ids": [1, 2]}
    assert '"total_pages": 5' in text_of(result)


@pytest.mark.parametrize(
    "config", [{}, {"CSRF_PROTECT": False}, {"WTF_CSRF_HEADERS": []}], ids=str
)
def test_csrf_still_guards_browsers(config):
    """However CSRF is checked, a cookie's call passes and its forged post doesn't."""
    wire = Wire(apps.login_app(**config))
    wire.http.get("/enter?as=bob")
    assert wire.value("whoami") == {"id": "bob"}
    assert wire.value("comment", {"text": "hello"})["at"].startswith("/comments/")

    forged = wire.http.post("/comment", data={"text": "hello"})
    assert forged.status_code == (400 if config.get("CSRF_PROTECT", True) else 200)
    assert forged.location is None


@pytest.mark.parametrize("config", [{}, {"CSRF_PROTECT": False}], ids=str)
def test_strong_session_protection(config):
    """A CSRF token is no reason to distrust a caller whom a header logs in."""
    app = apps.login_app(SESSION_PROTECTION="strong", **config)
    app.login_manager.request_loader(lambda r: apps.User(r.headers["X-Key"]))
    wire = Wire(app)
    wire.http.environ_base["HTTP_X_KEY"] = "bob"
    assert wire.value("rename", {"name": "Rob"}) == {"bob": "Rob"}
    assert wire.value("comment", {"text": "hello"})["at"].startswith("/comments/")


def test_no_server_side_session_is_left(tmp_path):
    """Passing the CSRF check stores nothing with Flask-Session."""
    store = FileSystemCache(tmp_path, threshold=0)
    app = apps.login_app(SESSION_TYPE="cachelib", SESSION_CACHELIB=store)
    flask_session.Session(app)
    wire = Wire(app, "ann")
    assert wire.value("rename", {"name": "Anna"}) == {"ann": "Anna"}
    assert wire.value("comment", {"text": "hello"})["at"].startswith("/comments/")
    assert list(tmp_path.iterdir()) == []

    browser = Wire(app)
    browser.http.get("/enter?as=bob")
    (stored,) = tmp_path.iterdir()
    assert browser.value("rename", {"name": "Rob"}) == {"bob": "Rob"}
    assert list(tmp_path.iterdir()) == [stored]


def test_a_token_outranks_a_cookie():
    """The view runs as the token's user, whoever the browser's session names."""
    wire = Wire(apps.login_app(), "ann")
    wire.http.get("/enter?as=bob")
    assert wire.value("whoami") == {"id": "ann"}


def test_unauthorized_handler():
    """Flask-Login's refusal is a denial, even when the app words it as a success."""
    app = apps.login_app()
    app.login_manager.unauthorized_handler(lambda: {"please": "log in"})
    assert Wire(app).error("whoami")[0] == "access_denied"


@pytest.mark.parametrize("testing", [True, False])
@pytest.mark.parametrize("library", [flask_restx, flask_restful])
def test_rest_framework_errors(make_site, library, testing):
    """An abort keeps its code and message. A crash or a 5xx is still ``internal``."""
    site = make_site(TESTING=testing)

    class Pet(library.Resource):
        def post(self, status):
            return library.abort(status, message="why") if status else {}["why"]

    library.Api(site.app).add_resource(Pet, "/pets/<int:status>", endpoint="pet")
    site.mcp.expose_endpoint("pet", "view", access=True)
    assert site.error(status=409) == ("conflict", "why")
    assert site.error(status=406) == ("tool_error", "why")

    for code, text in (site.error(status=0), site.error(status=503)):
        assert code == "internal" and "why" not in text
