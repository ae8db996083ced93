"""Schemas: describe them as JSON Schema, load arguments and dump results.

Each kind of schema has an :class:`Adapter`. ``Input`` and ``Output`` work with any.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import is_dataclass
from functools import partial
from typing import Any, get_args, get_origin

from .adapter import Adapter
from .coercion import Problem
from .json_schema import JSONSchema, JSONSchemaAdapter
from .json_values import is_pydantic_model
from .marshmallow import MarshmallowAdapter
from .marshmallow.introspection import has_own_init


def adapt(spec: Any, where: str, *, for_view: bool = False) -> Adapter:
    """Return the adapter for a schema, or raise ``ConfigurationError``.

    To support another library, add a branch that imports its adapter. Recognise its
    schemas through ``sys.modules``, so that other apps never import it.

    :param for_view: The JSON is read or written by one of the app's views, so it must
        be as the schema's own library has it.
    """
    if isinstance(spec, Adapter):
        return spec

    if is_form_class(spec):
        from .wtforms import WTFormsAdapter

        return WTFormsAdapter(spec, where)

    if isinstance(spec, JSONSchema):
        return JSONSchemaAdapter(spec, where)

    if holds_model(spec):
        from .pydantic import PydanticAdapter

        return PydanticAdapter(spec, where, for_view)

    if restx := sys.modules.get("flask_restx"):
        item = spec[0] if isinstance(spec, list) and len(spec) == 1 else spec

        if isinstance(item, restx.model.ModelBase):
            from .restx_models import ModelAdapter

            return ModelAdapter(spec, where)

        if isinstance(spec, restx.reqparse.RequestParser):
            from .restx_parsers import ParserAdapter

            return ParserAdapter(spec.args, where)

    if has_own_init(spec):
        return _PerUseAdapter(spec, where)

    return MarshmallowAdapter(spec, where)


class _PerUseAdapter(MarshmallowAdapter):
    """Makes an instance for each use, as a view does. The first is only advertised."""

    def __init__(self, spec: Any, where: str) -> None:
        super().__init__(spec, where)
        self._fresh = partial(MarshmallowAdapter, spec, where)

    def validate(self, arguments: dict[str, Any]) -> Iterable[Problem]:
        return self._fresh().validate(arguments)

    def load(self, arguments: dict[str, Any]) -> Any:
        return self._fresh().load(arguments)

    def dump(self, value: Any, max_values: float) -> Any:
        fresh = self._fresh()
        fresh.describe("dump")  # Builds the nested schemas, which dumping looks at.
        return fresh.dump(value, max_values)


def is_model(kind: Any) -> bool:
    """Return whether this is a pydantic model, a dataclass or a ``TypedDict``."""
    return isinstance(kind, type) and (
        is_pydantic_model(kind)
        or is_dataclass(kind)
        # Unlike 'typing.is_typeddict', this knows those of 'typing_extensions' too.
        or hasattr(kind, "__required_keys__")
    )


def holds_model(kind: Any) -> bool:
    """Return whether this is a model, or a type such as ``list[Model]``."""
    return is_model(get_origin(kind) or kind) or any(map(holds_model, get_args(kind)))


def is_form_class(spec: object) -> bool:
    """Return whether this is a WTForms class, without importing WTForms."""
    form = getattr(sys.modules.get("wtforms"), "Form", ())
    return isinstance(spec, type) and issubclass(spec, form)
