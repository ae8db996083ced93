"""Approvals on the blog example, in Chromium without JavaScript."""

import pytest
import sqlalchemy as sa
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from examples.blog import create_app
from examples.blog.models import Post, db
from examples.blog.seed import password_file, seed
from tests.collections.batching import WRITE, update
from tests.signin.flows import Client
from tests.support.issuer import serve_in_thread

from .office import link_of

pytestmark = pytest.mark.interop


@pytest.fixture
def blog(tmp_path, monkeypatch, dispose_engines):
    """The served blog, where Ann has 500 more drafts, with ids from 5."""
    front = DispatcherMiddleware(None)

    with serve_in_thread(front) as origin:
        monkeypatch.setenv("FLASK_MCP_SIGN_IN", "true")
        monkeypatch.setenv("FLASK_MCP_PUBLIC_URL", f"{origin}/mcp")
        front.app = app = create_app(tmp_path)
        token = seed(app)["ann"]

        with app.app_context():
            db.session.add_all(Post(title=f"Day {n}", author_id=1) for n in range(500))
            db.session.commit()

        app.call = lambda *call: Client(app, origin).call(token, *call).json["result"]
        yield app


def log_in(page, blog, url):
    page.goto(url)
    page.fill("[name=name]", "ann")
    page.fill("[name=password]", password_file(blog).read_text())
    page.get_by_role("button", name="Log in").click()
    page.wait_for_url(url)


def test_approve_one_and_decline_another(open_page, blog):
    page = open_page(java_script_enabled=False)
    delete = "posts_delete", {"id": 2}
    retitle = WRITE, {"steps": [update(id, title=f"No. {id}") for id in range(5, 35)]}
    links = [link_of(blog.call(*each)) for each in (retitle, delete)]

    log_in(page, blog, links[0])
    assert page.locator("del").all_inner_texts() == [f"Day {n}" for n in range(30)]
    assert page.locator("ins").all_inner_texts() == [f"No. {n}" for n in range(5, 35)]
    page.get_by_role("button", name="Approve").click()
    assert "Approved" in page.get_by_role("status").inner_text()

    page.get_by_role("link", name="See your connections").click()
    page.get_by_role("link", name="Review").click()
    assert page.url == links[1] and "Notes on a heron" in page.inner_text("main")
    page.get_by_role("button", name="Decline").click()
    assert "Declined" in page.get_by_role("status").inner_text()

    assert len(blog.call(*retitle)["structuredContent"]["results"]) == 30
    assert blog.call(*delete)["_meta"]["questpie/error"]["code"] == "access_denied"

    with blog.app_context():
        titles = db.session.scalars(sa.select(Post.title).order_by(Post.id)).all()

    assert titles[1] == "Notes on a heron"
    assert titles[4:35] == [*(f"No. {n}" for n in range(5, 35)), "Day 30"]


def test_five_hundred_long_rows_fit_a_phone(open_page, blog):
    """The buttons stay in view, and markup in a value is only text."""
    page = open_page(viewport={"width": 320, "height": 640})
    body = "<script>document.title = 'ran'</script>" + "W" * 3000
    step = update(where={"id": {"gte": 5}}, expected_count=500, body=body)
    log_in(page, blog, link_of(blog.call(WRITE, {"steps": [step]})))
    assert page.locator(".mcp-record").count() == 500
    assert page.locator("ins").first.inner_text() == body and page.title() != "ran"
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert page.get_by_role("button", name="Approve").bounding_box()["y"] < 640
