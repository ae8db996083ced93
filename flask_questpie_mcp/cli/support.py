"""What the commands share: the caller, output, requests to the app and findings.

Results go to stdout, and everything else to stderr, including whatever the app prints.
:func:`send` makes an MCP request inside the process, through the same supervisor as any
other.
"""

from __future__ import annotations

import json
import logging
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, Literal, TypeVar
from urllib.parse import urlsplit

import click
import msgspec
from flask import Flask
from flask.cli import ScriptInfo
from werkzeug.datastructures import Headers

from ..auth.callers import TenantMissing, TenantRefused, Unauthenticated
from ..auth.rules import RuleFault
from ..config import BUDGETS, Settings
from ..context import Context, Principal
from ..errors import LOGGER_NAME, ConfigurationError, logger
from ..protocol.messages import Message, modern_request, parse_message
from ..server.call import Call, Client, Handler, Outcome
from ..server.endpoint import Endpoint, endpoint_of
from ..server.methods import dispatch
from ..server.pipeline import run_function
from ..server.supervisor import drain, supervise
from ..transports.inprocess import Authority, LocalClient, base_url
from ..transports.stdio import claim_stdout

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
    tenant: str | None = None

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
            return Authority(Principal(user, scopes=scopes, tenant=self.tenant))

        if self.scopes or self.tenant is not None:
            option = "--scope" if self.scopes else "--tenant"
            raise click.UsageError(f"{option} can only be used with --user.")

        return Authority(system=maintenance)

    def arguments(self) -> list[str]:
        """Return the options as command-line arguments."""
        return [
            *(() if self.user is None else ("--user", self.user)),
            *(() if self.tenant is None else ("--tenant", self.tenant)),
            *(word for scope in self.scopes for word in ("--scope", scope)),
            *["--anonymous"] * self.anonymous,
            *["--trusted-maintenance"] * self.trusted_maintenance,
        ]

    def connect(self, endpoint: Endpoint, *, can_stream: bool = True) -> LocalClient:
        authority = self.authority(endpoint.settings)
        client = LocalClient(endpoint, authority, can_stream=can_stream)

        try:
            client.verify()
        except TenantMissing as error:
            listed = ", ".join(f"{key} ({name})" for key, name in error.tenants.items())
            raise click.ClickException(
                f"This user has several tenants. Pass --tenant one of: {listed}."
                if listed
                else "The tenant loader lists no tenant for this user."
            ) from None
        except TenantRefused:
            raise click.ClickException(
                f"The tenant loader doesn't list {self.tenant!r} for this user. Pass"
                " --tenant a key of the dict that it returns."
            ) from None
        except Unauthenticated:
            outcome = "returned no active user"
        except Exception as error:
            if authority.principal is None or isinstance(error, ConfigurationError):
                raise

            outcome = f"raised ({describe_exception(error)})"
        else:
            return client

        assert authority.principal is not None
        raise click.ClickException(
            f"The user loader {outcome} for {authority.principal.id!r}. Pass --user an"
            " id that the loader accepts, or set another with '@mcp.user_loader'."
        )


def caller_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the caller options to a command, passed to it as ``caller``."""

    @caller_option("--user", metavar="ID", help="Act as the user with this id.")
    @caller_option("--tenant", help="Act in this one of the user's tenants.")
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
        tenant: str | None,
        **rest: Any,
    ) -> None:
        caller = CallerOptions(user, scopes, anonymous, trusted_maintenance, tenant)
        command(caller=caller, **rest)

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


LINE_WIDTH = 88


@contextmanager
def result_writer() -> Iterator[Callable[[str], None]]:
    """Yield a function that writes to stdout. Other output goes to stderr."""
    with claim_stdout() as output, report_config_errors():

        def write(text: str) -> None:
            output.write(text.encode(errors="backslashreplace") + b"\n")
            output.flush()

        yield write


@contextmanager
def report_config_errors() -> Iterator[None]:
    """Show a configuration error as a message, without a traceback."""
    try:
        yield
    except ConfigurationError as error:
        raise click.ClickException(str(error)) from error


def describe_fault(fault: RuleFault) -> str:
    cause = "" if fault.error is None else f" {describe_exception(fault.error)}"
    return fault.message() + cause


def describe_exception(error: BaseException) -> str:
    """Return the exception's type and the first line of its message."""
    return ": ".join([type(error).__name__, *str(error).splitlines()[:1]])


def echo_err(text: str) -> None:
    """Print a message to stderr."""
    click.echo(text, err=True)


def format_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_table(rows: Sequence[Sequence[str | int]]) -> str:
    """Align the columns, right-aligning numbers."""
    columns = []

    for column in zip(*rows, strict=True):
        cells = [_format_cell(cell) for cell in column]
        pad = str.rjust if any(isinstance(c, int) for c in column) else str.ljust
        width = max(map(len, cells))
        columns.append([pad(cell, width) for cell in cells])

    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def _format_cell(cell: str | int) -> str:
    if isinstance(cell, int):
        return f"{cell:,}"

    # Ids come from outside, and must not move the terminal's cursor.
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in cell)


T = TypeVar("T")

SKIP_HOOK_FIX = (
    "Skip its login check where request.blueprint == 'mcp': the endpoint does its"
    " own authentication."
)


class RequestFailed(click.ClickException):
    """The request returned an error."""

    def __init__(
        self, code: str, text: str, rpc_error: dict[str, Any] | None = None
    ) -> None:
        super().__init__(f"{code}: {text}")
        self.code = code
        #: The JSON-RPC error object, unless it was a tool's result.
        self.rpc_error = rpc_error or {}


class RequestIntercepted(click.ClickException):
    """One of the app's request hooks responded before the endpoint was reached."""

    def __init__(self, status: str, location: str | None) -> None:
        super().__init__(
            f"A request hook returned {status} before the endpoint was reached. If it"
            " should allow this caller, make it check 'current_principal()'."
        )
        self.status = status
        self.location = location


def send(
    client: Client,
    method: str,
    params: dict[str, Any] | None = None,
    handler: Handler = dispatch,
) -> dict[str, Any]:
    """Return the result, or raise ``RequestFailed`` or ``RequestIntercepted``."""
    reached = False

    def handle(call: Call) -> Outcome:
        nonlocal reached
        reached = True
        return handler(call)

    reply = drain(supervise(Call(client, request(method, params), handle)))

    if reply.http_response is not None and not reached:
        status, headers, _ = reply.http_response
        raise RequestIntercepted(status, Headers(headers).get("Location"))

    body = msgspec.json.decode(reply.body)

    if "error" in body:
        raise RequestFailed(str(reply.code), body["error"]["message"], body["error"])

    result: dict[str, Any] = body["result"]

    if result.get("isError"):
        texts = (block["text"] for block in result["content"] if "text" in block)
        raise RequestFailed(reply.code or "tool_error", "\n".join(texts))

    return result


def run_in_context(client: Client, function: Callable[[Context], T]) -> T:
    """Call ``function`` with the caller's context, inside a tools/list request."""
    results: list[T] = []

    def handler(call: Call) -> Outcome:
        results.append(run_function(call, function))
        return call.reply({})

    send(client, "tools/list", handler=handler)
    return results[0]


def request(method: str, params: dict[str, Any] | None = None) -> Message:
    """Build a message in the newest revision."""
    body = msgspec.json.encode(modern_request(1, method, params))
    message = parse_message(body, BUDGETS["max_value_nodes"][1])

    if message.error is not None:
        raise RequestFailed(message.error.code, message.error.message)

    return message


def http_request(endpoint: Endpoint, method: str, path: str) -> tuple[int, Any]:
    """Make an ordinary request of the app. Return its status and its JSON, if any."""
    client = endpoint.app.test_client()

    try:
        response = client.open(path, base_url(endpoint), method=method, buffered=True)
    except Exception:  # An app in debug mode propagates exceptions.
        logger.exception("The request for %s failed.", path)
        return 500, None

    return response.status_code, response.get_json(silent=True)


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "error"]
    #: What was checked, in one word.
    check: str
    message: str
    fix: str | None = None


def format_findings(findings: Sequence[Finding]) -> str:
    """Format each finding with its fix, followed by the totals."""
    width = max((len(finding.check) for finding in findings), default=0)
    lines = []

    for finding in findings:
        head = f"{finding.level:7}  {finding.check:{width}}  "
        lines.append(_wrap(head, finding.message))

        if finding.fix:
            lines.append(_wrap(" " * len(head), f"Fix: {finding.fix}"))

    levels = [finding.level for finding in findings]
    errors, warnings = (pluralize(levels.count(n), n) for n in ("error", "warning"))
    return "\n".join([*lines, *[""] * bool(lines), f"{errors}, {warnings}."])


def exit_on_findings(findings: Sequence[Finding], strict: bool) -> None:
    failing = ("error", "warning") if strict else ("error",)

    if any(finding.level in failing for finding in findings):
        click.get_current_context().exit(1)


def _wrap(head: str, text: str) -> str:
    # Don't break names and URLs, so that they can be copied.
    return textwrap.fill(
        text,
        LINE_WIDTH,
        initial_indent=head,
        subsequent_indent=" " * len(head),
        break_long_words=False,
        break_on_hyphens=False,
    )


@contextmanager
def redirect_log(handler: logging.Handler) -> Iterator[None]:
    """Send the extension's log to ``handler`` only. Call it after loading the app."""
    logger = logging.getLogger(LOGGER_NAME)
    level, propagate = logger.level, logger.propagate
    logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))
    logger.propagate = False
    logger.addHandler(handler)

    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Whole words, so that 'keywords', 'hashtag' and 'secretary' pass.
_SECRET = re.compile(
    r".*pass(word|wd|phrase|code).*"
    r"|.*(token|secret|credential)s?"
    r"|.*hash(ed|es)?"
    r"|(api|access|auth|private|secret|session)?keys?"
    r"|pass|pwd?|salt|[ht]?otp|jwt|uniquifier"
)


def looks_secret(name: str) -> bool:
    return any(_SECRET.fullmatch(word.lower()) for word in _WORD.findall(name))
