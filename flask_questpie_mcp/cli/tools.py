"""``flask mcp tools``, ``call``, ``rules``, ``scopes`` and ``stdio``.

They show what the app offers, and use it as a given caller. They also say why a tool is
hidden, which clients are never told.
"""

from __future__ import annotations

import logging
import os
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import click
import msgspec
import sqlalchemy as sa
from flask.cli import load_dotenv
from sqlalchemy.exc import CompileError, SQLAlchemyError

from ..auth.rules import allows, collect_faults, holds, passes
from ..catalog import Catalog
from ..collections.access import Verdict, link_verdict, verdict
from ..collections.calls import runs_members
from ..collections.entities import Entity
from ..collections.filter_sql import query_filter
from ..config import MAX_MESSAGE_BYTES
from ..context import Context
from ..errors import suggest
from ..operation import Flags, Tool
from ..protocol.errors import INVALID_PARAMS, MISSING_REQUIRED_CLIENT_CAPABILITY
from ..release import possible_tools, shared_tool_name
from ..transports.inprocess import LocalClient
from ..transports.stdio import StdioServer, claim_stdin, claim_stdout
from .support import (
    CallerOptions,
    RequestFailed,
    caller_options,
    describe_exception,
    describe_fault,
    echo_err,
    format_json,
    format_table,
    json_option,
    load_endpoint,
    pluralize,
    redirect_log,
    report_config_errors,
    result_writer,
    run_in_context,
    script_info,
    send,
)


@click.command()
@click.option(
    "--all", "show_all", is_flag=True, help="Also list hidden tools, and why."
)
@json_option
@caller_options
def tools(caller: CallerOptions, show_all: bool, as_json: bool) -> None:
    """List the tools that a caller can see.

    In the JSON, each has name, scopes, bytes, hidden (the reason, or null) and
    definition, which is what a client gets.
    """
    with result_writer() as write:
        client = caller.connect(load_endpoint(), can_stream=False)
        catalog = client.endpoint.catalog
        seen = {tool["name"]: tool for tool in send(client, "tools/list")["tools"]}
        hidden = hidden_tools(client) if show_all else {}
        rows = [
            _row(catalog, name, seen.get(name), hidden.get(name))
            for name in seen | hidden
        ]

        if as_json:
            write(format_json(rows))
            return

        if rows:
            write(_table(rows))

        size = sum(row["bytes"] or 0 for row in rows)
        hint = "" if seen or show_all else " Add --all to see what is hidden, and why."
        echo_err(
            f"This caller sees {pluralize(len(seen), 'tool')}, {size:,} bytes.{hint}"
        )


def _row(
    catalog: Catalog,
    name: str,
    definition: Mapping[str, Any] | None,
    reason: str | None,
) -> dict[str, Any]:
    tool = catalog.tools.get(name)
    return {
        "name": name,
        "scopes": list(tool.operation.access.scopes.needed) if tool else [],
        "bytes": len(msgspec.json.encode(definition)) if definition else None,
        "hidden": None if definition else reason,
        "definition": definition,
    }


def _table(rows: Sequence[Mapping[str, Any]]) -> str:
    cells = [
        (row["name"], " ".join(row["scopes"]) or "-", row["bytes"] or "-", _about(row))
        for row in rows
    ]
    return format_table([("TOOL", "SCOPES", "BYTES", "ABOUT"), *cells])


def _about(row: Mapping[str, Any]) -> str:
    if row["hidden"]:
        return f"hidden: {row['hidden']}"

    description = row["definition"].get("description") or ""
    return textwrap.shorten(description, 48, placeholder="...")


def hidden_tools(client: LocalClient) -> dict[str, str]:
    """Map each declared tool that the caller can't see to the reason."""
    endpoint = client.endpoint
    catalog = endpoint.catalog

    # The listing or the call has logged the broken rules that concern it.
    @collect_faults()
    def reasons(ctx: Context) -> dict[str, str]:
        flags, tools = endpoint.flags.read(), catalog.tools
        found = {name: _reason(tool, flags, ctx) for name, tool in tools.items()}
        found |= {
            name: _reason(tool, flags, ctx) or f"use {shared_tool_name(tool.verb)}"
            for name, tool in catalog.replaced.items()
        }
        return {name: reason for name, reason in found.items() if reason}

    return run_in_context(client, reasons) | {
        name: f"not released in MCP_{kind.upper()}"
        for name, kind in possible_tools(catalog.declared).items()
        if name not in catalog.tools and name not in catalog.replaced
    }


def _reason(tool: Tool, flags: Flags, ctx: Context) -> str | None:
    access = tool.operation.access

    if not flags.offers(tool.name):
        change = "removed" if flags.removed(tool.name) else "disabled"
        return f"{change} through mcp.get_tool()"

    if runs_members(tool):
        return None if access.allows(ctx) else "no collection allows it"

    if not passes(access.release_rule, ctx):
        return f"its rule in MCP_{tool.kind.upper()}S denies"

    if access.rule is False:
        return "its access is False"

    if not allows(access.rule, ctx):
        return "its access rule denies"

    missing = [
        scope
        for scope in access.scopes.needed
        if not holds(replace(access.scopes, needed=(scope,)), ctx)
    ]
    return f"the caller lacks {' '.join(missing)}" if missing else None


@click.command()
@click.argument("tool")
@click.argument("arguments", metavar="[JSON]", default="{}")
@caller_options
def call(caller: CallerOptions, tool: str, arguments: str) -> None:
    """Call a tool and print its result.

    JSON is an object of arguments, or - to read one from standard input.

    A structured result is printed as JSON. Without one, text is printed unchanged. A
    failure prints its code and text on stderr, where the extension also logs.
    """
    name = click.format_filename(tool)  # Bytes that aren't UTF-8 can't be sent.
    params = {"name": name, "arguments": _read_arguments(arguments)}

    with result_writer() as write:
        client = caller.connect(load_endpoint(), can_stream=False)
        # This process would exit before a task had run.
        client.features -= {"extensions"}

        try:
            with redirect_log(logging.StreamHandler()):
                _print_result(send(client, "tools/call", params), write)
        except RequestFailed as error:
            hint = _hint(error, name, client)
            raise click.ClickException(error.message + hint) from None


def _read_arguments(given: str) -> dict[str, Any]:
    data = os.fsencode(given)

    if given == "-":
        data = sys.stdin.buffer.read(MAX_MESSAGE_BYTES + 1)

    if len(data) > MAX_MESSAGE_BYTES:
        raise RequestFailed("input_too_large", "The arguments are over 2 MiB.")

    try:
        return msgspec.json.decode(data.decode("utf-8-sig"), type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise click.UsageError(
            f"The arguments must be a JSON object, such as '{{\"id\": 1}}'. {error}."
        ) from None


def _print_result(result: Mapping[str, Any], write: Callable[[str], None]) -> None:
    if "structuredContent" not in result:
        for block in result["content"]:
            write(block["text"] if block["type"] == "text" else format_json(block))

        return

    write(format_json(result["structuredContent"]))

    # The first block repeats the result. The others are notes for the model.
    for block in result["content"][1:]:
        if block["type"] == "text":
            echo_err(block["text"])


def _hint(error: RequestFailed, name: str, client: LocalClient) -> str:
    rpc_code = error.rpc_error.get("code")

    if rpc_code == MISSING_REQUIRED_CLIENT_CAPABILITY:
        is_task = "extensions" in error.rpc_error["data"]["requiredCapabilities"]
        reason = "runs in the background" if is_task else "asks the user for input"
        return f"\nThe tool {reason}. Call it from an MCP client."

    if (rpc_code, error.code) != (INVALID_PARAMS, "access_denied"):
        return ""

    hidden = hidden_tools(client)

    if name in hidden:
        return f"\n{name!r} is hidden: {hidden[name]}."

    known = [*client.endpoint.catalog.tools, *hidden]
    return "" if name in known else f"\nThere is no {name!r}.{suggest(name, known)}"


@click.command()
@click.argument("name", required=False)
@json_option
@caller_options
def rules(caller: CallerOptions, name: str | None, as_json: bool) -> None:
    """Show each row rule's SQL for a caller, and how many rows it admits.

    NAME is a collection or a global. Without it, all of them are shown.

    All counts share one MCP_TIMEOUT_MS, so with large tables give a name. In the JSON,
    each rule has kind, name, action, result (true, false, or null for SQL), sql,
    admitted, total and error.
    """
    with result_writer() as write:
        client = caller.connect(load_endpoint(), can_stream=False)
        entities = client.endpoint.catalog.registry.all_entities()
        names = [entity.name for entity in entities]

        if name is not None and name not in names:
            raise click.UsageError(
                f"No collection or global is named {name!r}.{suggest(name, names)}"
            )

        chosen = [entity for entity in entities if name in (None, entity.name)]
        reports = run_in_context(client, partial(_reports, chosen))

        if as_json:
            write(format_json(reports))
        elif reports:
            write("\n".join(map(_format, reports)))
        else:
            echo_err("The app declares no collections or globals.")

    if any(report["error"] for report in reports):
        click.get_current_context().exit(1)


def _reports(entities: Sequence[Entity], ctx: Context) -> list[dict[str, Any]]:
    reports = []

    for entity in entities:
        for action in entity.declared.access:
            rule = partial(verdict, entity, action)
            reports.append(_report(entity, action, rule, entity, ctx))

        for name in entity.declared.linkable:
            rule = partial(link_verdict, entity, name)
            target = entity.relations[name].target
            reports.append(_report(entity, f"link {name}", rule, target, ctx))

    return reports


def _report(
    owner: Entity,
    action: str,
    rule: Callable[[Context], Verdict],
    entity: Entity,
    ctx: Context,
) -> dict[str, Any]:
    """Run one of ``owner``'s rules, and count the rows of ``entity`` that it admits."""
    with collect_faults() as faults:
        rows = rule(ctx)

    session = ctx.db_session
    errors = [describe_fault(fault) for fault in faults if rows is False]
    sql = admitted = total = None

    try:
        # After a failed statement, PostgreSQL would fail the next one too.
        if errors:
            session.rollback()

        count = sa.select(sa.func.count()).select_from(entity.model)
        count = count.where(*query_filter(entity.mapper, session))

        if isinstance(rows, bool):
            total = session.scalar(count)
            admitted = total if rows else 0
        else:
            keys = sa.select(*(getattr(entity.model, f.attribute) for f in entity.key))
            sql = _sql(keys.where(rows), session.get_bind(entity.mapper).dialect)
            total = session.scalar(count)
            admitted = session.scalar(count.where(rows))
    except SQLAlchemyError as error:
        session.rollback()
        errors.append(f"The rows could not be counted. {describe_exception(error)}")

    return {
        "kind": owner.declared.kind.removesuffix("s"),
        "name": owner.name,
        "action": action,
        "result": rows if isinstance(rows, bool) else None,
        "sql": sql,
        "admitted": admitted,
        "total": total,
        "error": " ".join(errors) or None,
    }


def _sql(statement: sa.Select[Any], dialect: sa.Dialect) -> str:
    """Return the statement on one line, with its values written in if possible."""
    compile = partial(statement.compile, dialect=dialect)

    try:
        text, values = str(compile(compile_kwargs={"literal_binds": True})), ""
    except CompileError:  # A type with no literal form, such as JSON.
        text, values = str(compile()), f" -- {compile().params!r}"

    if dialect.paramstyle in ("format", "pyformat"):
        text = text.replace("%%", "%")

    return text.replace(" \n", " ").replace("\n ", " ") + values


def _format(report: dict[str, Any]) -> str:
    head = f"{report['name']} {report['action']}"

    if report["admitted"] is not None:
        head += f": {report['admitted']:,} of {pluralize(report['total'], 'row')}"

    details = [report["sql"] or str(report["result"]), report["error"]]
    return f"{head}\n" + textwrap.indent("\n".join(filter(None, details)), "  ")


@click.command()
@json_option
def scopes(as_json: bool) -> None:
    """List the OAuth scopes and what each one allows.

    In the JSON, each has the keys 'scope' and 'for'.
    """
    with result_writer() as write:
        uses = load_endpoint().catalog.scopes()

        if as_json:
            write(
                format_json([{"scope": s, "for": names} for s, names in uses.items()])
            )
        elif uses:
            rows = [(scope, ", ".join(names)) for scope, names in uses.items()]
            write(format_table([("SCOPE", "FOR"), *rows]))
        else:
            echo_err("Nothing that the app releases needs a scope.")


@click.command()
@click.option(
    "--chdir",
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    help="Start in this directory, with its .env and .flaskenv.",
)
@caller_options
def stdio(caller: CallerOptions, chdir: str | None) -> None:
    """Serve MCP on standard input and output.

    Each message is a line of UTF-8, of at most 2 MiB. A FLASK_APP in the files of
    --chdir names the app, unless --app or the environment already does.
    """
    with claim_stdout() as output, claim_stdin() as source, report_config_errors():
        # Most clients have no setting for the server's working directory.
        if chdir is not None:
            os.chdir(chdir)
            sys.path.insert(0, chdir)
            load_dotenv()
            # Flask looked for this variable before these files were read.
            info = script_info()
            info.app_import_path = info.app_import_path or os.getenv("FLASK_APP")

        StdioServer(caller.connect(load_endpoint()), output).serve(source)
