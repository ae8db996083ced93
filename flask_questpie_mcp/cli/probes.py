"""What ``flask mcp check`` learns by trying the app. No handler runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

from ..auth.challenge import metadata_paths
from ..context import Context
from ..errors import ConfigurationError, logger
from ..server.state import State
from ..transports.authority import Authority
from ..transports.inprocess import LocalConnection, base_url
from .inspections import Inspection
from .output import Finding
from .requests import SKIP_THE_HOOK, Failed, Intercepted, look


def stranger(state: State) -> Iterator[Finding]:
    """What a caller without a login meets: the app's hooks, and then the rules."""

    def open_writes(ctx: Context) -> list[str]:
        if not (state.settings.http and state.settings.allow_anonymous):
            return []

        tools = state.flags.read().select(state.runtime.catalog.tools.values())
        writes = [tool for tool in tools if not tool.operation.read_only]
        return [tool.name for tool in writes if tool.operation.access.allows(ctx)]

    try:
        names = look(LocalConnection(state, Authority(), streams=False), open_writes)
    except Intercepted as answer:
        yield _intercepted(answer, state)
    except Failed as error:
        yield Finding(
            "error",
            "request",
            f"A request without a login failed with {error.message}",
            "Mend the hook or the store that the log on stderr names.",
        )
    else:
        for name in names:
            yield Finding(
                "warning",
                "anonymous",
                f"Anyone on the network may call {name!r}, which can write.",
                "Give it access=authenticated, or read_only=True if it only reads.",
            )


def metadata(state: State) -> Iterator[Finding]:
    if not (state.settings.oauth_issuer and state.settings.http):
        return

    path = metadata_paths(state.settings)[0]

    try:
        response = state.app.test_client().get(path, base_url(state), buffered=True)
        status = response.status_code
    except Exception:  # An app in debug mode lets it through.
        logger.exception("The request for the OAuth metadata failed.")
        status = 500

    if status != 200:
        yield Finding(
            "error",
            "hook",
            f"The app answers {status} for {path}, so no client can find out where to"
            " sign in.",
            f"A request hook is in the way. {SKIP_THE_HOOK}",
        )


def database(state: State) -> Iterator[Finding]:
    if not (state.declared.collections or state.declared.globals):
        return

    try:
        with state.app.app_context():
            state.database.session()
    except ConfigurationError as error:
        yield Finding("error", "database", str(error))


def _intercepted(answer: Intercepted, state: State) -> Finding:
    if answer.location is None:
        # Such a hook may well know a token's user, and be right to refuse the rest.
        return Finding(
            "warning",
            "hook",
            f"A request hook answers {answer.status} in the endpoint's place when"
            " nobody is logged in.",
            SKIP_THE_HOOK,
        )

    target = urlsplit(answer.location)
    fix = SKIP_THE_HOOK

    if target.path.rstrip("/").endswith(state.settings.url_path):
        fix = f"Set MCP_PUBLIC_URL to the URL that the app wants, {answer.location!r}."

    page = target._replace(query="").geturl()
    message = f"A request hook redirects the endpoint to {page}, where no client goes."
    return Finding("error", "hook", message, fix)


PROBES: Sequence[Inspection] = (stranger, metadata, database)
