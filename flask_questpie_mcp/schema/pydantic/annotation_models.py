"""Convert annotations and parameters to types that pydantic accepts."""

from __future__ import annotations

import operator
import sys
import typing
from collections.abc import Mapping
from functools import reduce
from types import UnionType
from typing import Annotated, Any, get_args, get_origin

import pydantic
import typing_extensions

from ...errors import ConfigurationError


def parameters_model(parameters: Mapping[str, tuple[Any, Any]], where: str) -> Any:
    """Return a model that has a field for each parameter, in the same order.

    :param parameters: Each one's annotation, and its default or ``...``.
    """
    # A parameter may have a name that a field can't, such as 'json' or '_id'.
    names = {f"mcp_parameter_{index}": name for index, name in enumerate(parameters)}
    config = pydantic.ConfigDict(
        # Nested dataclasses and typed dicts inherit it.
        alias_generator=lambda key: names.get(key, key),
        val_json_bytes="base64",
    )

    try:
        declared: dict[str, Any] = {
            key: (_described(with_usable_typed_dicts(annotation, {})), default)
            for key, (annotation, default) in zip(
                names, parameters.values(), strict=True
            )
        }
        return pydantic.create_model("Arguments", __config__=config, **declared)
    except (pydantic.PydanticUserError, NameError) as e:
        raise cannot_describe(where, e) from e


def _described(annotation: Any) -> Any:
    """Read ``Annotated[int, "text"]`` as a description."""
    if get_origin(annotation) is Annotated:
        for each in get_args(annotation)[1:]:
            if isinstance(each, str):
                return Annotated[annotation, pydantic.Field(description=each)]

    return annotation


def with_usable_typed_dicts(annotation: Any, copies: dict[Any, Any]) -> Any:
    """Copy each ``typing.TypedDict``, which pydantic refuses before Python 3.12."""
    if sys.version_info >= (3, 12):
        return annotation

    if typing.is_typeddict(annotation):
        if annotation not in copies:
            make: Any = typing_extensions.TypedDict
            copy = copies[annotation] = make(annotation.__name__, {})
            hints = typing_extensions.get_type_hints(annotation, include_extras=True)
            copy.__doc__ = annotation.__doc__
            copy.__required_keys__ = annotation.__required_keys__
            copy.__annotations__ = {
                key: with_usable_typed_dicts(hint, copies)
                for key, hint in hints.items()
            }

        return copies[annotation]

    old = get_args(annotation)
    new = tuple(with_usable_typed_dicts(each, copies) for each in old)

    if new == old:
        return annotation

    if (origin := get_origin(annotation)) is UnionType:
        return reduce(operator.or_, new)

    return origin[new if len(new) > 1 else new[0]]


def cannot_describe(where: str, error: Exception) -> ConfigurationError:
    reason = str(error).splitlines()[0].partition(" Set `arbitrary")[0].rstrip(".")
    return ConfigurationError(
        f"{where} can't be described: {reason}. Use types that JSON can carry, defined"
        " at the top level of a module."
    )
