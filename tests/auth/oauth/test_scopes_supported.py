"""``scopes_supported`` comes from what is released, and from nothing else."""

from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

from flask_questpie_mcp import Principal
from tests.support.apps import bare_app
from tests.support.issuer import RESOURCE
from tests.support.wire import Wire

VERBS = {
    **dict.fromkeys(["list", "count", "get"], "read"),
    **dict.fromkeys(["create", "update"], "write"),
    "delete": "delete",
}
DECLARED = {
    "collections": dict.fromkeys(["posts", "notes"], list(VERBS)),
    "globals": dict.fromkeys(["site", "theme"], ["get", "update"]),
}
ROUTES = ["report", "export"]


class Base(DeclarativeBase):
    pass


class Row(Base):
    __tablename__ = "row"
    id: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str | None]


def release_of(kind):
    """Any release, with names and operations that nothing declares among them."""
    names = st.sampled_from([*DECLARED[kind], "ghost"])
    operations = st.lists(st.sampled_from([*VERBS, "purge"]), unique=True)
    return st.dictionaries(names, operations)


def build(release, routes):
    app, mcp = bare_app(
        db_session=sessionmaker(create_engine("sqlite://")),
        MCP_PUBLIC_URL=RESOURCE,
        MCP_OAUTH_ISSUER="https://id.example",
        MCP_COLLECTIONS=release["collections"],
        MCP_GLOBALS=release["globals"],
        MCP_ROUTES=routes,
    )
    mcp.token_loader(lambda token: Principal("ann", scopes=token.split(",")))

    for kind, declare in (("collections", mcp.collection), ("globals", mcp.global_)):
        for name in DECLARED[kind]:
            declare(name, Row, fields=["id", "text"], writable=["text"], access=True)

    for name in ROUTES:
        app.post(f"/{name}", endpoint=name)(mcp.expose(name, access=True)(lambda: {}))

    return app, mcp


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    release=st.fixed_dictionaries({kind: release_of(kind) for kind in DECLARED}),
    routes=st.lists(st.sampled_from([*ROUTES, "ghost"]), unique=True),
)
def test_exactly_what_is_released(release, routes):
    """The scopes name nothing unreleased, and together open all that is released."""
    tools = {name for name in routes if name in ROUTES}
    expected = {f"routes:{name}:invoke" for name in tools}

    for kind, entries in release.items():
        for name, operations in entries.items():
            for operation in set(operations) & set(DECLARED[kind].get(name, ())):
                verb = VERBS[operation]
                tools.add(f"{name}_{operation}")
                expected.add(f"{kind}:{name}:{verb}")

                if verb != "delete":
                    expected.add(f"{kind}:{verb}")

    app, mcp = build(release, routes)
    metadata = app.test_client().get("/.well-known/oauth-protected-resource/mcp").json
    assert metadata.get("scopes_supported") == (sorted(expected) or None)
    assert set(Wire(app, ",".join(["none", *expected])).tools()) == tools

    with app.app_context():
        assert list(mcp.scopes()) == sorted(expected)
