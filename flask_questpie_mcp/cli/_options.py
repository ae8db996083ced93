"""What commands share on the command line: the app, the caller and common options."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any
from urllib.parse import urlsplit

import click
from flask import Flask
from flask.cli import ScriptInfo

from ..auth.callers import Unauthenticated
from ..context import Principal
from ..errors import ConfigurationError
from ..server.state import Endpoint, endpoint_of
from ..settings import Settings
from ..transports.inprocess import Authority, LocalClient
from ._output import describe_error

# Flask fills options from environment variables, which must not choose the caller.
caller_option = partial(click.option, allow_from_autoenv=False)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
strict_option = click.option("--strict", is_flag=True, help="Exit 1 on a warning too.")


def script_info() -> ScriptInfo:
    return click.get_current_context().ensure_object(ScriptInfo)


def load_app() -> Flask:
    """Import the app. Redirect stdout first, because importing it may print."""
    return script_info().load_app()


def load_endpoint() -> Endpoint:
    return endpoint_of(load_app())


@dataclass(frozen=True)
class CallerOptions:
    user: str | None
    scopes: Sequence[str]
    anonymous: bool
    trusted_maintenance: bool

    def authority(self, settings: Settings) -> Authority:
        user, maintenance = self.user, self.trusted_maintenance

        if user is None and not (self.anonymous or maintenance or self.scopes):
            user, maintenance = settings.stdio_user, settings.stdio_trusted_maintenance

        if (user is not None) + self.anonymous + maintenance != 1 or user == "":
            raise click.UsageError(
                "Specify the caller with exactly one of --user ID, --anonymous and"
                " --trusted-maintenance (or, in config, MCP_STDIO_USER or"
                " MCP_STDIO_TRUSTED_MAINTENANCE)."
            )

        if user is not None:
            scopes = " ".join(self.scopes) if self.scopes else None
            return Authority(Principal(user, scopes=scopes))

        if self.scopes:
            raise click.UsageError("--scope can only be used with --user.")

        return Authority(system=maintenance)

    def arguments(self) -> list[str]:
        """Return the options as command-line arguments."""
        return [
            *(() if self.user is None else ("--user", self.user)),
            *(word for scope in self.scopes for word in ("--scope", scope)),
            *["--anonymous"] * self.anonymous,
            *["--trusted-maintenance"] * self.trusted_maintenance,
        ]

    def connect(self, endpoint: Endpoint, *, can_stream: bool = True) -> LocalClient:
        authority = self.authority(endpoint.settings)
        client = LocalClient(endpoint, authority, can_stream=can_stream)

        try:
            client.verify()
        except Unauthenticated:
            outcome = "returned no active user"
        except Exception as error:
            if authority.principal is None or isinstance(error, ConfigurationError):
                raise

            outcome = f"raised ({describe_error(error)})"
        else:
            return client

        assert authority.principal is not None
        raise click.ClickException(
            f"The user loader {outcome} for {authority.principal.id!r}. Pass --user an"
            " id that the loader accepts."
        )


def caller_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the caller options to a command, passed to it as ``caller``."""

    @caller_option("--user", metavar="ID", help="Act as the user with this id.")
    @caller_option(
        "--scope",
        "scopes",
        multiple=True,
        metavar="SCOPE",
        help="Limit the user to this scope. Can be repeated.",
    )
    @caller_option("--anonymous", is_flag=True, help="Act as an anonymous caller.")
    @caller_option(
        "--trusted-maintenance",
        is_flag=True,
        help="Skip access rules and scopes. Only released tools are available.",
    )
    @wraps(command)
    def wrapper(
        user: str | None,
        scopes: Sequence[str],
        anonymous: bool,
        trusted_maintenance: bool,
        **rest: Any,
    ) -> None:
        command(
            caller=CallerOptions(user, scopes, anonymous, trusted_maintenance), **rest
        )

    return wrapper


def endpoint_url(
    ctx: click.Context, param: click.Parameter, value: str | None
) -> str | None:
    """Validate a URL option. Errors omit the value, which may contain a password."""
    if value is None:
        return None

    url = value.strip()

    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False

    if not (valid and url.isprintable()) or " " in url:
        raise click.BadParameter("Use a full URL, such as https://example.com/mcp.")

    if "@" in parts.netloc:
        raise click.BadParameter("Remove the username and password from the URL.")

    return url
