"""Read a rule's source for the mistakes that leave no trace when it runs.

Each of them gives a valid result that admits other rows than its author meant:

- ``Post.published_at is not None`` and ``Post.status not in {...}`` are plain ``True``,
  and call nothing that could be observed.
- A module's constants are built before any rule runs.
- A filter is a dict, so ``a and b`` is just ``b``, and a repeated key replaces the
  first. :class:`FilterSource` finds these.

:func:`check_rule_source` runs when the catalog is built, and follows the rule's calls
into the app's other functions. :mod:`.rules` catches the mistakes that show at run
time.

None of the app's code is run here, not even a property or a proxy. A finding is a
``ConfigurationError``, so a name whose value can't be determined is assumed to be
neither SQL nor a filter. ``None`` stands for such a value.

So it misses a column or a function that is chosen at run time, a condition that another
module built at import, and a filter that is filled in key by key, passed as an argument
or kept in a variable that is set twice. Of a function without source, as in an app that
is deployed as ``.pyc`` files, the bytecode is read, which shows only ``is`` and ``in``.
"""

from __future__ import annotations

import ast
import dis
import inspect
import linecache
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from importlib.util import resolve_name
from types import CodeType, FunctionType, MethodType
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.hybrid import hybrid_method, hybrid_property
from sqlalchemy.orm import QueryableAttribute, aliased

from ..errors import ConfigurationError

_IS_FIX = "Use '.is_(None)', '.is_not(None)', '==' or '!='."
_IN_FIX = "Use '.in_()' or '.not_in()'."
_AND_FIX = "Join conditions with '&', '|' and '~', each in parentheses."


def check_rule_source(rule: object, where: str, models: Sequence[type] = ()) -> None:
    """Raise if the rule, or a function that it calls, has one of those mistakes.

    :param models: The classes that a filter may be about, and ``ctx.user`` be one of.
    """
    if not is_a(rule, bool):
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


Names = Mapping[str, Any]
Function = ast.FunctionDef | ast.Lambda

_LIBRARIES = {*sys.stdlib_module_names, "flask", "flask_questpie_mcp", "sqlalchemy"}


def value_of(node: ast.expr, names: Names) -> Any:
    """Return what an expression refers to, or ``None`` if that is unknown."""
    match node:
        case ast.Name(id=name):
            return names.get(name)
        case ast.Attribute(value=base, attr=name):
            return attribute_of(value_of(base, names), name)
        case ast.Call(func=func, args=[model, *_]) if value_of(func, names) is aliased:
            return value_of(model, names)

    return None


def attribute_of(owner: Any, name: str) -> Any:
    """Look up an attribute without running a property or resolving a proxy."""
    if owner is None:
        return None

    if is_a(owner, sa.Table) and name in ("c", "columns"):
        return owner.columns

    value = inspect.getattr_static(owner, name, None)
    is_class = is_a(owner, type)

    if is_a(value, staticmethod):
        return value.__func__

    if is_a(value, classmethod):
        return MethodType(value.__func__, owner if is_class else type(owner))

    if is_a(value, hybrid_method) and is_class:
        return MethodType(value.expr, owner)

    if is_a(value, FunctionType) and not is_class:
        if inspect.getattr_static(type(owner), name, None) is value:
            return MethodType(value, owner)

    return value


def classes_of(node: ast.expr, names: Names, models: Sequence[type]) -> Sequence[Any]:
    """Return the classes that a new object, or the user, may be an instance of."""
    match node:
        case ast.Call(func=constructor):
            return [value_of(constructor, names)]
        case ast.Attribute(attr="user") | ast.Name(id="user" | "current_user"):
            return models

    return []


def is_a(value: object, *kinds: type) -> bool:
    """Unlike ``isinstance``, this doesn't resolve a proxy such as ``current_user``."""
    return issubclass(type(value), kinds)


def is_library(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).partition(".")[0] in _LIBRARIES


def bind_arguments(
    function: FunctionType, args: list[Any], kwargs: Names
) -> dict[str, Any]:
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]
    defaults = zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False)
    given = dict(zip(positional, args, strict=False)) | dict(kwargs)
    bound = dict(defaults) | (function.__kwdefaults__ or {}) | given
    # A bound method is a new object each time, so a recursion on one would never end.
    return {name: v for name, v in bound.items() if not is_a(v, MethodType)}


def outer_names(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    names = function.__globals__ | dict.fromkeys(code.co_varnames + code.co_cellvars)

    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        names[name] = None

        with suppress(ValueError):  # Not assigned yet.
            names[name] = cell.cell_contents

    return names


def local_names(definition: Function, names: Names) -> dict[str, Any]:
    """Return the variables that a function sets. One that is set twice is unknown."""
    parameters = list(ast.walk(definition.args))
    stores: Counter[str] = Counter()
    local: dict[str, Any] = {}

    for node in ast.walk(definition):
        match node:
            case ast.arg(arg=name) if node in parameters:
                stores[name] += 1
            case (
                ast.arg(arg=name)
                | ast.Name(id=name, ctx=ast.Store())
                # It may be a model or a row, depending on the branch.
                | ast.Call(func=ast.Name(id="isinstance"), args=[ast.Name(id=name), _])
            ):
                stores[name] += 1
                local.setdefault(name, None)
            case ast.ImportFrom():
                local.update(_imported(node, names))

        if assigned := assignment(node):
            local[assigned[0]] = value_of(assigned[1], {**names, **local})

    return {name: None if stores[name] > 1 else v for name, v in local.items()}


def _imported(node: ast.ImportFrom, names: Names) -> Iterator[tuple[str, Any]]:
    with suppress(ImportError):
        path = "." * node.level + (node.module or "")
        module = sys.modules.get(resolve_name(path, names.get("__package__")))

        for alias in node.names:
            yield alias.asname or alias.name, attribute_of(module, alias.name)


def assignment(node: ast.AST) -> tuple[str, ast.expr] | None:
    match node:
        case (
            ast.Assign(targets=[ast.Name(id=name)], value=value)
            | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
        ):
            return name, value

    return None


def definitions_of(code: CodeType) -> list[Function]:
    """Return the function's syntax tree. Lambdas on one line can't be told apart."""
    functions = _functions(parse_file(code.co_filename))
    return functions.get((code.co_name, code.co_firstlineno), [])


@lru_cache(maxsize=8)
def _functions(module: ast.Module) -> dict[tuple[str, int], list[Function]]:
    functions: dict[tuple[str, int], list[Function]] = {}

    for node in ast.walk(module):
        if isinstance(node, Function):
            first = [*getattr(node, "decorator_list", ()), node][0]
            name = getattr(node, "name", "<lambda>")
            functions.setdefault((name, first.lineno), []).append(node)

    return functions


def parse_file(file: str) -> ast.Module:
    return _parse_source("".join(linecache.getlines(file)))


@lru_cache(maxsize=8)
def _parse_source(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:  # The file has changed since it was imported.
        return ast.parse("")
