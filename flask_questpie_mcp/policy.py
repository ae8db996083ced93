"""Validate the names, rules, scopes and policies in declarations and config."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from .context import Context
from .errors import ConfigurationError, suggest

T = TypeVar("T")

Rule = bool | Callable[[Context], Any]
#: Whether a workload is listing a tool or calling it.
Phase = Literal["discovery", "call"]

# RFC 6749's scope-token, which is also safe inside a quoted header value.
_SCOPE = re.compile(r"[\x21\x23-\x5b\x5d-\x7e]+")


def check_rule(rule: object, where: str) -> Rule:
    if isinstance(rule, bool) or (callable(rule) and takes(rule, "ctx")):
        return rule

    found = (
        "an async function or one with other parameters"
        if callable(rule)
        else type(rule).__name__
    )
    raise ConfigurationError(
        f"{where} must be True, False or a plain function of 'ctx', not {found}."
    )


def takes(function: Callable[..., Any], *parameters: str) -> bool:
    """Whether the function is synchronous and accepts that many arguments."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*parameters)
    except TypeError:
        return False
    except ValueError:
        pass  # Written in C, with no signature to read.

    return not inspect.iscoroutinefunction(function)


def check_names(names: object, where: str) -> tuple[str, ...]:
    """Validate a list of strings. A single string is an error."""
    if isinstance(names, list | tuple | set | frozenset) and all(
        isinstance(name, str) and name for name in names
    ):
        return tuple(dict.fromkeys(map(str.__str__, names)))

    raise ConfigurationError(f"{where} must be a list of strings, not {names!r}.")


def check_keys(value: object, known: Collection[str], where: str) -> Mapping[str, Any]:
    """Validate a dict that may have only the ``known`` keys."""
    if not isinstance(value, Mapping):
        raise ConfigurationError(f"{where} must be a dict, not {value!r}.")

    for key in value:
        if key not in known:
            raise ConfigurationError(
                f"{where} has the unknown key {key!r}.{suggest(key, known)}"
                f" It takes: {', '.join(known)}."
            )

    return value


@dataclass(frozen=True)
class Scopes:
    """The scopes that an operation requires. A caller needs all of them.

    ``stated`` is false for generated defaults. Those only narrow what a token may do,
    whereas an explicit scope also denies anonymous callers.
    """

    needed: tuple[str, ...] = ()
    stated: bool = True

    @classmethod
    def parse(cls, value: object, where: str) -> Scopes:
        if value is False:
            return cls()

        if isinstance(value, str):
            value = value.split()

        if not value or value is True:
            raise ConfigurationError(
                f"{where} must be a scope, a list of scopes, or False for none."
            )

        needed = check_names(value, where)

        for scope in needed:
            if not _SCOPE.fullmatch(scope):
                raise ConfigurationError(
                    f"{where} has {scope!r}. A scope is printable ASCII without"
                    " spaces, quotes or backslashes."
                )

        return cls(needed)

    @classmethod
    def default(cls, scope: str) -> Scopes:
        return cls((scope,), stated=False)


@dataclass(frozen=True)
class WorkloadPolicy:
    """A tool's opt-in to workloads."""

    capabilities: tuple[str, ...]
    handoff: str | None = None

    @classmethod
    def parse(cls, value: object, where: str) -> WorkloadPolicy | None:
        if value is None:
            return None

        options = check_keys(value, ("capabilities", "handoff"), where)
        capabilities = check_names(
            options.get("capabilities"), f"{where}['capabilities']"
        )
        handoff = options.get("handoff")

        if not capabilities:
            raise ConfigurationError(f"{where} must name at least one capability.")

        if handoff is not None and not (isinstance(handoff, str) and handoff):
            raise ConfigurationError(f"{where}['handoff'] must be a name.")

        return cls(capabilities, handoff)


def add_unique(known: dict[str, T], name: str, thing: T, kind: str) -> None:
    if name in known:
        raise ConfigurationError(
            f"There are two {kind} named {name!r}. Give one of them another name."
        )

    known[name] = thing
