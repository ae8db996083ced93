"""Which tenant a caller acts in, and who is refused."""

import pytest

from flask_questpie_mcp import ConfigurationError, Principal, current_principal
from tests.support.apps import OPEN, make_app
from tests.support.wire import Wire


def serve(members, **config):
    """A token is a user's id, and optionally ``@`` and a tenant."""
    app, mcp = make_app(**config)
    mcp.tool("where", **OPEN)(lambda args, ctx: {"tenant": ctx.tenant})

    @mcp.token_loader
    def load_token(token):
        id, _, tenant = token.partition("@")
        return Principal(id, scopes=False, tenant=tenant or None)

    if members is not None:
        mcp.tenant_loader(lambda user: {t: t.title() for t in members[user.id]})

    return app, mcp


MEMBERS = {"ann": ["acme", "globex"], "bob": ["initech"], "eve": []}


@pytest.mark.parametrize(
    ("members", "token", "tenant"),
    [
        (MEMBERS, "ann@acme", "acme"),
        (MEMBERS, "ann@globex", "globex"),
        (MEMBERS, "bob", "initech"),
        (MEMBERS, None, None),
        (None, "ann@any", "any"),
        (None, "ann", None),
    ],
)
def test_resolution(members, token, tenant):
    """The tenant is the principal's, or else the user's only one, in hooks too."""
    app, _ = serve(members)
    seen = []
    app.before_request(
        lambda: seen.append(getattr(current_principal(), "tenant", None))
    )
    assert Wire(app, token).value("where") == {"tenant": tenant}
    assert seen == [tenant]


@pytest.mark.parametrize("listed", [["acme"], {1: "Acme"}, {"": "Acme"}, None])
def test_bad_loader(listed):
    """A loader that returns anything but names by string lets nobody in."""
    app, mcp = serve(None)
    mcp.tenant_loader(lambda user: listed)
    mcp.principal_loader(lambda: Principal("ann"))

    with app.test_request_context(), pytest.raises(ConfigurationError, match="dict"):
        mcp.context()


@pytest.mark.parametrize("tenant", [7, "", b"acme"])
def test_tenant_is_text(tenant):
    """A principal's tenant is a string that is not empty."""
    with pytest.raises(ConfigurationError, match="tenant must be a string"):
        Principal("ann", tenant=tenant)
