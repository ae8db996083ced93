"""The form of an elicitation: a flat object of text, numbers, booleans and choices."""

from __future__ import annotations

from typing import Any

from ..errors import ConfigurationError
from .arguments import Input
from .schema_nodes import Labels, Node, describe_labels, pick, types_of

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
