"""Read the schemas that flask-smorest views already declare."""

from __future__ import annotations

from typing import Any

from flask import Response

from ...compat import smorest_parameters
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
    """Return the view's schemas, under ``body``, ``form`` and ``query``."""
    declared = filter(None, map(smorest_parameters, layers(function)))
    schemas: dict[str, list[Any]] = {}

    for parameter in next(declared, []):
        if place := _PLACES.get(parameter["in"]):
            schemas.setdefault(place, []).append(parameter["schema"])

    if "files" in schemas:
        raise ConfigurationError(
            f"The view of {name!r} takes uploaded files, which a tool's arguments can't"
            " carry. Write a custom tool for it."
        )

    return schemas


def pagination_note(response: Response) -> str | None:
    """Return the pagination header, so that a page isn't taken for the whole list."""
    header = response.headers.get("X-Pagination")
    return f"Pagination: {header}" if header else None
