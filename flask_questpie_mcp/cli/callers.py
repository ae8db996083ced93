"""Loading the app, and the flags that say as whom a command acts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import click
from flask import Flask
from flask.cli import ScriptInfo

from ..auth.callers import Unauthenticated
from ..context import Principal
from ..errors import ConfigurationError
from ..server.state import State, state_of
from ..settings import Settings
from ..transports.authority import Authority
from ..transports.inprocess import LocalConnection

# Flask would fill these from the environment, and authority is never ambient.
_option = partial(click.option, allow_from_autoenv=False)


@contextmanager
def explained() -> Iterator[None]:
    """Show a mistake in the set-up as its message, without a traceback."""
    try:
        yield
    except ConfigurationError as error:
        raise click.ClickException(str(error)) from error


def described(error: BaseException) -> str:
    """An exception's type, and the first line of its text."""
    return ": ".join([type(error).__name__, *str(error).splitlines()[:1]])


def script_info() -> ScriptInfo:
    return click.get_current_context().ensure_object(ScriptInfo)


def load_app() -> Flask:
    """Import the app. Claim stdout first, since importing may print."""
    return script_info().load_app()


def load_state() -> State:
    return state_of(load_app())


@dataclass(frozen=True)
class AuthorityFlags:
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
                "Say who the caller is, with exactly one of --user ID, --anonymous and"
                " --trusted-maintenance (or, in config, MCP_STDIO_USER or"
                " MCP_STDIO_TRUSTED_MAINTENANCE)."
            )

        if user is not None:
            scopes = " ".join(self.scopes) if self.scopes else None
            return Authority(Principal(user, scopes=scopes))

        if self.scopes:
            raise click.UsageError("--scope goes only with --user.")

        return Authority(system=maintenance)

    def arguments(self) -> list[str]:
        """The flags, as they were given."""
        return [
            *(() if self.user is None else ("--user", self.user)),
            *(word for scope in self.scopes for word in ("--scope", scope)),
            *["--anonymous"] * self.anonymous,
            *["--trusted-maintenance"] * self.trusted_maintenance,
        ]

    def connect(self, state: State, *, streams: bool = True) -> LocalConnection:
        authority = self.authority(state.settings)
        connection = LocalConnection(state, authority, streams=streams)

        try:
            connection.verify()
        except Unauthenticated:
            outcome = "gives no active user"
        except Exception as error:
            if authority.principal is None or isinstance(error, ConfigurationError):
                raise

            outcome = f"raises ({described(error)})"
        else:
            return connection

        assert authority.principal is not None
        raise click.ClickException(
            f"The user loader {outcome} for {authority.principal.id!r}. --user takes"
            " the id that the loader does."
        )


def authority_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags to a command, which gets them as ``flags``."""

    @_option("--user", metavar="ID", help="Act as the user with this id.")
    @_option(
        "--scope",
        "scopes",
        multiple=True,
        metavar="SCOPE",
        help="Hold only this scope. Repeat it for more.",
    )
    @_option("--anonymous", is_flag=True, help="Act as nobody.")
    @_option(
        "--trusted-maintenance",
        is_flag=True,
        help="Skip access functions and scopes, but not the release.",
    )
    @wraps(command)
    def with_flags(
        user: str | None,
        scopes: Sequence[str],
        anonymous: bool,
        trusted_maintenance: bool,
        **rest: Any,
    ) -> None:
        command(
            flags=AuthorityFlags(user, scopes, anonymous, trusted_maintenance), **rest
        )

    return with_flags
