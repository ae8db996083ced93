"""Schemas: describe them as JSON Schema, load arguments and dump results.

Each kind of schema has an :class:`Adapter`. ``Input`` and ``Output`` work with any.
"""

from __future__ import annotations

import sys
from typing import Any

from .adapter import Adapter
from .json_schema import JSONSchema, JSONSchemaAdapter
from .marshmallow import MarshmallowAdapter


def adapt(spec: Any, where: str) -> Adapter:
    """Return the adapter for a schema, or raise ``ConfigurationError``.

    To support another library, add a branch that imports its adapter. Recognise its
    schemas through ``sys.modules``, so that other apps never import it.
    """
    if isinstance(spec, Adapter):
        return spec

    if is_form_class(spec):
        from .wtforms import WTFormsAdapter

        return WTFormsAdapter(spec, where)

    if isinstance(spec, JSONSchema):
        return JSONSchemaAdapter(spec, where)

    return MarshmallowAdapter(spec, where)


def is_form_class(spec: object) -> bool:
    """Return whether this is a WTForms class, without importing WTForms."""
    form = getattr(sys.modules.get("wtforms"), "Form", ())
    return isinstance(spec, type) and issubclass(spec, form)
