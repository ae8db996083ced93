"""Read a rule's source for the mistakes with SQL that leave no trace when it runs.

``Post.published_at is not None`` and ``Post.status not in {...}`` are plain ``True``,
and call nothing that could be observed. A module's constants are built before any rule
runs. :mod:`.filter_source` does the same for filters, and :mod:`.truth_tests` catches
the rest. None of the app's code is run here, and a name whose value can't be determined
is assumed not to be SQL.
"""

from __future__ import annotations

import ast
import dis
from collections.abc import Sequence
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.orm import QueryableAttribute

from ..errors import ConfigurationError
from .filter_source import FilterSource
from .static_names import (
    Names,
    assignment,
    attribute_of,
    bind_arguments,
    classes_of,
    definitions_of,
    is_a,
    is_library,
    local_names,
    outer_names,
    parse_file,
    value_of,
)

_IS_FIX = "Use '.is_(None)', '.is_not(None)', '==' or '!='."
_IN_FIX = "Use '.in_()' or '.not_in()'."
_AND_FIX = "Join conditions with '&', '|' and '~', each in parentheses."


def check_rule_source(rule: object, where: str, models: Sequence[type] = ()) -> None:
    """Raise if the rule, or a function that it calls, has one of those mistakes.

    :param models: The classes that a filter may be about, and ``ctx.user`` be one of.
    """
    _Reader(where, models).read_call(rule, [None], {})


class _Reader:
    def __init__(self, where: str, models: Sequence[type]) -> None:
        self._where = where
        self._models = models
        self._seen: set[object] = set()

    def read_call(self, callee: Any, args: list[Any], kwargs: Names) -> None:
        """Read what a call would run. An unknown argument is ``None``."""
        if is_a(callee, partial):
            self.read_call(
                callee.func, [*callee.args, *args], {**callee.keywords, **kwargs}
            )
        elif is_a(callee, MethodType):
            self.read_call(callee.__func__, [callee.__self__, *args], kwargs)
        elif is_a(callee, FunctionType):
            self._read_function(callee, args, kwargs)
        elif is_a(method := attribute_of(callee, "__call__"), MethodType):
            self.read_call(method, args, kwargs)

        if (wrapped := attribute_of(callee, "__wrapped__")) is not None:
            self.read_call(wrapped, args, kwargs)

    def _read_function(
        self, function: FunctionType, args: list[Any], kwargs: Names
    ) -> None:
        code = function.__code__
        arguments = bind_arguments(function, args, kwargs)
        call = (function, *(id(v) for v in arguments.values()))

        if call in self._seen or is_library(function):
            return

        self._seen.add(call)
        names = outer_names(function) | arguments
        definitions = definitions_of(code)

        for definition in definitions:
            local = local_names(definition, names)
            self._read_tree(definition, names | local, function)

        if not definitions:
            self._read_bytecode(code, names)

    def _read_tree(self, tree: ast.AST, names: Names, function: FunctionType) -> None:
        file = function.__code__.co_filename
        filters = FilterSource(tree, names, self._models)

        for node in ast.walk(tree):
            if isinstance(node, ast.expr) and (fix := filters.fix_for(node)):
                raise self._error(ast.unparse(node), file, node.lineno, fix)

            match node:
                case ast.Compare() if fix := _comparison_fix(node, names):
                    if not _checks_for_column(node, tree, names, function.__globals__):
                        raise self._error(ast.unparse(node), file, node.lineno, fix)
                case ast.Call(func=callee, args=args, keywords=keywords):
                    self.read_call(
                        value_of(callee, names),
                        [value_of(arg, names) for arg in args],
                        {k.arg: value_of(k.value, names) for k in keywords if k.arg},
                    )
                case ast.Attribute(value=base, attr=name):
                    self._read_attribute(base, name, names)
                case ast.Name(id=name) if name in function.__globals__:
                    if is_a(names[name], bool, sa.ColumnElement, QueryableAttribute):
                        self._read_constant(name, function)

    def _read_attribute(self, base: ast.expr, name: str, names: Names) -> None:
        """Read a hybrid, or a method of an object of which only the class is known."""
        owner = value_of(base, names)

        if is_a(hybrid := attribute_of(owner, name), hybrid_property):
            if is_a(owner, type) and not hybrid.custom_comparator:
                self.read_call(hybrid.expr or hybrid.fget, [owner], {})

        for each in classes_of(base, names, self._models):
            method = attribute_of(each, name)
            self.read_call(method.fget if is_a(method, property) else method, [], {})

    def _read_constant(self, name: str, function: FunctionType) -> None:
        file, names = function.__code__.co_filename, function.__globals__

        if (file, name) in self._seen:
            return

        self._seen.add((file, name))

        for statement in parse_file(file).body:
            if (assigned := assignment(statement)) and assigned[0] == name:
                self._read_tree(assigned[1], names, function)

                for node in ast.walk(assigned[1]):
                    if _tests_column(node, names):
                        text = ast.unparse(node)
                        raise self._error(text, file, statement.lineno, _AND_FIX)

    def _read_bytecode(self, code: CodeType, names: Names) -> None:
        """Without source, find ``is`` or ``in`` after a column, and follow calls."""
        file, line = code.co_filename, code.co_firstlineno
        value, column = None, None

        for op in dis.get_instructions(code):
            if column and (op.opname == "IS_OP" or op.opname.endswith("_NONE")):
                raise self._error(f"{column} is ...", file, line, _IS_FIX)

            if column and op.opname == "CONTAINS_OP":
                raise self._error(f"{column} in ...", file, line, _IN_FIX)

            if op.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                column = op.argval if _has_column(value, op.argval) else None
                value = attribute_of(value, op.argval)
            elif op.opname == "LOAD_CONST":
                value = None
            else:
                value = names.get(op.argval) if op.opname[:5] == "LOAD_" else None
                column = None

            self.read_call(value, [], {})

    def _error(self, text: str, file: str, line: int, fix: str) -> ConfigurationError:
        return ConfigurationError(
            f"{self._where} has '{text}' ({file}:{line}). Python evaluates that itself,"
            f" so it never reaches the database. {fix}"
        )


def _comparison_fix(node: ast.Compare, names: Names) -> str | None:
    left, operator, right = node.left, node.ops[0], node.comparators[0]

    if isinstance(operator, ast.In | ast.NotIn):
        return _IN_FIX if _is_column(left, names) else None

    # 'column is Post.id' looks for a column object, which is sound.
    if not isinstance(left, ast.Name | ast.Call | ast.Subscript):
        if _is_column(left, names) != _is_column(right, names):
            return _IS_FIX if isinstance(operator, ast.Is | ast.IsNot) else None

    return None


def _checks_for_column(
    node: ast.Compare, tree: ast.AST, names: Names, module: Names
) -> bool:
    """Whether a helper for several models asks if this one has the column at all."""
    match node:
        case ast.Compare(
            left=ast.Attribute(value=base, attr=name) as attribute,
            comparators=[ast.Constant(value=None)],
        ) if value_of(base, module) is None:
            nodes, text = list(ast.walk(tree)), ast.dump(attribute)
            uses = [n for n in nodes if isinstance(n, ast.Attribute) and n.attr == name]
            is_guard = any(getattr(n, "test", None) is node for n in nodes)
            bases = getattr(value_of(base, names), "__mro__", ())
            return (is_guard and sum(ast.dump(use) == text for use in uses) > 1) or any(
                vars(each).get(name, False) is None for each in bases
            )

    return False


def _tests_column(node: ast.AST, names: Names) -> bool:
    match node:
        case ast.BoolOp(values=[*tested, _]):
            pass
        case ast.UnaryOp(op=ast.Not(), operand=test) | ast.IfExp(test=test):
            tested = [test]
        case ast.Call(func=ast.Name(id="all" | "any"), args=[ast.List() as items]):
            tested = items.elts
        case _:
            return False

    operands = (each.left if isinstance(each, ast.Compare) else each for each in tested)
    return any(_is_column(operand, names) for operand in operands)


def _is_column(node: ast.expr, names: Names) -> bool:
    return isinstance(node, ast.Attribute) and _has_column(
        value_of(node.value, names), node.attr
    )


def _has_column(owner: Any, name: str) -> bool:
    if is_a(owner, sa.ColumnCollection):
        return name in owner

    # On a row, as opposed to its model, a column is a plain value.
    if not is_a(owner, type):
        return False

    value = attribute_of(owner, name)
    return is_a(value, hybrid_property) or (
        is_a(value, QueryableAttribute) and value.key == name
    )
