"""Apply rules and scopes to a caller. Anything not explicitly allowed is denied.

Start at :meth:`Access.check` and :func:`evaluate`. A rule that raises, or returns a
value of the wrong type, denies, and the reason is logged.

:func:`run_rule` watches a running rule for two mistakes with SQL that its result
doesn't show:

- SQLAlchemy gives ``a == b`` and mapped attributes a truth value. So
  ``x == 1 and y == 2`` silently becomes ``x == 1``, and ``all([...])`` becomes
  ``True``. The truth test itself is observed, and the rule denies.
- SQLAlchemy turns ``column == value`` into ``IS NULL`` if the value is ``None``, so a
  user with no shop would match every row with no shop. Such a comparison is marked,
  unless its source spells out ``None``. The mark changes no SQL, so the queries that a
  rule runs are as anywhere else. Only in the rule's result does it become unknown.

Only the rule's own code is watched, and not the session events, the user loader or the
imports that it sets off.

Generic code may still test a column that it was passed, as in ``if order_by:``, unless
the column is boolean.
"""

from __future__ import annotations

import ast
import dis
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import QueryableAttribute
from sqlalchemy.sql import visitors

from .. import compat
from ..context import Context
from ..errors import logger
from ..release import Rule, Scopes
from .rule_lint import definitions_of

_UMBRELLA_KINDS = ("collections", "globals")
_UMBRELLA_VERBS = ("read", "write")


def authenticated(ctx: Context) -> bool:
    """A rule that allows any caller who has a principal.

    :param ctx: The :class:`Context` that every rule is called with.
    """
    return ctx.principal is not None


def allows(rule: Rule, ctx: Context) -> bool:
    """Apply a declared rule. Trusted maintenance skips functions, but not ``False``."""
    if rule is True or (rule is authenticated and ctx.principal is not None):
        return True

    if ctx.access_mode == "system":
        return rule is not False

    return evaluate(rule, ctx) is True


def passes(rule: Rule, ctx: Context) -> bool:
    """Apply a rule that trusted maintenance must pass too."""
    return rule is True or evaluate(rule, ctx) is True


def evaluate(rule: Rule, ctx: Context, also: type | tuple[type, ...] = ()) -> object:
    """Run a rule. Return a bool, or an instance of one of the types in ``also``."""
    if isinstance(rule, bool):
        return rule

    try:
        result = run_rule(rule, ctx)
    except TruthTestError as error:
        problem = f"tested whether SQL is true ({error})"
        fault = RuleFault(_name(rule), problem, None, error.__cause__, FIX)
        return deny(fault, ctx, logging.ERROR)
    except Exception as error:
        fix = "Correct the rule. To deny a caller, return False instead of raising."
        return deny(RuleFault(_name(rule), "raised", fix, error), ctx, logging.ERROR)

    if isinstance(result, bool) or isinstance(result, also):
        return result

    expected = "True, False, a filter or a SQL condition" if also else "True or False"
    problem = f"returned {type(result).__name__}, not {expected}"
    fix = "Return True or False or, from a row rule, a filter or a SQL condition."
    return deny(RuleFault(_name(rule), problem, fix), ctx)


@dataclass(frozen=True)
class RuleFault:
    """Why a broken rule denies."""

    rule: str
    problem: str
    #: What ``flask mcp check`` suggests, if there is no ``advice``.
    fix: str | None
    error: BaseException | None = None
    #: Follows the message, also in the log.
    advice: str = ""
    #: The row rule's action. Several may share one rule, and so one fault.
    action: str = ""

    def message(self, aside: str = "") -> str:
        subject = f"{self.action} rule of" if self.action else "rule"
        text = f"The {subject} {self.rule} {self.problem}, so it denies{aside}."
        return f"{text} {self.advice}".rstrip()


_faults: ContextVar[list[RuleFault] | None] = ContextVar("faults", default=None)


@contextmanager
def collect_faults() -> Iterator[list[RuleFault]]:
    """Collect the faults of the rules that run in the block, and don't log them."""
    faults: list[RuleFault] = []
    token = _faults.set(faults)

    try:
        yield faults
    finally:
        _faults.reset(token)


def deny(fault: RuleFault, ctx: Context, level: int = logging.WARNING) -> bool:
    """Report a broken rule, and return ``False`` as its result."""
    if (faults := _faults.get()) is not None:
        faults.append(fault)
    else:
        message = fault.message(f" (correlation id {ctx.correlation_id})")
        logger.log(level, "%s", message, exc_info=fault.error)

    return False


def holds(scopes: Scopes, ctx: Context) -> bool:
    """Whether the caller has every required scope, or isn't limited by scopes."""
    if not scopes.needed:
        return True

    principal = ctx.principal

    if principal is None:
        return ctx.access_mode == "system" or not scopes.stated

    held = principal.scopes

    if held is False or held.issuperset(scopes.needed):
        return True

    return all(scope in held or umbrella(scope) in held for scope in scopes.needed)


def umbrella(scope: str) -> str | None:
    """Return the wider scope that covers this one, such as ``collections:read``."""
    match scope.split(":"):
        case [kind, _, verb] if kind in _UMBRELLA_KINDS and verb in _UMBRELLA_VERBS:
            return f"{kind}:{verb}"

    return None


@dataclass(frozen=True)
class Access:
    """The rules and scopes that a caller must pass to use one operation.

    ``rule`` comes from the declaration. ``release_rule`` comes from config, and
    applies to trusted maintenance too.
    """

    rule: Rule
    scopes: Scopes
    release_rule: Rule = True

    def rules_allow(self, ctx: Context) -> bool:
        return passes(self.release_rule, ctx) and allows(self.rule, ctx)

    def check(self, ctx: Context) -> tuple[str | None, Any]:
        """Return what denies the caller, and the rows that they may read.

        The first is ``"rule"``, ``"scopes"`` or ``None``. The second is ``None``, but
        for a read whose rule chooses rows: its handler takes that as ``rows``.
        """
        if not self.rules_allow(ctx):
            return "rule", None

        return None if holds(self.scopes, ctx) else "scopes", None

    def allows(self, ctx: Context) -> bool:
        return holds(self.scopes, ctx) and self.rules_allow(ctx)


def _name(rule: object) -> str:
    while isinstance(rule, partial):
        rule = rule.func

    name = getattr(rule, "__qualname__", type(rule).__qualname__)
    code = getattr(rule, "__code__", None)
    return f"{name} ({code.co_filename}:{code.co_firstlineno})" if code else name


FIX = (
    "Join SQL conditions with '&', '|' and '~', each in parentheses, and use '.in_()'"
    " and '.not_in()'. Python's 'and', 'or', 'not', 'if', 'in', 'all' and 'any' can't"
    " evaluate SQL."
)

#: Code called from these modules is not the rule's own: the app's session events, its
#: user loader, or a module that the rule imports.
_BOUNDARIES = (
    "sqlalchemy.event.",
    "sqlalchemy.orm.mapper",
    "sqlalchemy.orm.session",
    "flask_login.login_manager",
    "flask_questpie_mcp.",
    "importlib.",
)


class TruthTestError(Exception):
    """A rule tested the truth of SQL. The message says where."""


class MissingValueTest(sa.UnaryExpression[bool]):
    """Marks the comparison of a column with a value that turned out to be ``None``."""

    inherit_cache = True


@compiles(MissingValueTest)
def _compile_missing_value_test(element: Any, compiler: Any, **options: Any) -> str:
    return f"({compiler.process(element.element, **options)})"


@dataclass(frozen=True)
class _TruthTest:
    location: str
    #: Set if the test is harmless provided that the rule's result uses this attribute,
    #: as in ``if column: return column == value``.
    attribute: QueryableAttribute[Any] | None = None


#: The truth tests of the rule that is running, if one is.
_tests: ContextVar[list[_TruthTest] | None] = ContextVar("truth_tests", default=None)


def run_rule(rule: Callable[[Any], Any], argument: Any) -> Any:
    """Return the rule's result, or raise :class:`TruthTestError`."""
    _install()
    tests: list[_TruthTest] = []
    token = _tests.set(tests)

    try:
        result = rule(argument)
    except TypeError as error:
        # SQLAlchemy refuses the other operators itself, but doesn't name the fix.
        if str(error).startswith("Boolean value of this clause"):
            raise TruthTestError("see the traceback") from error

        raise
    finally:
        _tests.reset(token)

    for test in tests:
        if test.attribute is None or not _columns(test.attribute) & _columns(result):
            raise TruthTestError(test.location)

    return result


@cache
def _install() -> None:
    compat.observe_truth_tests(_tests.get, _observe)
    compat.observe_none_comparisons(_tests.get, _compare_with_none)


def _compare_with_none(column: Any, compare: Any, frame: FrameType) -> Any:
    # Attributes and comparators pass the comparison on, and only the first one counts.
    token = _tests.set(None)

    try:
        test = compare(None)
    finally:
        _tests.reset(token)

    if isinstance(test, sa.ColumnElement) and _value_is_missing(column, frame):
        return MissingValueTest(test, type_=sa.Boolean())

    return test


def _value_is_missing(column: Any, frame: Any) -> bool:
    """Whether the rule computed the ``None``, as opposed to spelling it out."""
    if not _called_from_rule(frame):
        return False

    while frame.f_lasti not in _comparisons_with_none(frame.f_code):
        # SQLAlchemy makes comparisons for the rule, as of 'filter_by(name=value)'.
        if not _module(frame).startswith("sqlalchemy."):
            return not _passes_none(frame, getattr(column, "key", None))

        frame = frame.f_back

    return False


@lru_cache(maxsize=1024)
def _comparisons_with_none(code: CodeType) -> set[int]:
    """Return the offsets of ``== None``. A line may have it beside ``== value``.

    The source won't do. Python 3.10 gives a frame no column to tell those two apart,
    and a file that a deploy has replaced could pass a missing value off as spelled out.
    """
    steps = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    return {
        op.offset
        for before, op in pairwise(steps)
        if op.opname == "COMPARE_OP"
        and not op.is_jump_target
        and (before.opname, before.argval) == ("LOAD_CONST", None)
    }


def _passes_none(frame: FrameType, name: str | None) -> bool:
    """Whether the frame is making a call that has ``name=None``."""
    if frame.f_code.co_code[frame.f_lasti] == dis.opmap["COMPARE_OP"]:
        return False

    values = [
        keyword.value
        for tree in definitions_of(frame.f_code)
        for call in ast.walk(tree)
        if isinstance(call, ast.Call)
        and call.lineno <= frame.f_lineno <= (call.end_lineno or 0)
        for keyword in call.keywords
        if keyword.arg == name
    ]
    return {ast.unparse(value) for value in values} == {"None"}


def _observe(tests: list[_TruthTest], tested: Any, frame: FrameType) -> None:
    if _module(frame).startswith("sqlalchemy.") or not _called_from_rule(frame):
        return

    code = frame.f_code
    location = f"{code.co_filename}:{frame.f_lineno}"

    if isinstance(tested, QueryableAttribute):
        named = tested.key in code.co_names
        is_flag = isinstance(getattr(tested, "type", None), sa.Boolean)

        # These ask whether there is a column at all: 'if order_by:', or
        # 'if getattr(model, "tenant_id", None):' before 'model.tenant_id'.
        if not (named or is_flag) or (named and tested.key in code.co_consts):
            return

        if not (named and is_flag):
            tests.append(_TruthTest(location, tested))
            return
    elif _compares_column_objects(tested, code.co_names):
        return

    # Raised so that no cache keeps the wrong result, and recorded in case it is caught.
    tests.append(_TruthTest(location))
    raise TruthTestError(location)


def _compares_column_objects(
    comparison: sa.BinaryExpression[Any], names: tuple[str, ...]
) -> bool:
    """Whether this is Python looking for a column, as in ``column in columns``."""
    left, right = sides = comparison.left, comparison.right
    return hash(left) == hash(right) or (
        all(isinstance(side, sa.ColumnClause) for side in sides)
        and not all(compat.attribute_name(side) in names for side in sides)
    )


def _called_from_rule(frame: FrameType | None) -> bool:
    while frame is not None and not _module(frame).startswith(_BOUNDARIES):
        frame = frame.f_back

    return frame is not None and frame.f_code is run_rule.__code__


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _columns(value: object) -> set[int]:
    """Return the hashes of the columns in an expression, which annotation preserves."""
    if isinstance(value, QueryableAttribute):
        value = value.expression

    if not isinstance(value, sa.ClauseElement):
        return set()

    return {hash(e) for e in visitors.iterate(value) if isinstance(e, sa.ColumnClause)}
