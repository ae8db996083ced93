"""Find the URL rule and method that a declaration refers to."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from flask import Flask
from werkzeug.routing import Rule

from ...errors import ConfigurationError
from .route_options import RouteDeclaration

#: Flask adds these to rules automatically, so they are used only when asked for.
_IMPLIED_METHODS = frozenset({"HEAD", "OPTIONS"})


@dataclass(frozen=True)
class View:
    rule: Rule
    method: str
    #: The function that handles the method, with all its decorators.
    function: Callable[..., Any]
    in_class: bool

    def default_name(self, target: object) -> str:
        name: str = getattr(target, "__name__", None) or getattr(
            self.function, "__name__", ""
        )

        if self.in_class:
            name = f"{self.rule.endpoint}_{self.method}".lower()
        elif not name.isidentifier():
            name = self.rule.endpoint

        # A blueprint's endpoints have dots, which several hosts refuse.
        return re.sub(r"\W", "_", name, flags=re.ASCII)


def find_view(app: Flask, declared: RouteDeclaration) -> View | None:
    """Return the view, or ``None`` if it is not in this app. It may be in another."""
    views = list(views_of(app, declared.target))
    label = declared.label

    if not views:
        return None

    if any(view.rule.endpoint.startswith("mcp.") for view in views):
        raise ConfigurationError(f"{label!r} is the MCP endpoint: it can't be exposed.")

    chosen = [
        view
        for view in views
        if declared.options.get("rule") in (None, view.rule.rule)
        and declared.method in (None, view.method)
    ]
    chosen = _explicit(chosen)

    if len(chosen) == 1:
        return chosen[0]

    choices = ", ".join(f"{v.method} {v.rule.rule}" for v in chosen or _explicit(views))
    problem = "serves more than one route" if chosen else "has no such route"
    raise ConfigurationError(
        f"The view of {label!r} {problem}. Choose among these with 'method=' and"
        f" 'rule=': {choices}."
    )


def rule_for_get(rule: Rule) -> Rule | None:
    """Return the rule that answers GET at the same URL, which may be this one."""
    same_url = (
        other
        for other in (rule, *rule.map.iter_rules())
        if (other.rule, other.subdomain, other.host)
        == (rule.rule, rule.subdomain, rule.host)
    )
    return next((each for each in same_url if "GET" in (each.methods or ())), None)


def layers(function: Any) -> Iterator[Any]:
    """Yield a function, then each function that it wraps."""
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def _explicit(views: list[View]) -> list[View]:
    return [view for view in views if view.method not in _IMPLIED_METHODS] or views


def views_of(app: Flask, target: object) -> Iterator[View]:
    """Yield each rule and method of a view function, or of an endpoint by name."""
    for rule in app.url_map.iter_rules():
        function = app.view_functions.get(rule.endpoint)

        if function is None or rule.build_only or rule.redirect_to is not None:
            continue

        cls = getattr(function, "view_class", None)

        for method in sorted(rule.methods or ()):
            handler = function if cls is None else _method_of(cls, method)

            if isinstance(target, str):
                matches = target == rule.endpoint
            else:
                known = [*layers(function), *layers(handler)]
                matches = any(getattr(f, "__func__", f) is target for f in known)

            if matches:
                yield View(rule, method, handler, cls is not None)


def _method_of(cls: Any, method: str) -> Any:
    return getattr(cls, method.lower(), None) or cls.dispatch_request
