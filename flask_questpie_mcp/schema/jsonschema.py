"""Validate values against JSON Schema, and adapt the schemas that are written in it.

No remote reference is ever fetched. ``jsonschema`` validates arguments, because it
yields errors lazily and its keywords can be replaced. ``jsonschema-rs`` is much faster,
but builds every error before it returns one, so it is only used to accept results. Both
are imported on first use.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from fractions import Fraction
from functools import cache, cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import msgspec

from ..errors import ConfigurationError
from .adapter import Adapter
from .coercion import MAX_PROBLEMS, MISSING_FIELD, Path, Problems, unknown_field
from .nodes import Direction, Node
from .values import encode_text

if TYPE_CHECKING:
    from jsonschema import ValidationError


class JSONSchema:
    """A schema that is advertised as given, and checked by ``jsonschema``.

    Arguments are coerced as for any schema, with no change of time zone. Of the
    formats, only ``date``, ``time`` and ``date-time`` are asserted, and a ``pattern``
    is a Python regular expression. An input schema's ``type`` must be ``object``. An
    output of another type is advertised, and sent, under ``value``.

    :param schema: Draft 2020-12, unless its ``$schema`` names another. A ``$ref`` must
        point within it: nothing is fetched.
    """

    def __init__(self, schema: Mapping[str, Any]) -> None:
        if not isinstance(schema, Mapping):
            raise ConfigurationError(
                f"'JSONSchema' takes a dict, not {type(schema).__name__}."
            )

        try:
            encoded = msgspec.json.encode(dict(schema), enc_hook=encode_text)
        except (TypeError, ValueError, RecursionError) as e:
            raise ConfigurationError(f"A 'JSONSchema' must be plain JSON: {e}.") from e

        #: A copy of the schema.
        self.schema: dict[str, Any] = msgspec.json.decode(encoded)

    def __repr__(self) -> str:
        return f"JSONSchema({self.schema!r})"


class JSONSchemaAdapter(Adapter):
    verbatim = True

    def __init__(self, spec: JSONSchema, where: str) -> None:
        super().__init__(where)
        self._schema = spec.schema
        self._validator = Validator(spec.schema, where)

    def describe(self, direction: Direction) -> Node:
        return self._schema

    def validate(self, arguments: dict[str, Any]) -> Problems:
        return self._validator.problems(arguments)


# The library's own messages quote the value.
_MESSAGES = {
    "type": "Must be of type {}.",
    "enum": "Must be one of: {}.",
    "const": "Must be equal to {}.",
    "minimum": "Must be greater than or equal to {}.",
    "maximum": "Must be less than or equal to {}.",
    "exclusiveMinimum": "Must be greater than {}.",
    "exclusiveMaximum": "Must be less than {}.",
    "multipleOf": "Must be a multiple of {}.",
    "minLength": "Shorter than minimum length {}.",
    "maxLength": "Longer than maximum length {}.",
    "pattern": "Must match the pattern {}.",
    "minItems": "Must have at least {} items.",
    "maxItems": "Must have at most {} items.",
    "uniqueItems": "Must not repeat an item.",
    "minProperties": "Must have at least {} fields.",
    "maxProperties": "Must have at most {} fields.",
    "anyOf": "Must fit one of the alternatives in the schema.",
    "oneOf": "Must fit exactly one of the alternatives in the schema.",
    "format": "Must be in the format {}.",
    None: "Not allowed.",
}
_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_FORMATS = {
    "date": f"^{_DATE}$",
    "date-time": f"^{_DATE}T[0-9:.]{{8,}}(Z|[+-][0-9]{{2}}:[0-9]{{2}})$",
    "uuid": "(?i)^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$",
}


class Validator:
    """Lists a value's problems. Raises ``ConfigurationError`` for an invalid schema.

    :param formats: Which of ``date``, ``date-time`` and ``uuid`` to assert.
    """

    def __init__(self, schema: Node, where: str, formats: Iterable[str] = ()) -> None:
        import jsonschema
        import referencing

        dialect: Any = jsonschema.Draft202012Validator

        if "$schema" in schema:
            named = {"$schema": str(schema["$schema"])}
            dialect = jsonschema.validators.validator_for(named, default=None)  # type: ignore[arg-type]

        if dialect is None:
            raise ConfigurationError(
                f"{where} names an unknown dialect in '$schema'. Leave it out for"
                " draft 2020-12."
            )

        try:
            dialect.check_schema(schema)
        except jsonschema.SchemaError as e:
            raise ConfigurationError(
                f"{where} is not valid JSON Schema, at {e.json_path}: {e.message}."
            ) from e

        _check_references(schema, where)
        # A reference back to a root that names its dialect would undo our keywords.
        schema = {key: value for key, value in schema.items() if key != "$schema"}
        checker = jsonschema.FormatChecker(())

        for name in formats:
            checker.checks(name)(partial(_has_format, _FORMATS[name]))

        # With a registry of its own, the library retrieves nothing.
        self._validator = _with_safe_keywords(dialect)(
            schema, registry=referencing.Registry(), format_checker=checker
        )

    def problems(self, value: Any, if_none: str = "") -> Problems:
        """:param if_none: The message for a ``None`` in place of another type."""
        errors = islice(self._validator.iter_errors(value), 4 * MAX_PROBLEMS)
        return list(dict.fromkeys(p for e in errors for p in _explain(e, if_none)))


class ResultError(ValueError):
    """A result does not match its schema. The message quotes none of its values."""

    def __init__(self, problem: str, path: Path = ()) -> None:
        place = ".".join(map(str, path)) or "its root"
        super().__init__(
            f"The result does not fit its output schema at {place}: {problem}"
        )


class ResultValidator:
    """Checks results. ``jsonschema`` sees only what ``jsonschema-rs`` rejects."""

    def __init__(self, schema: Node, where: str, formats: bool) -> None:
        self._schema, self._where, self._formats = schema, where, formats

    @cached_property
    def _is_valid(self) -> Callable[[Any], bool] | None:
        return _compile(self._schema, self._formats)

    @cached_property
    def _validator(self) -> Validator:
        return Validator(self._schema, self._where, _FORMATS if self._formats else ())

    def check(self, value: Any) -> None:
        if self._is_valid is not None and self._is_valid(value):
            return

        if_none = "Is None or NaN, but its field lacks 'allow_none=True'."

        for path, message in self._validator.problems(value, if_none):
            raise ResultError(message, path)


def check_schema(schema: Node, where: str) -> None:
    """Raise ``ConfigurationError`` unless this is a valid, self-contained schema."""
    # Only 'Validator' checks references that are never followed.
    if b'"$' in msgspec.json.encode(schema) or _compile(schema, False) is None:
        Validator(schema, where)


def _compile(schema: Node, formats: bool) -> Callable[[Any], bool] | None:
    import jsonschema_rs

    try:
        compiled = jsonschema_rs.validator_for(
            schema, validate_formats=formats, offline=True
        )
    except ValueError:  # It may still be valid: a pattern can use Python's own syntax.
        return None

    return compiled.is_valid


def _has_format(pattern: str, value: object) -> bool:
    return not isinstance(value, str) or re.search(pattern, value) is not None


@cache
def _with_safe_keywords(dialect: Any) -> Any:
    """Return the dialect's validator class, with the unsafe keywords replaced."""
    from jsonschema import validators

    own = {"multipleOf": _multiple_of, "uniqueItems": _unique_items}
    return validators.extend(dialect, own)  # type: ignore[no-untyped-call]


def _multiple_of(
    validator: Any, step: Any, value: Any, schema: Any
) -> Iterator[ValidationError]:
    from jsonschema import ValidationError

    # The library divides floats, which a long integer overflows.
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(
        str(step)
    ):
        yield ValidationError("Not a multiple.")


def _unique_items(
    validator: Any, unique: bool, value: Any, schema: Any
) -> Iterator[ValidationError]:
    from jsonschema import ValidationError

    # The library compares every object with every other: seconds for a thousand.
    if unique and validator.is_type(value, "array"):
        if len(set(map(_hashable, value))) < len(value):
            yield ValidationError("An item is repeated.")


def _hashable(value: Any) -> Hashable:
    """Equal where JSON values are: ``1`` is ``1.0``, but is not ``true``."""
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())

    if isinstance(value, list):
        return tuple(map(_hashable, value))

    return (bool, value) if isinstance(value, bool) else value


def _check_references(schema: dict[str, Any], where: str) -> None:
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    root = Resource.from_contents(schema, default_specification=DRAFT202012)
    pending = [(root, Registry().resolver_with_root(root))]

    while pending:
        resource, resolver = pending.pop()
        pending += [(r, resolver.in_subresource(r)) for r in resource.subresources()]
        node = resource.contents

        for keyword in ("$ref", "$dynamicRef"):
            if isinstance(node, dict) and keyword in node:
                try:
                    resolver.lookup(node[keyword])
                except Unresolvable:
                    raise ConfigurationError(
                        f"{where} refers to {node[keyword]!r}, which is not within it."
                        " Nothing is fetched: put the definition under '$defs'."
                    ) from None


def _explain(error: ValidationError, if_none: str) -> Iterator[tuple[Path, str]]:
    path: Path = tuple(error.absolute_path)
    keyword: Any = error.validator
    rule: Any = error.validator_value
    given: Any = error.instance
    node: Any = error.schema

    if keyword in ("required", "dependentRequired"):
        if keyword == "dependentRequired":
            rule = [name for key in rule if key in given for name in rule[key]]

        for name in rule:
            if name not in given:
                yield (*path, name), MISSING_FIELD
    elif keyword == "additionalProperties":
        known, patterns = node.get("properties", {}), node.get("patternProperties", ())
        unknown = (
            name
            for name in given
            if name not in known and not any(re.search(p, name) for p in patterns)
        )

        for name in islice(unknown, MAX_PROBLEMS + 1):
            yield (*path, name), unknown_field(name, known)
    elif branch := _intended_branch(error):
        for each in branch:
            yield from _explain(each, if_none)
    elif keyword == "type" and given is None and if_none:
        yield path, if_none
    else:
        listed = (
            rule if keyword in ("type", "enum") and isinstance(rule, list) else [rule]
        )
        shown = (" or " if keyword == "type" else ", ").join(map(_show, listed))
        fallback = f"Does not fit the schema's {keyword!r}."
        yield path, _MESSAGES.get(keyword, fallback).format(shown)


def _intended_branch(error: ValidationError) -> list[ValidationError]:
    """Return the errors of the only alternative of the value's type, if any."""
    branches: dict[Any, list[ValidationError]] = {}

    for each in error.context or ():
        branches.setdefault(next(iter(each.relative_schema_path), None), []).append(
            each
        )

    fitting = [
        errors
        for errors in branches.values()
        if not any(e.validator in ("type", "const") and not e.path for e in errors)
    ]
    return fitting[0][:MAX_PROBLEMS] if len(fitting) == 1 else []


def _show(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
