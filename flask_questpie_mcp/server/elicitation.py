"""Questions from a handler to the client.

A handler never waits for an answer. It is stopped and rolled back, and run again from
the top with all the answers so far.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import mcp_types
from mcp_types import MISSING_REQUIRED_CLIENT_CAPABILITY
from mcp_types.methods import parse_client_result
from mcp_types.version import is_version_at_least

from ..context import Answer
from ..errors import ConfigurationError, ToolError
from ..features.tools import to_wire
from ..protocol.messages import Message, RPCError
from ..schema.arguments import Input
from ..schema.forms import form_schema

_CAPABILITIES = {
    "elicitation/create": "elicitation",
    "sampling/createMessage": "sampling",
    "roots/list": "roots",
}


class InputRequired(BaseException):
    """Stops a handler that lacks answers. Its ``except Exception`` can't catch this."""

    def __init__(self, requests: dict[str, Any], answers: dict[str, Any]) -> None:
        self.requests = requests
        #: The answers that the handler has used, and will need again.
        self.answers = answers


class Questions:
    """The questions of one run of a handler."""

    def __init__(
        self,
        message: Message,
        capabilities: Mapping[str, Any],
        answers: Mapping[str, Any],
    ) -> None:
        self._message = message
        self._capabilities = capabilities
        self._answers = dict(answers)
        self._used: dict[str, Any] = {}

    def ask(self, key: str, message: str, schema: Any) -> Answer:
        form = Input(schema, f"The schema of the question {key!r}")
        params = mcp_types.ElicitRequestFormParams(
            message=message, requested_schema=form_schema(form)
        )
        request = {key: mcp_types.ElicitRequest(params=params)}
        result = self.request_input(request)[key]

        if result.action != "accept":
            return Answer(result.action)

        try:
            return Answer("accept", form.load(form.normalize(result.content or {})))
        except ToolError:
            del self._answers[key], self._used[key]

        raise self._lacking({key: to_wire(request[key])})

    def request_input(self, requests: Mapping[str, Any]) -> dict[str, Any]:
        results, missing = {}, {}

        for key, request in requests.items():
            if getattr(request, "method", None) not in _CAPABILITIES:
                raise ConfigurationError(
                    "'ctx.request_input' takes a dict of ElicitRequest,"
                    " CreateMessageRequest and ListRootsRequest from 'mcp_types'."
                )

            try:
                results[key] = self._parse(request.method, self._answers[key])
                self._used[key] = self._answers[key]
            except (KeyError, ValueError):
                missing[key] = to_wire(request)

        if missing:
            raise self._lacking(missing)

        return results

    def _lacking(self, requests: dict[str, Any]) -> InputRequired:
        self._require_capabilities(requests)
        return InputRequired(requests, self._used)

    def _parse(self, method: str, answer: Any) -> Any:
        # Answers have one shape in every revision; only the last legacy one lists them.
        return parse_client_result(method, "2025-11-25", answer)

    def _require_capabilities(self, requests: Mapping[str, Any]) -> None:
        lacking: dict[str, dict[str, Any]] = {}

        for request in requests.values():
            name, feature = _needs(request)
            declared = self._capabilities.get(name)

            if name == "elicitation":
                if not is_version_at_least(self._message.version, "2025-06-18"):
                    declared = None
                elif declared == {}:  # From before there were modes.
                    declared = {"form": {}}

            if not isinstance(declared, dict) or (feature and feature not in declared):
                features = lacking.setdefault(name, {})

                if feature and (feature != "form" or declared):
                    features[feature] = {}

        if lacking:
            raise RPCError(
                MISSING_REQUIRED_CLIENT_CAPABILITY,
                f"This needs a client that declares {' and '.join(lacking)}.",
                "tool_error",
                status=400 if self._message.modern else 200,
                data={"requiredCapabilities": lacking},
            )


def _needs(request: Mapping[str, Any]) -> tuple[str, str | None]:
    """The capability that a request needs, and the feature within it, if any."""
    name, params = _CAPABILITIES[request["method"]], request.get("params", {})

    if name == "elicitation":
        return name, params.get("mode", "form")

    return name, "tools" if params.keys() & {"tools", "toolChoice"} else None
