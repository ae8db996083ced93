"""What the contenders are asked, and what they must answer."""

import json
from dataclasses import dataclass

from sqlalchemy import create_engine, insert

from tests.support.wire import MODERN, headers_for, message, validate

from .contenders import FILLERS
from .contenders.models import Base, Post

POSTS = [
    {
        "id": id,
        "title": f"Post number {id}",
        "body": f"The body of post {id}, which is about as long as a short summary is.",
        "status": "published" if id % 2 else "draft",
        "views": id * 37 % 1000,
        "author_id": id % 5,
    }
    for id in range(1, 1001)
]
_READABLE = [p for p in POSTS if p["status"] == "published" or p["author_id"] == 1]
_POPULAR = [
    post | {"author": {"id": post["author_id"], "name": f"User {post['author_id']}"}}
    for post in _READABLE
    if post["views"] >= 500
]


@dataclass(frozen=True)
class Job:
    message: dict
    #: The key of the answer that matters, and its value. Tools count by their names.
    key: str
    expected: object
    token: str = "ann"

    @property
    def body(self):
        return json.dumps(self.message).encode()

    @property
    def headers(self):
        own = {
            "Authorization": f"Bearer {self.token}",
            "Content-Type": "application/json",
        }
        return headers_for(self.message) | own

    def check(self, body, *, bare=False):
        """Raise unless this is the right reply. A ``bare`` one is just the value."""
        value = json.loads(body)

        if not bare:
            value = validate(value, self.message["method"], MODERN)["result"]

            if "structuredContent" in value:
                text = value["content"][0]["text"]
                value = value["structuredContent"]
                assert json.loads(text) == value, body

        found = value.get(self.key)

        if self.key == "tools":
            found = sorted(tool["name"] for tool in found)

        assert found == self.expected, body


def _call(name, **arguments):
    return message("tools/call", {"name": name, "arguments": arguments}, id=1)


JOBS = {
    "call": Job(_call("add", a=2, b=40), "sum", 42),
    "rows": Job(_call("posts_list", limit=50), "docs", _READABLE[:50]),
    "list": Job(
        message("tools/list", id=1), "tools", sorted(["add", "posts_list", *FILLERS])
    ),
}
#: Asked of ``contenders.signed_in``, with a token that it has issued.
PAGE = Job(
    _call(
        "posts_list", where={"views": {"gte": 500}}, limit=20, **{"with": ["author"]}
    ),
    "docs",
    _POPULAR[:20],
)


def make_database(path):
    engine = create_engine(f"sqlite:///{path}")
    Base.metadata.create_all(engine)

    with engine.begin() as connection:
        connection.execute(insert(Post), POSTS)

    engine.dispose()
