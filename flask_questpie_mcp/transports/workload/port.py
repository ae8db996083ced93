"""The port and the server through which a workload reaches its tools."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from functools import partial
from typing import Any

import mcp_types
import msgspec

from ...concurrency import Signal, watch
from ...errors import ERROR_KEY, ConfigurationError, ToolError
from ...protocol.messages import Message, RequestId, modern_request, parse_message
from ...protocol.replies import Reply, error_reply
from ...protocol.rpc_errors import INVALID_REQUEST, RPCError
from ...server.call import Call
from ...server.methods import dispatch
from ...server.state import Endpoint
from ...server.supervisor import drain, supervise
from ..standard_streams import claim_stdin, claim_stdout
from ..stdio import StdioServer
from .authorization import Workload
from .client import WorkloadClient


class WorkloadPort:
    """A workload's custom tools, as plain method calls."""

    def __init__(self, endpoint: Endpoint, workload: Workload) -> None:
        self._client = WorkloadClient(
            endpoint, workload, ("custom",), _bucket(workload)
        )

    def list_custom_tools(
        self, signal: Signal | None = None
    ) -> mcp_types.ListToolsResult:
        """Return the tools that the workload may use now, or raise ``ToolError``.

        :param signal: Stops the request when it is cancelled.
        """
        reply = self._request("tools/list", {}, signal, None)

        if "error" in reply:
            error = reply["error"]
            raise ToolError(error["message"], error["data"][ERROR_KEY]["code"])

        return mcp_types.ListToolsResult.model_validate(reply["result"])

    def call_custom_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        signal: Signal | None = None,
        request_id: RequestId | None = None,
    ) -> mcp_types.CallToolResult:
        """Call a tool. Any failure is a result with ``is_error``.

        :param name: The tool's name.
        :param arguments: Its arguments, as JSON values.
        :param signal: Stops the request when it is cancelled.
        :param request_id: Becomes ``ctx.request_id``. The default is random.
        """
        params = {"name": name, "arguments": arguments}
        reply = self._request("tools/call", params, signal, request_id)

        if "result" in reply:
            return mcp_types.CallToolResult.model_validate(reply["result"])

        error = reply["error"]
        return mcp_types.CallToolResult(
            content=[mcp_types.TextContent(text=error["message"])],
            is_error=True,
            _meta={ERROR_KEY: error["data"][ERROR_KEY]},
        )

    def _request(
        self,
        method: str,
        params: dict[str, Any],
        signal: Signal | None,
        id: RequestId | None,
    ) -> dict[str, Any]:
        request = modern_request(
            secrets.token_hex(8) if id is None else id, method, params
        )
        return _handle(self._client, request, signal) or {}


class WorkloadServer:
    """An MCP server with a workload's tools, and no prompts or resources."""

    def __init__(self, endpoint: Endpoint, workload: Workload) -> None:
        kinds = ("custom", "collection", "global", "route")
        self._new_client = partial(
            WorkloadClient, endpoint, workload, kinds, _bucket(workload)
        )
        self._client = self._new_client()
        self._running: dict[Signal, object] = {}

    def handle(self, message: Mapping[str, Any]) -> dict[str, Any] | None:
        """Answer one JSON-RPC message. A notification returns ``None``.

        :param message: The message, decoded.
        """
        own = Signal()

        match message:
            case {"id": id}:
                self._running[own] = id
            case {"method": "notifications/cancelled", "params": {"requestId": id}}:
                for signal, running in self._running.copy().items():
                    if running == id:
                        signal.cancel()

        try:
            return _handle(self._client, message, own)
        finally:
            self._running.pop(own, None)

    def serve_stdio(self) -> None:
        """Serve MCP on standard input and output, until the input ends."""
        with claim_stdout() as output, claim_stdin() as source:
            StdioServer(self._new_client(can_stream=True), output).serve(source)


def _handle(
    client: WorkloadClient, given: object, signal: Signal | None
) -> dict[str, Any] | None:
    reply = _reply(client, given, signal or Signal())
    return msgspec.json.decode(reply.body) if reply.body else None


def _reply(client: WorkloadClient, given: object, signal: Signal) -> Reply:
    settings = client.endpoint.settings

    try:
        body = msgspec.json.encode(given, enc_hook=_as_dict)
    except (TypeError, ValueError, OverflowError, RecursionError):
        text = "The message holds something that is not JSON."
        return error_reply(RPCError(INVALID_REQUEST, text), Message(), settings)

    message = parse_message(body, settings.max_value_nodes)

    if message.error is not None:
        return error_reply(message.error, message, settings)

    if not message.is_request:
        return Reply()

    if signal.cancelled:  # A deadline that has passed calls no watcher by itself.
        signal.cancel()

    call = Call(client, message, dispatch)
    unwatch = watch(signal, call.cancel)

    try:
        return drain(supervise(call))
    finally:
        unwatch()


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{type(value).__name__} is not JSON.")

    return dict(value)


def _bucket(workload: Workload) -> str:
    if not isinstance(workload, Workload):
        raise ConfigurationError("A workload must be a 'Workload'.")

    key = workload.concurrency_key
    return f"port:{secrets.token_hex(16)}" if key is None else f"workload:{key}"
