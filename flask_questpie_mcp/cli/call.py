"""``flask mcp call``."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import click
import msgspec

from ..errors import suggest
from ..protocol.rpc_errors import INVALID_PARAMS, MISSING_REQUIRED_CLIENT_CAPABILITY
from ..settings import MAX_MESSAGE_BYTES
from ..transports.inprocess import LocalClient
from ._hidden_tools import hidden_tools
from ._logs import redirect_log
from ._options import CallerOptions, caller_options, load_endpoint
from ._output import echo_err, format_json, result_writer
from ._requests import RequestFailed, send


@click.command()
@click.argument("tool")
@click.argument("arguments", metavar="[JSON]", default="{}")
@caller_options
def call(caller: CallerOptions, tool: str, arguments: str) -> None:
    """Call a tool and print its result.

    JSON is an object of arguments, or - to read one from standard input.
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
