"""Handlers that declare their arguments and result with type hints."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from itertools import pairwise
from traceback import walk_stack
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from marshmallow import fields

from ..context import Context
from ..errors import ConfigurationError
from ..policy import takes
from ..schema import adapt, holds_model, is_model
from .handler_layers import handler_layers, without_decorators

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NONE = type(None)
#: A handler with only these types needs no pydantic, which is slow to import.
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
        return self.function(*leading, **given)


@dataclass(frozen=True)
class _Hint:
    #: ``Any`` stands in for what is missing or can't be evaluated.
    type: Any
    unresolved: str | None = None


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
    names = _namespace(inner)
    hints = {each.name: _evaluate(each.annotation, names) for each in parameters}

    if takes(handler, "args", "ctx"):
        pairs = list(_may_be_args_and_ctx(signature, hints))

        if takes(visible, "args", "ctx") and pairs[0]:
            return None

        # A decorator may add arguments before or after these two, or convert 'args'.
        if any(hasattr(each, "__wrapped__") for each in outer):
            if any(pairs) or "args" in hints:
                return None

    # Most likely 'ctx' was forgotten, rather than one untyped argument intended.
    if [(p.name, p.annotation) for p in parameters] == [("args", Parameter.empty)]:
        return None

    where = f"The signature of {name!r}"
    contexts = tuple(p.name for p in parameters if _gets_context(p, hints[p.name]))
    arguments = [each for each in parameters if each.name not in contexts]
    returns = _evaluate(signature.return_annotation, names)

    for hint in (returns, *(hints[each.name] for each in arguments)):
        if hint.unresolved:
            raise ConfigurationError(
                f"{where} has the annotation {hint.unresolved!r}, which can't be"
                " evaluated. Define or import its names before the function, and not"
                " only under 'TYPE_CHECKING'."
            )

    return TypedHandler(
        handler,
        _input_schema(arguments, hints, where),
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


def _namespace(function: Any) -> dict[str, Any]:
    """Return the names that a function's postponed annotations may use.

    They include the locals of an app factory that is still running.
    """
    code = getattr(function, "__code__", None)
    names: dict[str, Any] = {}

    for frame, _ in walk_stack(inspect.currentframe()):
        if code is not None and any(code is each for each in frame.f_code.co_consts):
            names, code = {**frame.f_locals, **names}, frame.f_code

    return {"Context": Context, **getattr(function, "__globals__", {}), **names}


def _evaluate(annotation: Any, names: dict[str, Any]) -> _Hint:
    if annotation is Parameter.empty:
        return _Hint(Any)

    holder = SimpleNamespace(__annotations__={"value": annotation})

    try:
        return _Hint(get_type_hints(holder, names, {}, include_extras=True)["value"])
    except Exception as e:  # Python never evaluates it, so it may be any text.
        # The rest may still show that it isn't a dict, as in 'list[Missing]'.
        if isinstance(e, NameError) and e.name and e.name not in names:
            rest = _evaluate(annotation, names | {e.name: Any})
            return _Hint(rest.type, str(annotation))

        return _Hint(Any, str(annotation))


def _alternatives(kind: Any) -> list[Any]:
    """Return the members of a union, seen through ``Annotated`` and aliases."""
    if get_origin(kind) is Annotated:
        return _alternatives(get_args(kind)[0])

    if get_origin(kind) in (Union, UnionType):
        return [each for member in get_args(kind) for each in _alternatives(member)]

    inner = getattr(kind, "__supertype__", None) or getattr(kind, "__value__", None)
    return [kind] if inner is None else _alternatives(inner)


def _may_be(hint: _Hint, actual: type) -> bool:
    alternatives = _alternatives(hint.type)

    for each in alternatives:
        kind = get_origin(each) or each

        # A dict of arguments is a collection, but only of strings.
        if kind is Literal or (
            kind in (Iterable, Collection)
            and get_args(each) not in ((), (str,), (Any,))
        ):
            continue

        if kind is Any or not isinstance(kind, type):
            return True

        try:
            if actual in kind.__mro__ or issubclass(actual, kind):
                return True
        except TypeError:  # A protocol, which can't be tested.
            return True

    return alternatives == [_NONE]


def _may_be_args_and_ctx(
    signature: inspect.Signature, hints: dict[str, _Hint]
) -> Iterator[bool]:
    """Yield whether each two neighbouring positions could take ``args`` and ``ctx``."""
    names = []

    for name, each in signature.parameters.items():
        if each.kind is Parameter.VAR_POSITIONAL:
            names += [name, name]
        elif each.kind in _POSITIONAL:
            names.append(name)

    for first, second in pairwise(names):
        # Annotations are never enforced, so that of 'ctx' may be wrong.
        yield _may_be(hints.get(first, _Hint(Any)), dict) and (
            second == "ctx" or _may_be(hints.get(second, _Hint(Any)), Context)
        )


def _gets_context(parameter: Parameter, hint: _Hint) -> bool:
    return (parameter.name == "ctx" and hint.type is Any) or any(
        Context in getattr(each, "__mro__", ()) for each in _alternatives(hint.type)
    )


def _is_data(kind: Any) -> bool:
    """Whether a return type holds a model, and none of MCP's own result types."""

    def is_content(kind: Any) -> bool:
        own = is_model(kind) and kind.__module__.startswith("mcp_types")
        return own or any(map(is_content, get_args(kind)))

    return holds_model(kind) and not is_content(kind)


def _input_schema(
    parameters: list[Parameter], hints: dict[str, _Hint], where: str
) -> Any:
    plain = {p.name: _plain_field(hints[p.name].type, p.default) for p in parameters}

    if None not in plain.values():
        return plain

    from ..schema.pydantic import parameters_model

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
