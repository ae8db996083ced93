"""Find the places in a rule's source where Python drops a filter, or a part of one.

A filter is a dict, so ``a and b`` is just ``b``, and a repeated key replaces the first.
The result is a valid filter that admits more rows than its author meant.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import FunctionType, MethodType

from .static_names import (
    Names,
    assignment,
    attribute_of,
    classes_of,
    definitions_of,
    is_a,
    is_library,
    local_names,
    outer_names,
    value_of,
)

_GROUPS = {"AND", "OR", "NOT"}
_FIX = """Join filters with '{"AND": [a, b]}' or '{"OR": [a, b]}'."""

#: A filter's keys. It is empty for any other value, and for one that is unknown.
Keys = frozenset[str]


@dataclass(frozen=True)
class FilterSource:
    """A function's syntax tree, and the models that its filters may be about."""

    tree: ast.AST
    names: Names
    models: Sequence[type]
    #: Each expression is resolved once, which also ends a recursion.
    known: dict[ast.expr, set[Keys]] = field(default_factory=dict)

    def fix_for(self, node: ast.expr) -> str | None:
        """Return how to fix the expression, if it drops a filter."""
        match node:
            case ast.BoolOp(op=ast.Or(), values=[*tested, last]) if _is_empty(last):
                tested.pop()  # Nothing is lost if only an empty default follows.
            case ast.BoolOp(values=[*tested, _]):
                pass
            case ast.Call(
                func=ast.Name(id="all" | "any"),
                args=[ast.List(elts=tested) | ast.Tuple(elts=tested)],
            ):
                pass
            case _:
                return _FIX if self._repeats_key(node) else None

        return _FIX if any(self._drops(node, each) for each in tested) else None

    def _drops(self, node: ast.expr, operand: ast.expr) -> bool:
        if not any(results := self._results(operand)):
            return False

        # As in 'found and {"AND": [found, ...]}'.
        if sum(ast.dump(each) == ast.dump(operand) for each in ast.walk(node)) > 1:
            return False

        # A helper may return a filter or False, and a rule may test which it was.
        tests = (getattr(each, "test", None) for each in ast.walk(self.tree))
        asks = isinstance(getattr(node, "op", None), ast.Or) or any(
            node in ast.walk(test) for test in tests if test
        )
        return all(results) or not asks

    def _repeats_key(self, node: ast.expr) -> bool:
        """A merge may replace a field's value on purpose, but hardly a whole group."""
        written, merged = _parts(node)
        groups = [key for each in merged for key in self._keys(each) & _GROUPS]
        keys = written + groups
        return len(set(keys)) < len(keys) and bool(self._as_filter(keys))

    def _keys(self, node: ast.expr) -> Keys:
        """Return the keys that the expression always has."""
        return frozenset.intersection(*self._results(node))

    def _results(self, node: ast.expr) -> set[Keys]:
        """Return the keys of each value that the expression may have."""
        if node not in self.known:
            self.known[node] = {Keys()}
            found = [source._results(each) for source, each in self._origins(node)]
            self.known[node] = set().union(*found) or {self._own_keys(node)}

        return self.known[node]

    def _own_keys(self, node: ast.expr) -> Keys:
        if type(value := value_of(node, self.names)) is dict:
            return self._as_filter(value)

        written, merged = _parts(node)
        return self._as_filter(set(written).union(*map(self._keys, merged)))

    def _origins(self, node: ast.expr) -> Iterator[tuple[FilterSource, ast.expr]]:
        """Yield the other expressions from which this one gets its value."""
        match node:
            case ast.IfExp(body=body, orelse=other):
                yield from ((self, body), (self, other))
            case ast.BoolOp(values=values):
                yield from ((self, each) for each in values)
            case ast.Name(id=name) if self._times_set(name) == 1:
                for assigned in map(assignment, ast.walk(self.tree)):
                    if assigned and assigned[0] == name:
                        yield self, assigned[1]
            case ast.Call(func=callee):
                yield from self._returned(value_of(callee, self.names))

                if isinstance(callee, ast.Attribute):
                    for each in classes_of(callee.value, self.names, self.models):
                        yield from self._returned(attribute_of(each, callee.attr))

    def _times_set(self, name: str) -> int:
        return sum(
            isinstance(node.ctx, ast.Store)
            for node in ast.walk(self.tree)
            if isinstance(node, ast.Name) and node.id == name
        )

    def _returned(self, callee: object) -> Iterator[tuple[FilterSource, ast.expr]]:
        function = attribute_of(callee, "__wrapped__") or callee

        if type(function) is MethodType:
            function = function.__func__

        if type(function) is not FunctionType or is_library(function):
            return

        outer = outer_names(function)

        for tree in definitions_of(function.__code__):
            source = replace(self, tree=tree, names=outer | local_names(tree, outer))

            if isinstance(tree, ast.Lambda):
                yield source, tree.body
                continue

            for node in ast.walk(tree):
                if isinstance(node, ast.Return):
                    yield source, node.value or ast.Constant(None)

            if not isinstance(tree.body[-1], ast.Return):
                yield source, ast.Constant(None)

    def _as_filter(self, keys: Iterable[object]) -> Keys:
        """Return the keys if they could be a filter's, unlike those of other dicts."""
        texts = [str(key) if is_a(key, str) else "" for key in keys]
        heads = {key.partition(".")[0] for key in texts if key.upper() not in _GROUPS}

        for model in self.models:
            if all(attribute_of(model, head) is not None for head in heads):
                return Keys(texts)

        return Keys()


def _is_empty(node: ast.expr) -> bool:
    return ast.unparse(node) in ("{}", "dict()", "None", "False")


def _parts(node: ast.expr) -> tuple[list[str], list[ast.expr]]:
    """Return the keys that a new dict spells out, and the dicts that it merges."""
    match node:
        case ast.Dict(keys=keys, values=values):
            written = [str(k.value) for k in keys if isinstance(k, ast.Constant)]
            return written, [v for k, v in zip(keys, values, strict=True) if k is None]
        case ast.Call(func=ast.Name(id="dict"), args=args, keywords=keywords):
            written = [each.arg for each in keywords if each.arg]
            return written, args + [each.value for each in keywords if not each.arg]
        case ast.BinOp(left=left, op=ast.BitOr(), right=right):
            return [], [left, right]

    return [], []
