"""The one place that knows flask-smorest, whose views already declare their input."""

from __future__ import annotations

from typing import Any

from flask import Response

from ...errors import ConfigurationError
from .url_rules import layers

_PLACES = {
    "json": "body",
    "json_or_form": "body",
    "form": "form",
    "query": "query",
    "querystring": "query",
    "files": "files",
}


def declared_schemas(function: Any, name: str) -> dict[str, list[Any]]:
    """The view's schemas, under ``body``, ``form`` and ``query``."""
    # flask-smorest keeps them on the function, and has no public way to read them.
    doc: dict[str, Any] = next(
        (each._apidoc for each in layers(function) if hasattr(each, "_apidoc")), {}
    )
    parameters = list(doc.get("arguments", {}).get("parameters", ()))
    schemas: dict[str, list[Any]] = {}

    if "pagination" in doc:
        parameters.append(doc["pagination"]["parameters"])

    for parameter in parameters:
        if place := _PLACES.get(parameter["in"]):
            schemas.setdefault(place, []).append(parameter["schema"])

    if "files" in schemas:
        raise ConfigurationError(
            f"The view of {name!r} takes uploaded files, which a tool's arguments can't"
            " carry. Write a custom tool for it."
        )

    return schemas


def pagination_note(response: Response) -> str | None:
    """Without this header, a model would take one page for the whole list."""
    header = response.headers.get("X-Pagination")
    return f"Pagination: {header}" if header else None
