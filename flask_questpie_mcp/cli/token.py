"""``flask mcp token``: create personal tokens, and list and revoke connections."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime

import click
import msgspec

from ..context import Principal
from ..errors import ConfigurationError
from ..server.endpoint import Endpoint
from ..signin.connections import list_connections
from ..signin.connections import revoke as revoke_connections
from ..signin.tokens import MAX_PERSONAL_DAYS, create_token
from .support import (
    CallerOptions,
    caller_option,
    echo_err,
    format_json,
    format_table,
    json_option,
    load_endpoint,
    pluralize,
    result_writer,
)

_HEADINGS = ("ID", "USER", "KIND", "NAME", "LAST USED", "EXPIRES", "SCOPES", "TENANT")
_NEEDS_SIGN_IN = """\
This command needs sign-in, which needs:
  - MCP_SIGN_IN = True
  - MCP_PUBLIC_URL, the endpoint's URL, such as 'http://127.0.0.1:5000/mcp'
  - SECRET_KEY
  - Authlib 1.6 or later: pip install 'flask-questpie-mcp[oauth]'
  - its tables, from your migrations or 'flask mcp init-db'"""


@click.group()
def token() -> None:
    """Create personal tokens, and list and revoke connections."""


@token.command()
@caller_option("--user", metavar="ID", required=True, help="The token's user.")
@caller_option("--tenant", help="The token's tenant, if its user has several.")
@caller_option(
    "--scope",
    "scopes",
    multiple=True,
    metavar="SCOPE",
    help="Give it this scope. Can be repeated. The default is every scope.",
)
@click.option("--name", default="Command line", help="What the user sees it listed as.")
@click.option(
    "--days",
    type=click.IntRange(1, MAX_PERSONAL_DAYS),
    default=30,
    show_default=True,
    help="When it expires.",
)
def create(
    user: str, tenant: str | None, scopes: Sequence[str], name: str, days: int
) -> None:
    """Print a new personal token. It has no login's session or claims."""
    with result_writer() as write:
        endpoint = _load_endpoint()
        CallerOptions(user, (), False, False, tenant).connect(endpoint)
        principal = Principal(user, tenant=tenant)
        chosen = " ".join(scopes or endpoint.catalog.scopes())

        try:
            write(create_token(endpoint, principal, name, chosen, days))
        except ConfigurationError as error:
            raise click.UsageError(str(error)) from None

        echo_err(f"It expires in {pluralize(days, 'day')}, and won't be shown again.")


@token.command("list")
@caller_option("--user", metavar="ID", help="List only this user's.")
@caller_option("--tenant", help="List only this tenant's.")
@json_option
def list_(user: str | None, tenant: str | None, as_json: bool) -> None:
    """List personal tokens and OAuth connections. No secret is printed."""
    with result_writer() as write:
        endpoint = _load_endpoint()

        with endpoint.app.app_context():
            found = list_connections(endpoint, user, tenant)

        if as_json:
            write(format_json(msgspec.to_builtins(found)))
        elif found:
            rows = [
                (
                    *(each.id, each.principal_id, each.kind, each.name),
                    *map(_format_time, (each.last_used_at, each.expires_at)),
                    " ".join(each.scopes) or "-",
                    each.tenant or "-",
                )
                for each in found
            ]
            end = None if any(each.tenant for each in found) else -1
            write(format_table([row[:end] for row in (_HEADINGS, *rows)]))
        else:
            echo_err("There are no tokens or connections.")


@token.command()
@click.argument("id", required=False)
@caller_option("--user", metavar="ID", help="Revoke all of this user's.")
@caller_option("--tenant", help="Revoke all of this tenant's.")
def revoke(id: str | None, user: str | None, tenant: str | None) -> None:
    """Revoke a token or a connection, by the ID that 'list' shows."""
    if (id is None) == (user is None and tenant is None):
        raise click.UsageError("Give either an ID or --user, --tenant or both.")

    with result_writer() as write:
        endpoint = _load_endpoint()

        with endpoint.app.app_context():
            count = revoke_connections(endpoint, user, tenant, id)

        if id is not None and not count:
            # Not echoed, in case it is the token itself.
            raise click.ClickException(
                "No connection has that ID. 'flask mcp token list' shows them."
            )

        write(f"Revoked {pluralize(count, 'connection')}.")


def _load_endpoint() -> Endpoint:
    endpoint = load_endpoint()

    if not endpoint.settings.sign_in:
        raise click.ClickException(_NEEDS_SIGN_IN)

    return endpoint


def _format_time(time: datetime | None) -> str:
    return "-" if time is None else f"{time:%Y-%m-%d %H:%M}Z"
