"""Read the schemas that a view already declares to an API framework.

Those of flask-smorest are always used. Those of APIFlask, Flask-RESTX and
flask-openapi3 need ``infer=True``.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from inspect import unwrap
from typing import Any, get_type_hints

from flask import Flask, Response
from marshmallow import fields

from ..compat import annotations_of, apiflask_inputs, restx_doc, smorest_parameters
from ..handlers.signatures import docstring
from ..schema.values import is_pydantic_model
from .urls import View, layers

#: By a location of webargs, or by the type of an APIFlask body.
_PLACES = {
    "json": "body",
    "json_or_form": "body",
    "form": "form",
    "files": "files",
    "query": "query",
    "querystring": "query",
    "application/json": "body",
    "application/x-www-form-urlencoded": "form",
    "multipart/form-data": "files",
}
_SWAGGER_TYPES = {"integer": int, "int": int, "number": float, "float": float}


def can_infer(app: Flask, view: View) -> bool:
    """Return whether ``infer=True`` would find arguments for the view."""
    return any(_declared(app, view))


def reads_form(app: Flask, view: View, schema: Any) -> bool:
    """Return whether a framework parses the view's form, or made ``schema``."""
    places = {place for place, _ in _declared(app, view)}
    return hasattr(schema, "parse_args") or not places.isdisjoint({"form", "files"})


def view_description(view: View) -> str | None:
    """Return the view's docstring, less the OpenAPI YAML that may follow ``---``."""
    text = docstring(view.function) or ""
    return re.split(r"^\s*---\s*$", text, flags=re.MULTILINE)[0].strip() or None


def inferred_schemas(app: Flask, view: View, *, has_body: bool) -> dict[str, list[Any]]:
    """Return the view's schemas, under ``body``, ``form``, ``files`` and ``query``.

    :param has_body: The declaration states the body, so only the query is wanted.
    """
    schemas: dict[str, list[Any]] = {}

    for place, schema in _declared(app, view):
        if place == "query" or not has_body:
            schemas.setdefault(place, []).append(schema)

    return schemas


def inferred_variables(view: View, variables: dict[str, Any]) -> dict[str, Any]:
    """Make integers of the path variables that only flask-openapi3's model types."""
    models = _openapi3_models(view)
    declared = models["path"].model_fields if "path" in models else {}
    return variables | {
        name: fields.Integer(required=True)
        for name, field in declared.items()
        if field.annotation is int and type(variables.get(name)) is fields.String
    }


def _declared(app: Flask, view: View) -> Iterator[tuple[str, Any]]:
    registered = app.view_functions[view.rule.endpoint]

    # A view class has inputs both on its method and in its 'decorators'.
    inputs = {
        (_PLACES[location], id(schema)): schema
        for function in (*layers(view.function), *layers(registered))
        for location, schema in apiflask_inputs(function)
        if location in _PLACES
    }
    yield from ((place, schema) for (place, _), schema in inputs.items())

    if "flask_restx" in sys.modules and view.in_class:
        resource = registered.view_class  # type: ignore[union-attr]
        yield from _restx(restx_doc(resource, view.method.lower()), view)

    for place, model in _openapi3_models(view).items():
        if place != "path":
            yield place, model


def _openapi3_models(view: View) -> dict[str, Any]:
    """Return the view's pydantic models, by the parameter names that place them."""
    function = unwrap(view.function)
    annotated = annotations_of(function)
    places = [each for each in ("path", "query", "body", "form") if each in annotated]

    if "flask_openapi3" not in sys.modules or not places:
        return {}

    try:
        hints = get_type_hints(function)
    except NameError:  # flask-openapi3 would have failed too, so it is not its view.
        return {}

    return {each: hints[each] for each in places if is_pydantic_model(hints[each])}


def _restx(doc: dict[str, Any], view: View) -> Iterator[tuple[str, Any]]:
    from flask_restx.model import ModelBase
    from flask_restx.reqparse import RequestParser

    arguments = {each.name: each for each in _documented(doc.get("params", {}), view)}
    has_model = False

    for expected in doc.get("expect", ()):
        if isinstance(expected, tuple):  # A model and its description.
            expected = expected[0]

        if isinstance(expected, RequestParser):
            arguments |= {each.name: each for each in expected.args}
        elif isinstance(
            expected[0] if isinstance(expected, list) else expected, ModelBase
        ):
            has_model = True
            yield "body", expected

    # An argument that may come from several places goes in JSON, which keeps its type,
    # unless the request has no body or another one.
    places = {each.name: _restx_place(each, False) for each in arguments.values()}

    # JSON can't be sent with a file, so one that is optional gives way.
    if has_model or "body" in places.values():
        arguments = {
            name: each
            for name, each in arguments.items()
            if each.location != "files" or each.required
        }

    has_form = any(each.location in ("form", "files") for each in arguments.values())
    as_json = view.method in ("POST", "PUT", "PATCH") and not (has_model or has_form)
    parsers: dict[str, Any] = {}

    for each in arguments.values():
        if place := _restx_place(each, as_json):
            parsers.setdefault(place, RequestParser()).add_argument(each)

    yield from parsers.items()


def _documented(params: dict[str, Any], view: View) -> Iterator[Any]:
    """Yield the parameters of ``@api.param`` and ``@api.doc`` as a parser has them."""
    from flask_restx import inputs
    from flask_restx.reqparse import Argument

    types = _SWAGGER_TYPES | dict.fromkeys(("boolean", "bool"), inputs.boolean)

    for name, param in params.items():
        location = {"query": "args", "formData": "form"}.get(param.get("in", "query"))

        if location and name not in view.rule.arguments:
            kind = param.get("type")
            kind = getattr(kind, "__name__", str(kind))
            yield Argument(
                name,
                type=types.get(kind, str),
                location="files" if kind == "file" else location,
                required=bool(param.get("required")),
                default=param.get("default"),
                choices=param.get("enum", ()),
                help=param.get("description"),
            )


def _restx_place(argument: Any, as_json: bool) -> str | None:
    """Return where an argument is sent. Headers and cookies are not the caller's.

    One with the default location is JSON in a POST, PUT or PATCH that has no other
    body, and otherwise in the query. An optional file is left out if the view also
    takes JSON.
    """
    location = argument.location
    locations = {location} if isinstance(location, str) else set(location)
    in_json = not locations.isdisjoint({"json", "get_json"})

    if in_json and as_json:
        return "body"

    if not locations.isdisjoint({"args", "values"}):
        return "query"

    if "form" in locations or location == "files":
        return "form"

    return "body" if in_json else None


def declared_schemas(function: Any) -> dict[str, list[Any]]:
    """Return the view's schemas, under ``body``, ``form``, ``files`` and ``query``."""
    declared = filter(None, map(smorest_parameters, layers(function)))
    schemas: dict[str, list[Any]] = {}

    for parameter in next(declared, []):
        if place := _PLACES.get(parameter["in"]):
            schemas.setdefault(place, []).append(parameter["schema"])

    return schemas


def pagination_note(response: Response) -> str | None:
    """Return the pagination header, so that a page isn't taken for the whole list."""
    header = response.headers.get("X-Pagination")
    return f"Pagination: {header}" if header else None
