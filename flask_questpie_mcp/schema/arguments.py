"""Reading and validating the arguments of a call."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import Any

from marshmallow import Schema, ValidationError

from ..errors import ConfigurationError, ToolError
from .export import as_schema, export_schema
from .flat import FlatLoader, flat_loader
from .normalize import field_reader, schema_reader
from .problems import explain, refusal
from .raw import JSONSchema, Validator
from .raw_readers import raw_reader
from .readers import Problems
from .structure import Field
from .values import decode_text as decode_text


class Input:
    """The arguments that something takes.

    :param spec: A marshmallow schema or its class, a dict of fields, a
        :class:`JSONSchema`, or ``None`` for no arguments.
    :param where: Starts the message of a :class:`ConfigurationError`.
    """

    def __init__(self, spec: Any, where: str) -> None:
        self.where = where
        self.schema: Schema | None = None
        self._load_flat: FlatLoader | None = None

        if isinstance(spec, JSONSchema):
            self.json_schema = spec.schema
            self._validator = Validator(spec.schema, where)
            self._read = raw_reader(spec.schema)
        else:
            self.schema = as_schema(spec, where)
            self.json_schema = export_schema(self.schema, "load", where)
            self._read = schema_reader(self.schema)
            self._load_flat = flat_loader(self.schema)

        if self.json_schema.get("type") != "object":
            raise ConfigurationError(
                f"{where} must describe an object, since arguments have names. Put a"
                ' list under a name, or state "type": "object" in a JSONSchema.'
            )

    def normalize(self, given: dict[str, Any]) -> dict[str, Any]:
        """The JSON that was meant. It is the same object if nothing had to change."""
        meant: dict[str, Any] = self._read(given, (), [])
        return meant

    def load(self, given: dict[str, Any]) -> Any:
        """What the handler receives."""
        if self._load_flat and (loaded := self._load_flat(given)) is not None:
            return loaded

        problems: Problems = []
        given = self._read(given, (), problems)

        if self.schema is None or problems:
            self._check(given, problems)
            return given

        try:
            return self.schema.load(given)
        except ValidationError as e:
            raise refusal(explain(e.messages, self.schema, given)) from None

    def validate(self, given: dict[str, Any]) -> None:
        """Refuse what :meth:`load` would, without the schema's ``post_load`` hooks."""
        problems: Problems = []
        self._check(self._read(given, (), problems), problems)

    def _check(self, given: dict[str, Any], problems: Problems) -> None:
        if self.schema is None:
            if problems := self._validator.problems(given):
                raise refusal(problems)
        elif problems:
            messages = {}

            # Tell all at once, unless what the reader found also trips marshmallow.
            with suppress(ArithmeticError, TypeError, ValueError):
                messages = self.schema.validate(given)

            told = {path for path, _ in problems}
            others = explain(messages, self.schema, given)
            raise refusal(chain(problems, (p for p in others if p[0] not in told)))
        elif messages := self.schema.validate(given):
            raise refusal(explain(messages, self.schema, given))


# Filters read many values by the same few fields.
_reader_of = lru_cache(maxsize=1024)(field_reader)


def normalize_field(field: Field, value: Any) -> Any:
    return _reader_of(field)(value, (), [])


def load_field(field: Field, value: Any, path: str) -> Any:
    """Normalise and load one value, which errors place at ``path``."""
    problems: Problems = []
    value = _reader_of(field)(value, (path,), problems)

    if problems:
        raise refusal(problems)

    try:
        return field.deserialize(value)
    except ValidationError as e:
        raise refusal(explain(e.messages, field, value, (path,))) from None


def invalid_input(messages: Any) -> ToolError:
    """The error for messages that are nested as marshmallow nests them."""
    return refusal(explain(messages))
