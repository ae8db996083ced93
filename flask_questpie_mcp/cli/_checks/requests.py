"""The checks of ``flask mcp check`` that send requests. No handler runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

from sqlalchemy.exc import SQLAlchemyError

from ...auth.oauth_discovery import metadata_paths
from ...context import Context
from ...errors import ConfigurationError
from ...server.state import Endpoint
from ...transports.inprocess import Authority, LocalClient
from .._findings import Finding
from .._output import describe_error
from .._requests import (
    SKIP_HOOK_FIX,
    RequestFailed,
    RequestIntercepted,
    http_request,
    run_in_context,
)
from .static import Check


def anonymous_request(endpoint: Endpoint) -> Iterator[Finding]:
    """Check how the app's hooks and rules treat an unauthenticated request."""

    def open_writes(ctx: Context) -> list[str]:
        if not (endpoint.settings.http and endpoint.settings.allow_anonymous):
            return []

        tools = endpoint.flags.read().select(endpoint.catalog.tools.values())
        writes = [tool for tool in tools if not tool.operation.read_only]
        return [tool.name for tool in writes if tool.operation.access.allows(ctx)]

    try:
        names = run_in_context(
            LocalClient(endpoint, Authority(), can_stream=False), open_writes
        )
    except RequestIntercepted as response:
        yield _intercepted(response, endpoint)
    except RequestFailed as error:
        yield Finding(
            "error",
            "request",
            f"An unauthenticated request failed with {error.message}",
            "Fix the hook or store named in the log on stderr.",
        )
    else:
        for name in names:
            yield Finding(
                "warning",
                "anonymous",
                f"Anyone on the network may call {name!r}, which can write.",
                "Give it access=authenticated, or read_only=True if it only reads.",
            )


def oauth_metadata(endpoint: Endpoint) -> Iterator[Finding]:
    if not (endpoint.settings.issuer and endpoint.settings.http):
        return

    path = metadata_paths(endpoint.settings)[0]
    status, _ = http_request(endpoint, "GET", path)

    if status != 200:
        yield Finding(
            "error",
            "hook",
            f"The app returns {status} for {path}, so clients can't discover where to"
            " sign in.",
            f"A request hook blocks it. {SKIP_HOOK_FIX}",
        )


def database(endpoint: Endpoint) -> Iterator[Finding]:
    if not (endpoint.declared.collections or endpoint.declared.globals):
        return

    try:
        with endpoint.app.app_context():
            endpoint.database.session()
    except ConfigurationError as error:
        yield Finding("error", "database", str(error))


def tables(endpoint: Endpoint) -> Iterator[Finding]:
    if not endpoint.tables.enabled:
        return

    try:
        with endpoint.app.app_context():
            missing = endpoint.tables.missing()
    except (ConfigurationError, SQLAlchemyError) as error:
        text = f"The extension's tables can't be reached. {describe_error(error)}"
        yield Finding("error", "tables", text)
    else:
        if missing:
            text = f"The database lacks {', '.join(missing)}."
            yield Finding("error", "tables", text, endpoint.tables.how_to_add(missing))


def sign_in(endpoint: Endpoint) -> Iterator[Finding]:
    if endpoint.settings.sign_in:
        from .sign_in import check_sign_in

        yield from check_sign_in(endpoint)


def _intercepted(response: RequestIntercepted, endpoint: Endpoint) -> Finding:
    if response.location is None:
        # Only a warning: the hook may accept tokens and rightly refuse other callers.
        return Finding(
            "warning",
            "hook",
            f"A request hook returns {response.status} to unauthenticated requests"
            " before they reach the endpoint.",
            SKIP_HOOK_FIX,
        )

    target = urlsplit(response.location)
    fix = SKIP_HOOK_FIX

    if target.path.rstrip("/").endswith(endpoint.settings.url_path):
        fix = f"Set MCP_PUBLIC_URL to the redirect target, {response.location!r}."

    page = target._replace(query="").geturl()
    message = f"A request hook redirects the endpoint to {page}, so clients fail."
    return Finding("error", "hook", message, fix)


REQUEST_CHECKS: Sequence[Check] = (
    anonymous_request,
    oauth_metadata,
    database,
    tables,
    sign_in,
)
