"""Normalize, validate and load the arguments of a call, for any kind of schema."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..errors import ConfigurationError
from . import adapt
from .coercion import Problem, Problems
from .input_problems import input_error
from .portable_profile import portable_enums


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

        return self.adapter.load(arguments)

    def load(self, given: dict[str, Any]) -> Any:
        """Normalize and load arguments, or raise ``invalid_input``."""
        return self.load_normalized(self.normalize(given))

    def problems(self, arguments: dict[str, Any], known: Problems) -> Iterator[Problem]:
        """Validate normalized arguments without loading them.

        :param known: The problems that normalizing found. They are yielded first.
        """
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
