"""Convert an elicitation's form for revision 2025-06-18, and its answer back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .json_values import decode_text
from .schema_nodes import Node, pick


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
