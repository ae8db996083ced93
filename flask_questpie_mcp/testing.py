"""A client for an app's own tests."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from typing import Any, cast

import mcp_types
import msgspec
from mcp_types.methods import parse_server_result

from .auth.callers import Unauthenticated
from .context import Principal
from .errors import ERROR_KEY
from .operation import enc_hook
from .protocol.messages import modern_request
from .protocol.revisions import VERSION_KEY
from .server.endpoint import Endpoint
from .transports.http import TEST_CALLER_KEY, TestCaller
from .transports.inprocess import Authority, LocalClient, address

_CAPABILITIES: dict[str, Any] = {
    "elicitation": {"form": {}, "url": {}},
    "sampling": {"tools": {}},
    "roots": {},
}


class TestClient:
    """Makes MCP requests through Flask's test client, as one principal.

    Methods return ``mcp_types`` results. A JSON-RPC error raises ``mcp.MCPError``, as
    it does in the official client.
    """

    __test__ = False

    def __init__(self, endpoint: Endpoint, principal: Principal | None) -> None:
        self._endpoint = endpoint
        self._http = endpoint.app.test_client()
        self._caller = TestCaller(principal)
        self._ids = count(1)
        #: The ``requestState`` of each call that waits for answers.
        self._waiting: dict[bytes, str] = {}

    def list_tools(self) -> mcp_types.ListToolsResult:
        """List the tools that the principal can see."""
        return cast(mcp_types.ListToolsResult, self.request("tools/list"))

    def call_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        input_responses: Mapping[str, Any] | None = None,
    ) -> Any:
        """Call a tool. One that needs an answer returns an ``InputRequiredResult``.

        :param name: The tool's name.
        :param arguments: Its arguments, as JSON values.
        :param input_responses: Answers to the tool's questions, by key. If this client
            has just been asked them, they count only for the questions as they were.
        """
        params: dict[str, Any] = {"name": name, "arguments": arguments or {}}
        call = msgspec.json.encode(params, enc_hook=enc_hook)
        state = self._waiting.pop(call, None)

        if input_responses is not None:
            params["inputResponses"] = input_responses

            if state is not None:
                params["requestState"] = state

        result = self.request("tools/call", params)

        if state := getattr(result, "request_state", None):
            self._waiting[call] = state

        return result

    def read_resource(self, uri: str) -> Any:
        """Read a resource.

        :param uri: Its URI, with any variables filled in.
        """
        return self.request("resources/read", {"uri": uri})

    def get_prompt(self, name: str, arguments: Mapping[str, Any] | None = None) -> Any:
        """Get a prompt's messages.

        :param name: The prompt's name.
        :param arguments: Its arguments, as strings.
        """
        return self.request("prompts/get", {"name": name, "arguments": arguments or {}})

    def request(self, method: str, params: Mapping[str, Any] | None = None) -> Any:
        """Send any request of the newest revision.

        :param method: The JSON-RPC method, such as ``"prompts/list"``.
        :param params: Its parameters, with their wire names.
        """
        sent = modern_request(
            next(self._ids), method, {**(params or {})}, _CAPABILITIES
        )
        version = sent["params"]["_meta"][VERSION_KEY]
        response = self._http.post(
            **address(self._endpoint, self._tenant()),
            data=msgspec.json.encode(sent, enc_hook=enc_hook),
            content_type="application/json",
            headers=self._headers(method, sent["params"], version),
            environ_overrides={TEST_CALLER_KEY: self._caller},
        )

        match response.get_json(silent=True):
            case {"jsonrpc": "2.0", "result": result}:
                return parse_server_result(method, version, result)
            case {"jsonrpc": "2.0", "error": error}:
                raise _error(error["code"], error["message"], error.get("data"))

        raise _error(
            mcp_types.INVALID_REQUEST,
            f"The app returned {response.status} instead of an MCP response.",
            {ERROR_KEY: {"code": "access_denied"}},
        )

    def _tenant(self) -> str | None:
        """Return the tenant whose URL to call: the principal's, or their only one."""
        principal = self._caller.principal

        if (
            principal
            and principal.tenant is None
            and self._endpoint.settings.has_tenant
        ):
            with suppress(Unauthenticated):  # The request is then refused too.
                local = LocalClient(self._endpoint, Authority(principal))
                local.verify()
                principal = local.authority.principal

        return principal.tenant if principal else None

    def _headers(
        self, method: str, params: Mapping[str, Any], version: str
    ) -> dict[str, str]:
        headers = {"MCP-Protocol-Version": version, "Mcp-Method": method}
        name = params.get("uri" if method == "resources/read" else "name")

        if isinstance(name, str):
            headers["Mcp-Name"] = f"=?base64?{b64encode(name.encode()).decode()}?="
            tool = self._endpoint.catalog.tools.get(name)

            if method == "tools/call" and tool and tool.mirrored_headers:
                from mcp.shared.inbound import mcp_param_headers, x_mcp_header_map

                mirrored = x_mcp_header_map(tool.definition["inputSchema"])
                headers |= mcp_param_headers(mirrored, params.get("arguments") or {})

        return headers


def _error(code: int, message: str, data: Any) -> Exception:
    from mcp import MCPError

    return MCPError(code, message, data)
