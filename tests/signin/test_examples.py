"""A user connects a client to the blog example, and to the tutorial's app."""

import runpy
import shlex

from examples.blog import create_app
from examples.blog.seed import password_file, seed
from tests.cli.running import invoke
from tests.cli.test_tutorial import ADDRESS, PAGE, SIGN_IN_STEP, commands_in, shows
from tests.test_docs import FENCE, python_blocks

from .flows import Browser, connect_through_login
from .site import ORIGIN


def test_blog(tmp_path, monkeypatch, dispose_engines):
    monkeypatch.setenv("FLASK_MCP_SIGN_IN", "true")
    monkeypatch.setenv("FLASK_MCP_PUBLIC_URL", f"{ORIGIN}/mcp")
    app = create_app(tmp_path)
    seed(app)
    form = {"name": "bob", "password": password_file(app).read_text()}
    assert Browser(app).post("/login", data=form | {"password": "x"}).status_code == 400
    assert Browser(app).post("/login?next=//other.example", data=form).location == "/"

    client, tokens = connect_through_login(app, form)
    report = client.call(tokens, "yearly_report", {"year": 2025}).json["result"]
    assert report["structuredContent"]["author"] == "bob"
    assert invoke(app, "check", "--strict").code == 0


def test_tutorial(tmp_path, monkeypatch, dispose_engines):
    step, line = PAGE.read_text().partition(SIGN_IN_STEP)[2], "mcp = QuestpieMCP(app)"
    source = "\n".join(block["code"] for block in python_blocks(PAGE))
    (tmp_path / "app.py").write_text(
        source.replace(line, FENCE.search(step)["code"] + line)
    )
    monkeypatch.chdir(tmp_path)
    app = runpy.run_path("app.py", run_name="app")["app"]

    for command, shown in commands_in(step):
        ran = invoke(app, *shlex.split(command))
        assert ran.code == 0 and shows(shown, ran.out + ran.err), ran

    form = {"name": "Ann", "password": "dev"}
    client, tokens = connect_through_login(app, form, ADDRESS)
    assert "Water the plants" in client.call(tokens, "notes_list").text

    client.call(tokens, "notes_create", {"data": {"text": "Call Bob"}})
    ann = Browser(app, ADDRESS)
    ann.post("/login", data=form)
    assert "Added 1 record to notes" in ann.get("/mcp/connections").text
