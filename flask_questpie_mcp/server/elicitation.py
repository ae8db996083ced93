"""Elicitation, sampling and roots: a handler's questions to the client.

A handler never waits for an answer. It is stopped and rolled back, and run again from
the top with all the answers so far.
"""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any

import mcp_types
from mcp_types.methods import parse_client_result

from ..context import Answer
from ..errors import ConfigurationError, ToolError
from ..features.wire_format import to_wire
from ..protocol.messages import Message
from ..protocol.replies import InputRequired
from ..protocol.rpc_errors import (
    missing_capabilities,
)
from ..schema.arguments import Input
from ..schema.elicitation_forms import form_schema
from ..schema.legacy_elicitation_forms import legacy_answer, legacy_form

_CAPABILITIES = {
    "elicitation/create": "elicitation",
    "sampling/createMessage": "sampling",
    "roots/list": "roots",
}

#: The revision that added URL questions, multi-selects and sampling with tools.
_MODES_SINCE = "2025-11-25"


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
            return Answer("accept", form.load(result.content or {}))
        except ToolError:
            del self._answers[key], self._used[key]

        raise self._input_required({key: self._to_wire(request[key])})

    def request_input(self, requests: Mapping[str, Any]) -> dict[str, Any]:
        results, missing = {}, {}

        for key, request in requests.items():
            if getattr(request, "method", None) not in _CAPABILITIES:
                raise ConfigurationError(
                    "'ctx.request_input' takes a dict of ElicitRequest,"
                    " CreateMessageRequest and ListRootsRequest from 'mcp_types'."
                )

            try:
                results[key] = self._parse(request, self._answers[key])
                self._used[key] = self._answers[key]
            except (KeyError, ValueError):
                missing[key] = self._to_wire(request)

        if missing:
            raise self._input_required(missing)

        return results

    def _input_required(self, requests: dict[str, Any]) -> InputRequired:
        self._require_capabilities(requests)
        return InputRequired(requests, self._used)

    def _to_wire(self, request: Any) -> dict[str, Any]:
        wire = to_wire(request)

        if schema := self._form_to_convert(request):
            wire["params"]["requestedSchema"] = legacy_form(schema)
        elif wire.get("params", {}).get("mode") == "url" and not self._message.modern:
            wire["params"].setdefault("elicitationId", secrets.token_urlsafe(12))

        return wire

    def _parse(self, request: Any, answer: Any) -> Any:
        # Answers have one shape in every revision; only the last legacy one lists them.
        result: Any = parse_client_result(request.method, "2025-11-25", answer)

        if (schema := self._form_to_convert(request)) and result.action == "accept":
            result.content = legacy_answer(schema, result.content or {})

        return result

    def _form_to_convert(self, request: Any) -> dict[str, Any] | None:
        """Return the request's form, if the client has only the older controls."""
        if self._message.version >= _MODES_SINCE:
            return None

        return getattr(request.params, "requested_schema", None)

    def _require_capabilities(self, requests: Mapping[str, Any]) -> None:
        missing: dict[str, dict[str, Any]] = {}

        for request in requests.values():
            name, feature = _required_capability(request)
            declared = self._capabilities.get(name)

            if name == "elicitation":
                if self._message.version < "2025-06-18":
                    declared = None
                elif declared == {}:  # From before there were modes.
                    declared = {"form": {}}

            if isinstance(declared, dict) and self._message.version < _MODES_SINCE:
                declared = {"form": {}}

            if not isinstance(declared, dict) or (feature and feature not in declared):
                features = missing.setdefault(name, {})

                if feature and (feature != "form" or declared):
                    features[feature] = {}

        if missing:
            text = f"This needs a client that declares {' and '.join(missing)}."
            raise missing_capabilities(text, missing, self._message.modern)


def _required_capability(request: Mapping[str, Any]) -> tuple[str, str | None]:
    """Return the capability that a request needs, and its sub-feature, if any."""
    name, params = _CAPABILITIES[request["method"]], request.get("params", {})

    if name == "elicitation":
        return name, params.get("mode", "form")

    return name, "tools" if params.keys() & {"tools", "toolChoice"} else None
