"""Apply rules and scopes to a caller. Anything not explicitly allowed is denied."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..context import Context
from ..errors import logger
from ..policy import Rule, Scopes
from .truth_tests import FIX, TruthTestError, run_rule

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
