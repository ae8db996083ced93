"""Evaluate a function's annotations one by one, since some may not be defined."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from inspect import Parameter
from traceback import walk_stack
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from ..context import Context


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
        # The rest may still show that it isn't a dict, as in 'list[Missing]'.
        if isinstance(e, NameError) and e.name and e.name not in names:
            rest = evaluate(annotation, names | {e.name: Any})
            return Hint(rest.type, str(annotation))

        return Hint(Any, str(annotation))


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
