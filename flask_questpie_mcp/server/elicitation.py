"""Put a handler's questions to the client: forms, sampling and roots.

Start at :class:`Questions`. A handler never waits for an answer. It is stopped and
rolled back, and run again from the top with all the answers so far.

An answer counts only for the question that was shown, and by then the handler may have
another one. So a digest of each question is kept among the answers, wherever those are
held between runs. If it has changed, the answer is dropped and the client asked again.

- A modern client repeats its request with the answers. Earlier ones travel through it
  as ``requestState``, signed for one caller and one request.
- A legacy client answers in a request of its own, while the first stays open.

A form is a flat object of text, numbers, booleans and choices. Revision 2025-06-18 has
fewer controls, so a form is converted for it, and its answer converted back.
"""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from hashlib import sha256
from itertools import count
from typing import Any

import mcp_types
import msgspec
from mcp_types.methods import parse_client_result

from ..context import Answer
from ..errors import ConfigurationError, ToolError, logger
from ..operation import to_wire
from ..protocol.errors import missing_capabilities
from ..protocol.messages import InputRequired, Message
from ..schema import Input
from ..schema.nodes import Labels, Node, describe_labels, pick, types_of
from ..schema.values import decode_text, to_json

_CAPABILITIES = {
    "elicitation/create": "elicitation",
    "sampling/createMessage": "sampling",
    "roots/list": "roots",
}

#: The revision that added URL questions, multi-selects and sampling with tools.
_MODES_SINCE = "2025-11-25"

#: The entry among the answers that has the digest of each question shown, by its key.
_SHOWN = "questpie/shown.v1"


class Questions:
    """The questions of one run of a handler.

    :param unset: The config key without which this client can't be asked, if any.
    """

    def __init__(
        self,
        message: Message,
        capabilities: Mapping[str, Any],
        answers: Mapping[str, Any],
        unset: str | None,
    ) -> None:
        self._message = message
        self._unset = unset
        self._capabilities = capabilities
        self._answers = dict(answers)
        shown = self._answers.pop(_SHOWN, None)
        self._shown: dict[str, Any] = shown if isinstance(shown, dict) else {}
        #: The digests of this run's questions.
        self._posed: dict[str, str] = {}
        self._used: dict[str, Any] = {}

    def ask(self, key: str, message: str, schema: Any, about: Any = None) -> Answer:
        form = Input(schema, f"The schema of the question {key!r}")
        params = mcp_types.ElicitRequestFormParams(
            message=message, requested_schema=form_schema(form)
        )
        request = mcp_types.ElicitRequest(params=params)
        key = self._pose(key, request, about)
        result = self._results({key: request})[key]

        if result.action != "accept":
            return Answer(result.action)

        try:
            return Answer("accept", form.load(result.content or {}))
        except ToolError:
            del self._answers[key], self._used[key]

        raise self._input_required({key: self._to_wire(request)})

    def request_input(self, requests: Mapping[str, Any]) -> dict[str, Any]:
        keys = {key: self._pose(key, request) for key, request in requests.items()}
        results = self._results({keys[key]: each for key, each in requests.items()})
        return {key: results[keys[key]] for key in requests}

    def _pose(self, own_key: str, request: Any, about: Any = None) -> str:
        """Return the question's key, and drop an answer that was for another one."""
        if getattr(request, "method", None) not in _CAPABILITIES:
            raise ConfigurationError(
                "'ctx.request_input' takes a dict of ElicitRequest,"
                " CreateMessageRequest and ListRootsRequest from 'mcp_types'."
            )

        key, digest = own_key, _digest(request, about)

        # A handler that asks in a loop may give several questions one key.
        for number in count(2):
            if self._posed.setdefault(key, digest) == digest:
                break

            key = f"{own_key}.{number}"

        # With no digest, the client has answered without being asked.
        if self._shown.get(key, digest) != digest and key in self._answers:
            logger.info("The question %r has changed, and is asked again.", key)
            del self._answers[key]

        return key

    def _results(self, requests: Mapping[str, Any]) -> dict[str, Any]:
        results, missing = {}, {}

        for key, request in requests.items():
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
        return InputRequired(requests, self._used | {_SHOWN: self._shown | self._posed})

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

        if not missing:
            return

        if self._unset:
            why = f"the server needs {self._unset} to ask this client"
        else:
            why = f"needs a client that declares {' and '.join(missing)}"

        text = f"This asks a question first, and {why}."
        raise missing_capabilities(text, missing, self._message)


def _digest(request: Any, about: Any) -> str:
    """Identify a question by all that the client shows of it, and what it is about."""
    params = to_wire(request).get("params", {})
    shown = {k: v for k, v in params.items() if k not in ("elicitationId", "_meta")}
    encoded = msgspec.json.encode(
        [request.method, shown, to_json(about)], order="sorted"
    )
    return sha256(encoded).hexdigest()[:32]


def _required_capability(request: Mapping[str, Any]) -> tuple[str, str | None]:
    """Return the capability that a request needs, and its sub-feature, if any."""
    name, params = _CAPABILITIES[request["method"]], request.get("params", {})

    if name == "elicitation":
        return name, params.get("mode", "form")

    return name, "tools" if params.keys() & {"tools", "toolChoice"} else None


_COMMON = ("title", "description", "default")
#: The keywords that a form allows for each type. The rest are enforced when the answer
#: is loaded.
_KEYWORDS = {
    "number": ("minimum", "maximum"),
    "integer": ("minimum", "maximum"),
    "boolean": (),
    "string": ("minLength", "maxLength", "format"),
    "array": ("minItems", "maxItems"),
}
_FORMATS = ("email", "uri", "date", "date-time")


def form_schema(form: Input) -> Node:
    """Return the ``requestedSchema`` of an elicitation."""
    schema = form.exact_schema
    controls = schema.get("properties", {})

    if not form.adapter.verbatim:
        controls = {key: _control(form, key, node) for key, node in controls.items()}
        schema = {"type": "object", "properties": {}, **pick(schema, ["required"])}

    for key, control in controls.items():
        if not _is_control(control):
            raise _not_flat(form, key)

    return {**schema, "properties": controls}


def _is_control(node: Any) -> bool:
    if not isinstance(node, dict) or node.get("type") not in list(_KEYWORDS):
        return False

    items = node.get("items")
    choices = isinstance(items, dict) and bool(items.keys() & {"enum", "anyOf"})
    return choices or node["type"] != "array"


def _not_flat(form: Input, key: str) -> ConfigurationError:
    return ConfigurationError(
        f"{form.where} has the field {key!r}, which a form can't show. Use text, a"
        " number, a boolean, a choice or a list of choices."
    )


def _control(form: Input, key: str, node: Node) -> Node:
    kind = next((kind for kind in _KEYWORDS if kind in types_of(node)), None)

    if kind is None:
        return {}

    control = {"type": kind, **pick(node, _COMMON + _KEYWORDS[kind])}

    if control.get("format") not in _FORMATS:
        control.pop("format", None)

    if kind == "array":
        items = node.get("items", {})

        if "enum" in items:
            control["items"] = _choices(items, form.adapter.labels(key, items), "anyOf")

        if "default" in control:
            control["default"] = [str(each) for each in control["default"]]
    elif "enum" in node and kind != "boolean":
        titles = form.adapter.labels(key, node)
        control = {"type": "string", **pick(node, [*_COMMON, "enumNames"])}
        control.update(_choices(node, titles, "oneOf"))

        if "default" in control:
            control["default"] = str(control["default"])

        if titles:  # The export listed them in the description.
            listed = describe_labels(titles)

            if rest := control.pop("description", "").replace(listed, "").strip():
                control["description"] = rest
    elif kind == "number" and isinstance(control.get("default"), str):
        control["default"] = float(control["default"])

    return control


def _choices(node: Node, titles: Labels, keyword: str) -> Node:
    # A form's choices are strings. Coercion turns "1" back into 1.
    values = [str(value) for value in node["enum"] if value is not None]

    if titles:
        return {keyword: [{"const": v, "title": titles.get(v, v)} for v in values]}

    return {"type": "string", "enum": values}


def legacy_form(schema: Node) -> Node:
    """Convert a ``requestedSchema`` to the controls of revision 2025-06-18.

    A multi-select becomes one boolean for each choice, and a choice with titles uses
    ``enumNames``. Pass the answer through :func:`legacy_answer`.
    """
    controls, checkboxes = {}, _checkboxes(schema)

    for key, control in schema.get("properties", {}).items():
        if key in checkboxes:
            titles = _titles(control["items"], "anyOf")

            for name, value in checkboxes[key].items():
                controls[name] = {
                    "type": "boolean",
                    "title": f"{control.get('title', key)}: {titles[value]}",
                    **pick(control, ["description"]),
                    "default": value in control.get("default", ()),
                }
        elif "oneOf" in control:
            titles = _titles(control, "oneOf")
            controls[key] = {k: v for k, v in control.items() if k != "oneOf"}
            controls[key].update(enum=list(titles), enumNames=list(titles.values()))
        else:
            controls[key] = control

    converted = {**schema, "properties": controls}

    if "required" in schema:
        converted["required"] = [k for k in schema["required"] if k not in checkboxes]

    return converted


def legacy_answer(schema: Node, content: Mapping[str, Any]) -> dict[str, Any]:
    """Convert an answer to ``legacy_form(schema)`` into an answer to ``schema``."""
    answer = dict(content)

    for key, names in _checkboxes(schema).items():
        if answer.keys() & names.keys() or key in schema.get("required", ()):
            default = schema["properties"][key].get("default", ())
            ticked = [
                value
                for name, value in names.items()
                if decode_text(answer.pop(name, value in default)) is True
            ]
            answer.setdefault(key, ticked)

    return answer


def _checkboxes(schema: Node) -> dict[str, dict[str, str]]:
    """Return each multi-select's choices, by the names of their booleans."""
    controls = schema.get("properties", {})
    taken = set(controls)
    found: dict[str, dict[str, str]] = {}

    for key, control in controls.items():
        if control.get("type") == "array":
            found[key] = {}

            for value in _titles(control["items"], "anyOf"):
                name = f"{key}_{value}"

                while name in taken:
                    name += "_"

                taken.add(name)
                found[key][name] = value

    return found


def _titles(node: Node, keyword: str) -> dict[str, str]:
    if keyword in node:
        return {c["const"]: c.get("title", c["const"]) for c in node[keyword]}

    return {value: value for value in node["enum"]}
