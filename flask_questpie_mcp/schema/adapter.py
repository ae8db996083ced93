"""The interface that every kind of schema implements: describe, load and dump."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from .coercion import Coercer, Problem, input_error, json_schema_coercer
from .nodes import Direction, Labels, Node
from .values import to_json


class Adapter(ABC):
    """Wraps one schema of one library. ``schema.adapt`` chooses the subclass.

    A subclass must implement :meth:`describe` and :meth:`validate`. The other methods
    default to treating values as plain JSON. :class:`.Input` and :class:`.Output` add
    what all kinds share: the portable profile, error text and checking results.

    :param where: Starts the message of a ``ConfigurationError``.
    """

    #: The app wrote the JSON Schema itself, so it is advertised unchanged.
    verbatim = False

    def __init__(self, where: str) -> None:
        self.where = where

    @abstractmethod
    def describe(self, direction: Direction) -> Node:
        """Return the exact JSON Schema of what is loaded or dumped."""

    @abstractmethod
    def validate(self, arguments: dict[str, Any]) -> Iterable[Problem]:
        """Return the problems with coerced arguments, without building objects."""

    def load(self, arguments: dict[str, Any]) -> Any:
        """Return what a handler gets for coerced arguments, or raise ``ToolError``."""
        if problems := list(self.validate(arguments)):
            raise input_error(problems)

        return arguments

    def dump(self, value: Any, max_values: float) -> Any:
        """Return a handler's value as JSON with at most ``max_values`` values."""
        return to_json(value, max_values)

    def coercer(self) -> Coercer:
        """Return the function that converts loosely typed arguments."""
        return json_schema_coercer(self.describe("load"))

    def labels(self, key: str, node: Node) -> Labels:
        """Return the labels of an argument's choices. ``node`` has their ``enum``."""
        return {}

    def clearable(self) -> list[str]:
        """Return the form fields that keep their value unless they are cleared."""
        return []

    def parses_text(self, key: str) -> bool:
        """Return whether an argument is parsed from a string, as a date is."""
        return False
