"""Merge a route's path, query and body into one flat object, and split it again.

Start at :class:`ArgumentLayout`. Arguments are validated, then sent on as JSON. They
are not loaded, because the view will load them itself, and no transform may run twice.
The whole body goes under the one argument ``body`` if it is not an object, or if one of
its fields has the name of another argument.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from typing import Any

from marshmallow import Schema, ValidationError, fields, validate

from ..errors import ConfigurationError
from ..operation import Arguments
from ..schema import Input, InvalidArguments, adapt
from ..schema.adapter import Adapter
from ..schema.coercion import (
    FORWARDING,
    MAX_PROBLEMS,
    MISSING_FIELD,
    Coercer,
    Problem,
    Problems,
    input_error,
    object_coercer,
    unknown_field,
)
from ..schema.marshmallow import flatten_messages
from ..schema.nodes import (
    Direction,
    Node,
    object_schema,
    pick,
    types_of,
    with_references_under,
)
from ..schema.values import decode_text


@dataclass(frozen=True)
class RequestParts:
    """A call's arguments, each where the request will carry it."""

    path: Mapping[str, Any]
    query: Mapping[str, Any]
    #: ``None`` if the route takes no body.
    body: Any


class ArgumentLayout:
    """Maps each argument to its part of the request."""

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
        self._url_inputs = [Input(dict(path), f"The path of {name!r}"), *self._queries]
        self._wrapped = False
        self._body = None
        self._clear = None
        #: What the request carries: a ``body`` of JSON, a ``form``, or nothing.
        self.content = None

        if body is not None:
            self.content = "body" if as_json else "form"
            where = f"The {self.content} of {name!r}"
            adapter = adapt(body, where, for_view=True)
            self._wrapped = as_json and adapter.describe("load").get("type") != "object"
            self._body = Input(
                _wrap(body, adapter) if self._wrapped else adapter, where
            )

        for each in (*self._queries, self._body if as_json else None):
            if each and each.takes_files:
                raise ConfigurationError(
                    f"{each.where} has a file, which only a form can carry. Give it in"
                    " 'form='."
                )

        if self._body and not self._wrapped:
            names = _nullable(self._body) if as_json else self._body.adapter.clearable()
            self._clear = _clear_input(names, name)

        non_body = [
            key for each in (*self._url_inputs, self._clear) for key in _names(each)
        ]
        collides = not set(non_body).isdisjoint(_names(self._body))
        self._nested = collides and not self._wrapped
        #: Where the body's fields are among the arguments.
        self.body_path = ("body",) if self._nested else ()
        self._non_body_names = non_body
        self._names = non_body + (
            ["body"] if self._nested else list(_names(self._body))
        )

        for key in self._names:
            if self._names.count(key) > 1:
                raise ConfigurationError(
                    f"{name!r} would have two arguments named {key!r}. Rename the path"
                    " variable or the query field."
                )

    def json_schema(self, fixed: Collection[str] = ()) -> dict[str, Any]:
        """:param fixed: The path variables that are not the caller's to choose."""
        parts = [each.json_schema for each in self._url_inputs]
        merged: dict[str, Any] = {"additionalProperties": False}

        if self._body and self._nested:
            parts.append(under_body(self._body.json_schema))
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
            for key, defined in pick(part, DEFINITIONS).items():
                merged[key] = merged.get(key, {}) | defined

        return merged | {"required": required} if required else merged

    def normalize(self, given: Arguments) -> Arguments:
        problems: Problems = []
        arguments = _omit(given, self._non_body_names)

        if self._body and not self._nested:
            arguments = _normalize(self._body, arguments, problems)
        elif self._body and "body" in given:
            arguments["body"] = body = decode_text(given["body"])

            if isinstance(body, dict):
                arguments["body"] = _normalize(self._body, body, problems, "body")

        for each in filter(None, (*self._url_inputs, self._clear)):
            arguments |= _normalize(each, pick(given, _names(each)), problems)

        return InvalidArguments(arguments, problems) if problems else arguments

    def split(self, given: Arguments, fixed: Collection[str]) -> RequestParts:
        """Split what :meth:`normalize` returned, or raise with all of its problems."""
        known = given.problems if isinstance(given, InvalidArguments) else []
        problems = list(self._unknown(given, fixed))
        given = _omit(given, {path[0] for path, _ in problems})
        path = self._read_path(given, fixed, known, problems)
        query: dict[str, Any] = {}

        for each in self._queries:
            own = {k: v for k, v in pick(given, _names(each)).items() if v is not None}
            problems += _validate(each, own, known)
            query |= own

        body = self._body and self._read_body(self._body, given, known, problems)

        if problems:
            raise input_error(problems)

        return RequestParts(path, query, body)

    def with_files(self, form: Arguments) -> Arguments:
        """Return a form that :meth:`split` has accepted, with its files read."""
        assert self._body is not None
        return self._body.with_files(form)

    def _unknown(self, given: Arguments, fixed: Collection[str]) -> Iterator[Problem]:
        names = [key for key in self._names if key not in fixed]
        is_open = (
            self._body is not None
            and not (self._nested or self._wrapped)
            and self._body.json_schema.get("additionalProperties") is not False
        )
        unknown = (k for k in given if k in fixed or (k not in names and not is_open))

        for index, key in enumerate(unknown):
            yield (key,), unknown_field(key, names if index < MAX_PROBLEMS else ())

    def _read_path(
        self,
        given: Arguments,
        fixed: Collection[str],
        known: Problems,
        problems: Problems,
    ) -> dict[str, Any]:
        path = {}

        for key, field in self._variables.items():
            if found := [problem for problem in known if problem[0] == (key,)]:
                problems += found if key in given else ()
            elif key in given:
                try:
                    path[key] = field.deserialize(given[key])
                except ValidationError as e:
                    problems += flatten_messages(e.messages, field, given[key], (key,))
            elif key not in fixed:
                problems.append(((key,), MISSING_FIELD))

        return path

    def _read_body(
        self, body: Input, given: Arguments, known: Problems, problems: Problems
    ) -> Any:
        if self._wrapped:
            problems += _validate(body, pick(given, ["body"]), known)
            return given.get("body")

        if self._nested:
            values = {} if given.get("body") is None else given["body"]
        else:
            values = _omit(given, self._non_body_names)

        if not isinstance(values, dict):
            problems.append((("body",), "Must be an object."))
            return None

        # Some hosts send null for every optional argument, meaning nothing by it.
        required = body.json_schema.get("required", ())
        values = {k: v for k, v in values.items() if v is not None or k in required}

        if self._clear and given.get("clear") is not None:
            found = _validate(self._clear, pick(given, ["clear"]), known)
            problems += found

            for key in () if found else given["clear"]:
                if values.setdefault(key, None) is not None:
                    problems.append((("clear",), f"{key!r} is also given a value."))

        if not self._nested:
            problems += _validate(body, values, known)
        else:
            inner = [(path[1:], text) for path, text in known if path[0] == "body"]
            problems += [(("body", *p), t) for p, t in _validate(body, values, inner)]

        return values


def _normalize(
    part: Input, values: Arguments, problems: Problems, *prefix: str
) -> Arguments:
    token = FORWARDING.set(True)

    try:
        values = part.normalize(values)
    finally:
        FORWARDING.reset(token)

    if isinstance(values, InvalidArguments):
        problems += [((*prefix, *path), text) for path, text in values.problems]

    return dict(values)


def _validate(part: Input, values: Arguments, known: Problems) -> Problems:
    own = [(path, text) for path, text in known if path[0] in values]
    # A 'pre_load' hook may change what it is given, and the view will run it again.
    return list(islice(part.problems(deepcopy(values), own), MAX_PROBLEMS + 1))


def _names(part: Input | None) -> Collection[str]:
    return () if part is None else tuple(part.json_schema.get("properties", ()))


def _omit(given: Arguments, names: Collection[object]) -> Arguments:
    return {key: value for key, value in given.items() if key not in names}


def _nullable(body: Input) -> list[str]:
    schema = body.json_schema
    return [
        key
        for key, field in schema.get("properties", {}).items()
        if key not in schema.get("required", ()) and _allows_null(field)
    ]


def _input(spec: Any, where: str) -> Input:
    return Input(adapt(spec, where, for_view=True), where)


def _clear_input(nullable: list[str], name: str) -> Input | None:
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

    return (
        "null" in types_of(schema)
        or None in schema.get("enum", ())
        or any(map(_allows_null, (*schema.get("anyOf", ()), *schema.get("oneOf", ()))))
    )


#: The keywords whose subschemas stay at the root of the tool's schema.
DEFINITIONS = ("$defs", "definitions")


def _wrap(body: Any, adapter: Adapter) -> Any:
    """Return a schema with the one argument ``body``."""
    if isinstance(body, Schema):
        return {"body": fields.Nested(body, many=True, required=True)}

    return _UnderBody(adapter)


def under_body(schema: Node) -> Node:
    schema = with_references_under("body", schema, keep=DEFINITIONS)
    inner = {k: v for k, v in schema.items() if k not in (*DEFINITIONS, "$schema")}
    required = ["body"] if schema.get("required") else []
    return object_schema({"body": inner}, required) | pick(schema, DEFINITIONS)


class _UnderBody(Adapter):
    def __init__(self, inner: Adapter) -> None:
        super().__init__(inner.where)
        self._inner = inner
        self.verbatim = inner.verbatim

    def describe(self, direction: Direction) -> Node:
        return under_body(self._inner.describe(direction)) | {"required": ["body"]}

    def coercer(self) -> Coercer:
        return object_coercer({"body": self._inner.coercer()})

    def validate(self, arguments: dict[str, Any]) -> Iterator[Problem]:
        if "body" not in arguments:
            yield ("body",), MISSING_FIELD
        else:
            for path, message in self._inner.validate(arguments["body"]):
                yield ("body", *path), message
