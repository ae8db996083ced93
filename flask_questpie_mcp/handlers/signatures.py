"""Read a handler's arguments and result from its parameters and type hints.

Start at :func:`typed_handler`, which tells such a handler from one that takes
``(args, ctx)``. It looks through decorators, partials and bound methods.
``functools.wraps`` is trusted: a wrapper of ``(*args, **kwargs)`` has the signature of
the function that it wraps. One that names its own parameters has those.

Annotations are evaluated one by one, since some may not be defined.

``*args``, ``**kwargs`` and what a partial binds are not arguments, and a parameter with
no annotation takes any JSON. A signature of only ``str``, ``int``, ``float`` and
``bool`` doesn't import pydantic. ``Model | None`` and ``dict[str, Model]`` as return
types give no output schema, but the value is dumped through them. Other return types
are ignored, as is that of an ``(args, ctx)`` handler.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from itertools import pairwise
from traceback import walk_stack, walk_tb
from types import MethodType, NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from marshmallow import fields

from .. import compat
from ..auth.rules import Access
from ..context import Context
from ..errors import ConfigurationError
from ..release import Scopes, check_rule, takes
from ..schema import adapt, holds_model, is_model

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
        signature = compat.signature(visible, follow_wrapped=False)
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


Handler = Callable[[Any, Context], Any]


def declared_access(access: object, scopes: object, name: str) -> Access:
    """Parse the ``access`` and ``scopes`` of a tool, resource or prompt."""
    return Access(
        check_rule(access, f"'access' of {name!r}"),
        Scopes.parse(scopes, f"'scopes' of {name!r}"),
    )


def check_handler(function: Any, name: str, *parameters: str) -> None:
    """Raise now if calling the function with these arguments would fail later."""
    if inspect.iscoroutinefunction(function):
        raise ConfigurationError(
            f"The handler of {name!r} is async, which isn't supported. Make it a plain"
            " function, with 'def'."
        )

    if not takes(function, *parameters):
        raise ConfigurationError(
            f"The handler of {name!r} must be a plain function that takes"
            f" ({', '.join(parameters)})."
        )


def docstring(value: object) -> str | None:
    """Return an object's own docstring, without its indentation."""
    while isinstance(value, partial):
        value = value.func

    return inspect.cleandoc(value.__doc__ or "") or None


def handler_layers(function: Any) -> Iterator[Any]:
    """Yield a callable, then each one that it stands for, down to a plain function."""
    while function is not None:
        yield function

        if isinstance(function, partial):
            function = function.func
        elif isinstance(function, MethodType):
            function = function.__func__
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        else:
            call = type(function).__call__
            function = call if inspect.isfunction(call) else None


def without_decorators(function: Any, bound: int = 0) -> Any:
    """Remove the wrappers that have no parameters of their own.

    :param bound: How many leading arguments are already given, such as ``self``.
    """
    if isinstance(function, partial):
        inner = without_decorators(function.func, bound + len(function.args))
        return partial(inner, *function.args, **function.keywords)

    if isinstance(function, MethodType):
        inner = without_decorators(function.__func__, bound + 1)
        return MethodType(inner, function.__self__)

    if _is_wrapper(function) and _passes_arguments_on(function, bound):
        return without_decorators(function.__wrapped__, bound)

    return function


def has_wrapper(function: Any) -> bool:
    """Whether the signature of a callable is that of a decorator's wrapper."""
    decorated = (f for f in handler_layers(function) if hasattr(f, "__wrapped__"))
    return _is_wrapper(next(decorated, None))


def is_decorated(function: Any) -> bool:
    """Whether a wrapper is trusted to have the signature of what it wraps."""
    return any(map(_is_wrapper, handler_layers(function)))


def _is_wrapper(function: Any) -> bool:
    """A wrapper that sets ``__signature__`` is taken at its word."""
    return hasattr(function, "__wrapped__") and not hasattr(function, "__signature__")


def _passes_arguments_on(wrapper: Any, bound: int) -> bool:
    try:
        own = compat.signature(wrapper, follow_wrapped=False).parameters.values()
    except ValueError:  # Written in C, as 'functools.cache' is.
        return True

    # Arguments from a signature are passed by keyword.
    leading = [each for each in own if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return len(leading) <= bound and any(each.kind is each.VAR_KEYWORD for each in own)


@dataclass(frozen=True)
class Hint:
    #: ``Any`` stands in for what is missing or can't be evaluated.
    type: Any
    unresolved: str | None = None


def annotation_names(function: Any) -> dict[str, Any]:
    """Return the names that a function's postponed annotations may use.

    They include the locals of an app factory that is still running.
    """
    code = getattr(function, "__code__", None)
    names: dict[str, Any] = {}

    for frame, _ in walk_stack(inspect.currentframe()):
        if code is not None and any(code is each for each in frame.f_code.co_consts):
            names, code = {**frame.f_locals, **names}, frame.f_code

    return {"Context": Context, **getattr(function, "__globals__", {}), **names}


def evaluate(annotation: Any, names: dict[str, Any]) -> Hint:
    if annotation is Parameter.empty:
        return Hint(Any)

    holder = SimpleNamespace(__annotations__={"value": annotation})

    try:
        return Hint(get_type_hints(holder, names, {}, include_extras=True)["value"])
    except Exception as e:  # Python never evaluates it, so it may be any text.
        text = getattr(annotation, "__forward_arg__", None) or str(annotation)

        # The rest may still show that it isn't a dict, as in 'list[Missing]'.
        if isinstance(e, NameError) and e.name and e.name not in names:
            rest = evaluate(annotation, names | {e.name: Any})
            return Hint(rest.type, text)

        return Hint(Any, text)


def union_members(kind: Any) -> list[Any]:
    """Return the members of a union, seen through ``Annotated`` and aliases."""
    if get_origin(kind) is Annotated:
        return union_members(get_args(kind)[0])

    if get_origin(kind) in (Union, UnionType):
        return [each for member in get_args(kind) for each in union_members(member)]

    inner = getattr(kind, "__supertype__", None) or getattr(kind, "__value__", None)
    return [kind] if inner is None else union_members(inner)


def may_be(hint: Hint, actual: type) -> bool:
    """Whether the hint allows an instance of ``actual``, or is just ``None``."""
    members = union_members(hint.type)

    for each in members:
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

    return members == [NoneType]
