"""One flat object of arguments, made from a route's path, query and body.

Arguments are checked, but sent on as JSON, not as their schema loads them: the view
will load them itself, and no transform may run twice.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from marshmallow import Schema, ValidationError, fields, validate

from ...errors import ConfigurationError, ToolError, suggest
from ...schema.arguments import Input, decode_text, invalid_input, load_field
from ...schema.raw import JSONSchema
from ..operation import Arguments

#: References are resolved from the root, so these must be moved there.
_DEFINITIONS = ("$defs", "definitions")


@dataclass(frozen=True)
class Parts:
    """A call's arguments, each where the request will carry it."""

    path: Mapping[str, Any]
    query: Mapping[str, Any]
    #: ``None`` if the route takes no body.
    body: Any


class Layout:
    """Knows to which part of the request each argument belongs."""

    def __init__(
        self,
        name: str,
        path: Mapping[str, Any],
        queries: Sequence[Any],
        body: Any,
        *,
        as_json: bool,
    ) -> None:
        self._variables = path
        self._queries = [_input(each, f"The query of {name!r}") for each in queries]
        self._outside = [Input(dict(path), f"The path of {name!r}"), *self._queries]
        wrapped = _wrap_non_object(body)
        self._wrapped = wrapped is not None
        self._body = None
        self._clear = None
        #: What the request carries: a ``body`` of JSON, a ``form``, or nothing.
        self.content = None

        if body is not None:
            self.content = "body" if as_json else "form"
            self._body = _input(wrapped or body, f"The {self.content} of {name!r}")

        if self._body and as_json and not self._wrapped:
            self._clear = _clear_input(self._body, name)

        taken = [key for each in (*self._outside, self._clear) for key in _names(each)]
        collides = not set(taken).isdisjoint(_names(self._body))
        self._nested = collides and not self._wrapped
        self._taken = taken
        self._names = taken + (["body"] if self._nested else list(_names(self._body)))

        for key in self._names:
            if self._names.count(key) > 1:
                raise ConfigurationError(
                    f"{name!r} would have two arguments named {key!r}. Rename the path"
                    " variable or the query field."
                )

    def json_schema(self, fixed: Collection[str] = ()) -> dict[str, Any]:
        """:param fixed: The path variables that are not the caller's to choose."""
        parts = [each.json_schema for each in self._outside]
        merged: dict[str, Any] = {"additionalProperties": False}

        if self._body and self._nested:
            parts.append(_under_body(self._body.json_schema))
        elif self._body:
            parts.append(self._body.json_schema)
            merged = dict(self._body.json_schema)

        if self._clear:
            parts.append(self._clear.json_schema)

        merged["type"] = "object"
        merged["properties"] = {
            key: value
            for part in parts
            for key, value in part.get("properties", {}).items()
            if key not in fixed
        }
        required = [k for p in parts for k in p.get("required", ()) if k not in fixed]

        for part in parts:
            for key, defined in _pick(part, _DEFINITIONS).items():
                merged[key] = merged.get(key, {}) | defined

        return merged | {"required": required} if required else merged

    def normalize(self, given: Arguments) -> Arguments:
        mended = _omit(given, self._taken)

        if self._body and not self._nested:
            mended = self._body.normalize(mended)
        elif self._body and "body" in given:
            body = decode_text(given["body"])
            mended["body"] = (
                self._body.normalize(body) if isinstance(body, dict) else body
            )

        for each in filter(None, (*self._outside, self._clear)):
            mended |= each.normalize(_pick(given, _names(each)))

        return mended

    def split(self, given: Arguments, fixed: Collection[str]) -> Parts:
        """Check the arguments, or raise ``invalid_input``."""
        self._refuse_unknown(given, fixed)
        path: dict[str, Any] = {}
        query: dict[str, Any] = {}

        for key, field in self._variables.items():
            if key in given:
                path[key] = load_field(field, given[key], key)
            elif key not in fixed:
                raise invalid_input({key: ["Missing data for required field."]})

        for each in self._queries:
            own = {k: v for k, v in _pick(given, _names(each)).items() if v is not None}
            _check(each, own)
            query |= own

        return Parts(path, query, self._body and self._read_body(self._body, given))

    def _refuse_unknown(self, given: Arguments, fixed: Collection[str]) -> None:
        known = [key for key in self._names if key not in fixed]
        is_open = (
            self._body is not None
            and not (self._nested or self._wrapped)
            and self._body.json_schema.get("additionalProperties") is not False
        )

        for key in given:
            if key in fixed or (key not in known and not is_open):
                raise invalid_input({key: [f"Unknown field.{suggest(key, known)}"]})

    def _read_body(self, body: Input, given: Arguments) -> Any:
        if self._wrapped:
            _check(body, _pick(given, ["body"]))
            return given["body"]

        if self._nested:
            values = {} if given.get("body") is None else given["body"]
        else:
            values = _omit(given, self._taken)

        if not isinstance(values, dict):
            raise invalid_input({"body": ["Must be an object."]})

        # Some hosts send null for every optional argument, meaning nothing by it.
        required = body.json_schema.get("required", ())
        values = {k: v for k, v in values.items() if v is not None or k in required}

        if self._clear and given.get("clear") is not None:
            self._clear.validate(_pick(given, ["clear"]))

            for key in given["clear"]:
                if values.setdefault(key, None) is not None:
                    raise ToolError(
                        f"clear: {key!r} is also given a value.", "invalid_input"
                    )

        _check(body, values)
        return values


def _check(part: Input, values: Arguments) -> None:
    # A 'pre_load' hook may change what it is given, and the view will run it again.
    part.validate(deepcopy(values))


def _names(part: Input | None) -> Collection[str]:
    return () if part is None else tuple(part.json_schema.get("properties", ()))


def _pick(given: Arguments, names: Iterable[str]) -> Arguments:
    return {key: given[key] for key in names if key in given}


def _omit(given: Arguments, names: Collection[str]) -> Arguments:
    return {key: value for key, value in given.items() if key not in names}


def _input(spec: Any, where: str) -> Input:
    if isinstance(spec, type) and any(
        base.__module__ == "wtforms.form" for base in spec.__mro__
    ):
        raise ConfigurationError(
            f"{where} is a WTForms class, which is not read. List its fields as a dict"
            " of marshmallow fields, such as form={'title': fields.String()}."
        )

    return Input(spec, where)


class _Records(fields.Nested):
    """A body of many records, which is only checked. ``Nested`` would load them."""

    def _deserialize(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(value, list):
            raise self.make_error("type")

        if messages := self.schema.validate(value):
            raise ValidationError(messages)

        return value


def _wrap_non_object(body: Any) -> Any:
    """A schema with the one argument ``body``, if the body is not an object."""
    if isinstance(body, Schema) and body.many:
        return {"body": _Records(body, many=True, required=True)}

    if isinstance(body, JSONSchema) and body.schema.get("type") != "object":
        return JSONSchema(_under_body(body.schema) | {"required": ["body"]})

    return None


def _under_body(schema: Mapping[str, Any]) -> dict[str, Any]:
    outer: dict[str, Any] = {
        "type": "object",
        "properties": {"body": _omit(dict(schema), [*_DEFINITIONS, "$schema"])},
        "additionalProperties": False,
    }

    if schema.get("required"):
        outer["required"] = ["body"]

    return outer | _pick(dict(schema), _DEFINITIONS)


def _clear_input(body: Input, name: str) -> Input | None:
    schema = body.json_schema
    nullable = [
        key
        for key, field in schema.get("properties", {}).items()
        if key not in schema.get("required", ()) and _allows_null(field)
    ]

    if not nullable:
        return None

    field = fields.List(
        fields.String(validate=validate.OneOf(nullable)),
        metadata={"description": "Fields to set to null. A null value is left out."},
    )
    return Input({"clear": field}, f"The body of {name!r}")


def _allows_null(schema: Any) -> bool:
    if not isinstance(schema, Mapping):
        return False

    kinds = schema.get("type", ())
    return (
        "null" in ([kinds] if isinstance(kinds, str) else kinds)
        or None in schema.get("enum", ())
        or any(map(_allows_null, (*schema.get("anyOf", ()), *schema.get("oneOf", ()))))
    )
