"""Servers on loopback for the doctor, and the proxies that break them."""

import contextlib

from werkzeug.wrappers import Request

from flask_questpie_mcp import authenticated
from tests.support.apps import bare_app, load_token
from tests.support.issuer import serve_in_thread

from .running import invoke


@contextlib.contextmanager
def deployed(issuer=None, proxy=None, setup=None, **config):
    """Yield the endpoint's URL. Without an issuer, tokens are those of ``make_app``.

    ``proxy(request, app)`` gives the WSGI app that answers, or ``None`` to pass.
    """

    def front(environ, start_response):
        answer = proxy(Request(environ), app) if proxy else None
        return (answer or app)(environ, start_response)

    with serve_in_thread(front) as origin:
        if issuer is not None:
            oauth = {"MCP_OAUTH_ISSUER": issuer.url, "MCP_PUBLIC_URL": f"{origin}/mcp"}
            config = oauth | config

        app, mcp = bare_app("deployed", **config)
        mcp.tool("me", access=authenticated, scopes=False)(lambda args, ctx: "")

        if issuer is None:
            mcp.token_loader(load_token)

        if setup is not None:
            setup(app)

        yield f"{origin}/mcp"


def dropping(header):
    """A proxy that loses a request header."""

    def proxy(request, app):
        request.environ.pop("HTTP_" + header.upper().replace("-", "_"), None)

    return proxy


def doctor(url, *args):
    return invoke(None, "doctor", url, "--json", *args).json["findings"]


def problem(url, *args):
    """The one finding that is not ok, as a line."""
    (found,) = [each for each in doctor(url, *args) if each["level"] != "ok"]
    return "{level} {check}: {message} Fix: {fix}".format(**found)
