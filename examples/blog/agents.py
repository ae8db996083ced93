"""What agents may do on the blog. The app's config says how much of it is released."""

import re
from collections import Counter

from sqlalchemy import select

from flask_questpie_mcp import Principal, QuestpieMCP, authenticated

from .models import Format, Post, Site, User

mcp = QuestpieMCP()


@mcp.token_loader
def load_token(token):
    if user := User.by_token(token):
        return Principal(str(user.id), scopes=False)


def own(ctx):
    return ctx.user is not None and {"author_id": ctx.user.id}


def editor(ctx):
    return ctx.user is not None and ctx.user.is_editor


mcp.collection(
    "posts",
    Post,
    fields=["id", "title", "body", "status", "created_at", "author_id"],
    writable=["title", "body", "status"],
    assign=lambda ctx: {"author_id": ctx.user.id},
    relations={"author": "users"},
    # The author sees these changes first: in their client, or else by a link.
    confirm=["update", "delete"],
    access={
        "read": lambda ctx: {"OR": [{"status": "published"}, own(ctx)]},
        "create": authenticated,
        "update": own,
        "delete": own,
    },
)

mcp.collection("users", User, fields=["id", "name"], access={"read": authenticated})

mcp.global_(
    "site",
    Site,
    fields=["title", "tagline"],
    writable=["title", "tagline"],
    access={"read": True, "update": editor},
)

mcp.expose_endpoint(
    "blog.yearly_report", name="yearly_report", access=authenticated, read_only=True
)


@mcp.tool(
    access=authenticated,
    scopes="collections:posts:read",
    read_only=True,
    task=True,
    timeout_ms=3_600_000,
)
def common_words(args, ctx):
    """Read every post that you can see, and find the ten commonest words."""
    posts, words, done, cursor = ctx.collections.posts, Counter(), 0, None
    total = posts.count()["count"]

    while True:
        page = posts.list(columns=["title", "body"], cursor=cursor)

        for post in page["docs"]:
            text = f"{post['title']} {post['body']}"
            words.update(re.findall(r"\w{4,}", text.lower()))

        done += len(page["docs"])
        ctx.progress(done, total, "Reading posts")

        if not (cursor := page.get("nextCursor")):
            break

    return {"posts": done, "words": dict(words.most_common(10))}


def list_formats(ctx):
    topic = {"name": "topic", "description": "What to write about.", "required": False}
    return [
        {"name": each.name, "description": each.description, "arguments": [topic]}
        for each in ctx.db_session.scalars(select(Format).order_by(Format.name))
    ]


def get_format(name, args, ctx):
    if format := ctx.db_session.get(Format, name):
        topic = args.get("topic") or "ask me"
        return f"{format.instructions} Save it as a draft.\n\nTopic: {topic}"


mcp.prompts(
    "formats", access=authenticated, scopes=False, list=list_formats, get=get_format
)
