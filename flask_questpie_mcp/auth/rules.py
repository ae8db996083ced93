"""Apply rules and scopes to a caller. Anything not explicitly allowed is denied."""

from __future__ import annotations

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
    """A rule that allows any caller who has a principal."""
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
        logger.error(
            "The rule %s tested whether SQL is true (%s), so it denies (correlation id"
            " %s). %s",
            _name(rule),
            error,
            ctx.correlation_id,
            FIX,
            exc_info=error.__cause__,
        )
        return False
    except Exception:
        logger.exception(
            "The rule %s raised, so it denies (correlation id %s).",
            _name(rule),
            ctx.correlation_id,
        )
        return False

    if isinstance(result, bool) or isinstance(result, also):
        return result

    logger.warning(
        "The rule %s returned %s, not %s, so it denies (correlation id %s).",
        _name(rule),
        type(result).__name__,
        "True, False, a filter or a SQL condition" if also else "True or False",
        ctx.correlation_id,
    )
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
