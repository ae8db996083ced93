"""Handlers that declare their arguments and result with type hints."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from itertools import pairwise
from traceback import walk_tb
from typing import Any, get_args

from marshmallow import fields

from ..context import Context
from ..errors import ConfigurationError
from ..policy import takes
from ..schema import adapt, holds_model, is_model
from .handler_layers import (
    handler_layers,
    has_wrapper,
    is_decorated,
    without_decorators,
)
from .type_hints import Hint, annotation_names, evaluate, may_be, union_members

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_DECORATOR_FIX = (
    "A decorator that adds or converts arguments needs 'input_schema' (for a prompt,"
    " 'arguments'), or a wrapper whose own parameters are (args, ctx)."
)
#: A handler with only these types needs no pydantic, which is slow to import, and adds
#: more than a twentieth to a small call.
_PLAIN_FIELDS: dict[Any, Any] = {
    str: fields.String,
    int: fields.Integer,
    float: fields.Float,
    bool: fields.Boolean,
}


@dataclass(frozen=True)
class TypedHandler:
    """Calls a function with the arguments that its own signature describes."""

    function: Callable[..., Any]
    name: str
    input_schema: Any
    #: The return annotation, if it holds a model.
    returns: Any
    arguments: tuple[str, ...]
    #: The parameters that get ``ctx``.
    contexts: tuple[str, ...]
    positional_only: tuple[str, ...]

    def __call__(self, loaded: Any, ctx: Context) -> Any:
        if isinstance(loaded, dict):
            given = dict(loaded)
        else:
            given = dict(zip(self.arguments, vars(loaded).values(), strict=True))

        given.update(dict.fromkeys(self.contexts, ctx))
        leading = [given.pop(name) for name in self.positional_only]

        try:
            return self.function(*leading, **given)
        except (TypeError, IndexError) as e:
            *_, inner = handler_layers(self.function)
            ran = {frame.f_code for frame, _ in walk_tb(e.__traceback__)}

            if not is_decorated(self.function) or getattr(inner, "__code__", 0) in ran:
                raise

            raise ConfigurationError(
                f"The decorator of {self.name!r} failed with the arguments of the"
                f" function's signature. {_DECORATOR_FIX}"
            ) from e


def typed_handler(handler: Any, name: str) -> TypedHandler | None:
    """Read a handler's signature. Return ``None`` for the ``(args, ctx)`` kind."""
    if not callable(handler) or inspect.iscoroutinefunction(handler):
        return None

    try:
        visible = without_decorators(handler)
        signature = inspect.signature(visible, follow_wrapped=False)
    except ValueError:  # Written in C, with no signature to read.
        return None

    *outer, inner = handler_layers(handler)
    # What 'partial' has bound is the app's choice, never the caller's.
    bound = {key for f in outer if isinstance(f, partial) for key in f.keywords}
    parameters = [
        each
        for each in signature.parameters.values()
        if each.name not in bound and each.kind not in _VARIADIC
    ]
    names = annotation_names(inner)
    hints = {each.name: evaluate(each.annotation, names) for each in parameters}

    # 'functools.wraps' copies annotations, so those of a wrapper can't be trusted.
    if takes(handler, "args", "ctx") and (
        has_wrapper(visible) or _may_be_args_and_ctx(signature, hints)
    ):
        return None

    # Most likely 'ctx' was forgotten, rather than one untyped argument intended.
    if [(p.name, p.annotation) for p in parameters] == [("args", Parameter.empty)]:
        return None

    where = f"The signature of {name!r}"
    contexts = tuple(p.name for p in parameters if _gets_context(p, hints[p.name]))
    arguments = [each for each in parameters if each.name not in contexts]
    returns = evaluate(signature.return_annotation, names)

    if is_decorated(handler) and _follows_injected(parameters, hints):
        raise ConfigurationError(
            f"{where} has parameters before (args, ctx). {_DECORATOR_FIX}"
        )

    for hint in (returns, *(hints[each.name] for each in arguments)):
        if hint.unresolved:
            raise ConfigurationError(
                f"{where} has the annotation {hint.unresolved!r}, which can't be"
                " evaluated. Define or import its names before the function, and not"
                " only under 'TYPE_CHECKING'."
            )

    try:
        input_schema = _input_schema(arguments, hints, where)
    except ConfigurationError as e:
        if is_decorated(handler):  # It may be what passes a session or a user.
            raise ConfigurationError(f"{e} {_DECORATOR_FIX}") from e

        raise

    return TypedHandler(
        handler,
        name,
        input_schema,
        returns.type if _is_data(returns.type) else None,
        tuple(each.name for each in arguments),
        contexts,
        tuple(p.name for p in parameters if p.kind is Parameter.POSITIONAL_ONLY),
    )


def with_output_schema(
    typed: TypedHandler, where: str
) -> tuple[Callable[[Any, Context], Any], Any]:
    """Return the handler, and the output schema that its return type gives, if any."""
    if typed.returns is None:
        return typed, None

    adapter = adapt(typed.returns, where)
    node = adapter.describe("dump")

    if node.get("type") == "array" or (
        node.get("type") == "object" and "properties" in node
    ):
        return typed, adapter

    # 'Model | None' can't be advertised, but it still decides which fields are sent.
    return lambda loaded, ctx: adapter.dump(typed(loaded, ctx), float("inf")), None


def _may_be_args_and_ctx(signature: inspect.Signature, hints: dict[str, Hint]) -> bool:
    """Whether the first two positions could take ``args`` and ``ctx``."""
    names = []

    for name, each in signature.parameters.items():
        if each.kind is Parameter.VAR_POSITIONAL:
            names += [name, name]
        elif each.kind in _POSITIONAL:
            names.append(name)

    if len(names) < 2:
        return False

    first, second = (hints.get(name, Hint(Any)) for name in names[:2])
    # Annotations are never enforced, so that of 'ctx' may be wrong.
    return may_be(first, dict) and (names[1] == "ctx" or may_be(second, Context))


def _follows_injected(parameters: list[Parameter], hints: dict[str, Hint]) -> bool:
    """Whether it is as ``(user, args, ctx)``, where no caller may choose ``user``."""
    names = [each.name for each in parameters]
    return ("args", "ctx") in pairwise(names[1:]) and may_be(hints["args"], dict)


def _gets_context(parameter: Parameter, hint: Hint) -> bool:
    return (parameter.name == "ctx" and hint.type is Any) or any(
        Context in getattr(each, "__mro__", ()) for each in union_members(hint.type)
    )


def _is_data(kind: Any) -> bool:
    """Whether a return type holds a model, and none of MCP's own result types."""

    def is_content(kind: Any) -> bool:
        own = is_model(kind) and kind.__module__.startswith("mcp_types")
        return own or any(map(is_content, get_args(kind)))

    return holds_model(kind) and not is_content(kind)


def _input_schema(
    parameters: list[Parameter], hints: dict[str, Hint], where: str
) -> Any:
    plain = {p.name: _plain_field(hints[p.name].type, p.default) for p in parameters}

    if None not in plain.values():
        return plain

    from ..schema.pydantic.annotation_models import parameters_model

    declared = {
        p.name: (hints[p.name].type, ... if p.default is Parameter.empty else p.default)
        for p in parameters
    }
    return adapt(parameters_model(declared, where), where)


def _plain_field(kind: Any, default: Any) -> Any:
    for plain, field in _PLAIN_FIELDS.items():
        if kind in (plain, plain | None):
            if default is Parameter.empty:
                return field(required=True, allow_none=kind != plain)

            if default is None or type(default) is plain:
                return field(load_default=default, allow_none=kind != plain)

    return None
