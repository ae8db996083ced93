"""Describe any kind of schema as JSON Schema, load arguments and dump results.

:func:`adapt` chooses the :class:`.Adapter` for a schema. :class:`Input` and
:class:`Output` work with any of them.

- ``adapter``: the interface.
- ``coercion``: reads arguments as models send them, and words their errors.
- ``values``: Python values as plain JSON.
- ``nodes``: builds JSON Schema that every host accepts.
- ``marshmallow``, ``jsonschema``, ``pydantic`` and ``restx``: the adapters.
- ``generated``: adjusts the JSON Schema that the last two libraries generate.
- ``uploads``: a file as an argument.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from math import inf
from typing import Any, get_args, get_origin

from ..errors import ConfigurationError
from .adapter import Adapter
from .coercion import Problem, Problems, input_error
from .jsonschema import JSONSchema, JSONSchemaAdapter, ResultValidator
from .marshmallow import MarshmallowAdapter
from .marshmallow.introspection import has_own_init
from .nodes import Node, portable_enums, types_of, with_references_under
from .uploads import read_files, takes_files
from .values import is_pydantic_model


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
        from ..routes.forms.wtforms import WTFormsAdapter

        return WTFormsAdapter(spec, where)

    if isinstance(spec, JSONSchema):
        return JSONSchemaAdapter(spec, where)

    if holds_model(spec):
        from .pydantic import PydanticAdapter

        return PydanticAdapter(spec, where, for_view)

    if restx := sys.modules.get("flask_restx"):
        item = spec[0] if isinstance(spec, list) and len(spec) == 1 else spec

        if isinstance(item, restx.model.ModelBase):
            from .restx import ModelAdapter

            return ModelAdapter(spec, where)

        if isinstance(spec, restx.reqparse.RequestParser):
            from .restx import ParserAdapter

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


class InvalidArguments(dict[str, Any]):
    """Normalized arguments, with the problems that coercing them found.

    They are reported when the arguments are loaded, together with the schema's own, so
    that none of the app's code runs before the budgets and authorization are checked.
    """

    def __init__(self, arguments: dict[str, Any], problems: Problems) -> None:
        super().__init__(arguments)
        self.problems = problems


class Input:
    """The arguments of a tool, prompt, route or elicitation.

    :param spec: Any kind of schema, or ``None`` for no arguments.
    :param where: Starts the message of a :class:`ConfigurationError`.
    """

    def __init__(self, spec: Any, where: str) -> None:
        self.where = where
        self.adapter = adapt(spec, where)
        #: The JSON Schema with every ``enum``, whether or not it is portable.
        self.exact_schema = exact = self.adapter.describe("load")
        #: The JSON Schema to advertise.
        self.json_schema = exact if self.adapter.verbatim else portable_enums(exact)
        self.takes_files = takes_files(exact)
        self._coerce = self.adapter.coercer()

        if exact.get("type") != "object":
            raise ConfigurationError(
                f"{where} must describe an object, since arguments have names. Put a"
                ' list under a name, or state "type": "object" in a JSONSchema.'
            )

    def normalize(self, given: dict[str, Any]) -> dict[str, Any]:
        """Coerce arguments. Return the same object if nothing had to change."""
        problems: Problems = []
        arguments: dict[str, Any] = self._coerce(given, (), problems)
        return InvalidArguments(arguments, problems) if problems else arguments

    def load_normalized(self, arguments: dict[str, Any], ctx: object = None) -> Any:
        """Load the object that ``normalize`` returned. Don't pass a copy.

        It ignores ``ctx``, which it takes in order to serve as an operation's ``load``.
        """
        if isinstance(arguments, InvalidArguments):
            raise input_error(self.problems(arguments, arguments.problems))

        if self.takes_files:
            arguments = self.with_files(arguments)

        return self.adapter.load(arguments)

    def with_files(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return normalized arguments with their files read."""
        problems: Problems = []
        read: dict[str, Any] = read_files(self.exact_schema, arguments, problems)

        if problems:
            raise input_error(problems)

        return read

    def load(self, given: dict[str, Any]) -> Any:
        """Normalize and load arguments, or raise ``invalid_input``."""
        return self.load_normalized(self.normalize(given))

    def problems(self, arguments: dict[str, Any], known: Problems) -> Iterator[Problem]:
        """Validate normalized arguments without loading them.

        :param known: The problems that normalizing found. They are yielded first.
        """
        if self.takes_files:
            known = list(known)
            arguments = read_files(self.exact_schema, arguments, known)

        if not known:
            yield from self.adapter.validate(arguments)
            return

        yield from known
        paths = {path for path, _ in known}

        # A value that could not be coerced may make the schema itself raise.
        with suppress(ArithmeticError, TypeError, ValueError):
            yield from (
                p for p in self.adapter.validate(arguments) if p[0] not in paths
            )


class Output:
    """A tool's output schema. It takes the same kinds of schema as :class:`.Input`."""

    def __init__(self, spec: Any, where: str) -> None:
        self._adapter = adapter = adapt(spec, where)
        exact = adapter.describe("dump")
        # Hosts assert formats, so it is better to fail here, where the log says why.
        self._validator = ResultValidator(exact, where, formats=not adapter.verbatim)
        self._wrapped = exact.get("type") != "object"
        node = exact if adapter.verbatim else portable_enums(exact)
        #: The JSON Schema to advertise.
        self.json_schema = _under_value(node, where) if self._wrapped else node

    def dump(self, value: Any, max_values: float = inf) -> Any:
        """Return the value as valid JSON. A non-object is not put under ``value``."""
        value = self._adapter.dump(value, max_values)
        self._validator.check(value)
        return value

    def check(self, value: Any) -> None:
        """Raise unless this JSON is valid, whether or not it is under ``value``."""
        if self._wrapped and isinstance(value, dict) and value.keys() == {"value"}:
            value = value["value"]

        self._validator.check(value)


def _under_value(node: Node, where: str) -> Node:
    if not types_of(node) or "object" in types_of(node):
        raise ConfigurationError(
            f"{where} must have a 'type' at its root: either 'object', or only others."
        )

    # With an '$id' it is a document of its own, wherever it is put.
    inner = dict(node) if "$id" in node else with_references_under("value", node)
    dialect = {"$schema": inner.pop("$schema")} if "$schema" in inner else {}
    return {
        **dialect,
        "type": "object",
        "properties": {"value": inner},
        "required": ["value"],
    }
