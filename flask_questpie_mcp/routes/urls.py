"""Find the URL rule that a declaration refers to, and build a path from arguments.

:class:`PathBuilder` fills in the rule's variables, and matches the path against the
rule again. Each value must come back as it went in, so that no part of one is read as
another, such as a tenant that the app chose. Where the endpoint's URL has a tenant, the
rule's variable in that place is filled with the caller's.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any
from urllib.parse import unquote, urlsplit

from flask import Flask
from marshmallow import ValidationError, fields, validate
from werkzeug import routing
from werkzeug.routing import Rule

from ..auth.tenants import tenant_segment
from ..config import Settings
from ..errors import ConfigurationError, ToolError
from .declare import RouteDeclaration

#: How the names of the extension's own endpoints begin.
OWN_ENDPOINTS = ("mcp.", "mcp_pages.")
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

    # A token's call has its login's session, so the pages could take it for the person.
    if any(view.rule.endpoint.startswith(OWN_ENDPOINTS) for view in views):
        raise ConfigurationError(
            f"{label!r} is the MCP endpoint or one of its pages: it can't be exposed."
        )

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


_VARIABLE = re.compile(r"<(?:(\w+)(?:\((.*?)\))?:)?(\w+)>")

#: Roughly what web servers accept, so the app's converters never see more.
_MAX_PATH_LENGTH = 4096
_INVALID = "Not a value that this route takes."


class _Text(str):
    """A fixed value that is already what the URL has, so no converter makes it."""


class PathBuilder:
    """Builds the path of one rule, and its subdomain or host if it has one."""

    def __init__(self, rule: routing.Rule) -> None:
        self.rule = rule
        domain = rule.host if rule.map.host_matching else rule.subdomain
        self._domain = _Template(rule, domain or "")
        self._path = _Template(rule, rule.rule)
        self.converters = self._domain.converters | self._path.converters

    def build(
        self, chosen: Mapping[str, Any], fixed: Mapping[str, Any]
    ) -> tuple[str, str]:
        """Return the domain and the path, unquoted.

        :param chosen: The caller's values, as :func:`path_fields` load them.
        :param fixed: The app's values, as ``url_for`` would take them.
        """
        texts = {
            name: _fixed_text(converter, fixed[name])
            if name in fixed
            else _text(converter, chosen[name])
            for name, converter in self.converters.items()
        }
        return self._domain.fill(texts), self._path.fill(texts)

    def tenant_values(
        self, app: Flask, settings: Settings, tenant: str
    ) -> dict[str, str]:
        """Return the values that put the rule on a tenant's host, or under its path."""
        if (index := tenant_segment(settings, self.rule.rule)) is not None:
            names = _VARIABLE.findall(self.rule.rule.split("/")[index])
            return {name: _Text(tenant) for *_, name in names[:1]}

        if not settings.has_tenant or settings.tenant_path:
            return {}

        domain = urlsplit(settings.at(tenant).public_url or "").netloc.lower()

        if not self.rule.map.host_matching:
            domain = domain.removesuffix(f".{app.config['SERVER_NAME']}")

        found = self._domain.shape.fullmatch(domain)
        return {k: _Text(v) for k, v in found.groupdict().items()} if found else {}


def _fixed_text(converter: routing.BaseConverter, value: Any) -> str:
    return value if isinstance(value, _Text) else unquote(converter.to_url(value))


def path_builders(rule: routing.Rule) -> list[PathBuilder]:
    """Return a builder for each rule that Flask may redirect this one to, then its own.

    Given ``/page/<int:n>`` and ``/`` with ``defaults={"n": 1}``, page 1 lives at ``/``.
    """
    shorter = [
        other
        for other in rule.map.iter_rules(rule.endpoint)
        if rule.map.redirect_defaults
        and other.defaults
        and other is not rule
        and other.arguments == rule.arguments
        and not other.build_only
        and not other.defaults.keys() <= (rule.defaults or {}).keys()
    ]
    return [PathBuilder(each) for each in (*shorter, rule)]


def path_fields(builders: list[PathBuilder]) -> dict[str, Any]:
    """Return a field for each variable of the last builder's rule."""
    defaults = [
        item for each in builders for item in (each.rule.defaults or {}).items()
    ]
    return {
        name: _field(converter, [value for key, value in defaults if key == name])
        for name, converter in builders[-1].converters.items()
    }


def choose_builder(
    builders: list[PathBuilder], method: str, values: Mapping[str, Any]
) -> PathBuilder:
    own = builders[-1]
    values = {**(own.rule.defaults or {}), **values}
    return next((a for a in builders[:-1] if a.rule.suitable_for(values, method)), own)


def invalid_path(names: object) -> ToolError:
    return ToolError(f"{names}: {_INVALID}", "invalid_input")


class _Template:
    def __init__(self, rule: routing.Rule, template: str) -> None:
        self._template = template
        self.converters: dict[str, routing.BaseConverter] = {}
        pattern, shape, end = "", "", 0

        for found in _VARIABLE.finditer(template):
            kind, options, name = found.groups()
            args, kwargs = routing.parse_converter_args(options or "")
            converter = rule.get_converter(name, kind or "default", args, kwargs)
            self.converters[name] = converter
            pattern += re.escape(template[end : found.start()])
            pattern += f"(?P<{name}>{converter.regex})"
            shape += f"{re.escape(template[end : found.start()])}(?P<{name}>.+)"
            end = found.end()

        self._pattern = re.compile(pattern + re.escape(template[end:]))
        #: Like the pattern, whatever the converters accept.
        self.shape = re.compile(shape + re.escape(template[end:]))

    def fill(self, texts: Mapping[str, str]) -> str:
        for name, converter in self.converters.items():
            if not _is_valid(converter, texts[name]):
                raise invalid_path(name)

        filled = _VARIABLE.sub(lambda found: texts[found[3]], self._template)
        read = self._pattern.fullmatch(filled)

        # In '/<tenant>-<name>', part of a name with a dash would be read as the tenant.
        if read is None or any(read[name] != texts[name] for name in self.converters):
            raise invalid_path(", ".join(self.converters))

        return filled


def _is_valid(converter: routing.BaseConverter, text: str) -> bool:
    segments = text.split("/")
    return (
        len(text) <= _MAX_PATH_LENGTH
        and not (converter.part_isolating and len(segments) > 1)
        # A browser resolves dot segments before it sends, so views don't expect them.
        and not {".", ".."}.intersection(segments)
        and re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", text) is None
        and re.fullmatch(converter.regex, text) is not None
    )


class _MatchesConverter(validate.Validator):
    """:param defaults: Valid even if they don't match, since a shorter URL has them."""

    error = _INVALID

    def __init__(
        self, converter: routing.BaseConverter, defaults: Collection[Any]
    ) -> None:
        self._converter = converter
        self._defaults = defaults

    def __call__(self, value: str) -> str:
        if value not in self._defaults and not _is_valid(self._converter, value):
            raise ValidationError(_INVALID)

        return value


def _field(converter: routing.BaseConverter, defaults: Collection[Any]) -> Any:
    if isinstance(converter, routing.IntegerConverter | routing.FloatConverter):
        whole = isinstance(converter, routing.IntegerConverter)
        low = 0 if converter.min is None and not converter.signed else converter.min
        bounds = [validate.Range(low, converter.max)]
        return (fields.Integer if whole else fields.Float)(
            required=True, validate=bounds
        )

    if isinstance(converter, routing.UUIDConverter):
        return fields.UUID(required=True)

    if isinstance(converter, routing.AnyConverter):
        choices = validate.OneOf(sorted(converter.items))
        return fields.String(required=True, validate=choices)

    return fields.String(required=True, validate=_MatchesConverter(converter, defaults))


def _text(converter: routing.BaseConverter, value: Any) -> str:
    if isinstance(converter, routing.IntegerConverter):
        return str(value).zfill(converter.fixed_digits)

    if isinstance(converter, routing.FloatConverter):
        # The converter reads no exponent, and needs a point.
        digits = f"{Decimal(repr(value)):f}"
        return digits if "." in digits else f"{digits}.0"

    return str(value)
