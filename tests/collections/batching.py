"""The blog with batches on, and shorthand for steps."""

from .blog import open_blog, serve_blog

WRITE = "collections_write"


def serve_batches(site, release=None, *, posts=None, **config):
    posts = {"linkable": {"tags": True}} | (posts or {})
    return serve_blog(site, release, posts=posts, **{"MCP_BATCH_WRITES": True} | config)


def open_batches(site, **config):
    serve_batches(open_blog(site), **config).metadata.create_all(site.engine)
    return site


def create(collection="posts", **data):
    return {"collection": collection, "operation": "create", "data": data}


def update(id=None, *, where=None, expected_count=None, **data):
    return delete(id, where=where, expected_count=expected_count) | {
        "operation": "update",
        "data": data,
    }


def delete(id=None, *, where=None, expected_count=None):
    target = {"id": id, "where": where, "expected_count": expected_count}
    return {"collection": "posts", "operation": "delete", **target}


def link(id, ids, relation="tags"):
    return {"collection": "posts", "operation": "link"} | {
        "id": id,
        "relation": relation,
        "ids": ids,
    }
