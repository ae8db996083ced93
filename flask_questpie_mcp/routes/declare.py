"""Check the options of ``mcp.expose``, as far as that is possible without an app."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..context import Context
from ..errors import ConfigurationError
from ..handlers.signatures import check_handler
from ..handlers.tools import ToolOptions, check_tool_options
from ..release import Rule, Scopes, check_keys, check_rule
from ..schema import Output, adapt, is_form_class


class RouteOptions(ToolOptions, total=False):
    """The keyword arguments of ``mcp.expose``."""

    method: str | None
    rule: str | None
    body: Any
    form: Any
    prefill: bool | None
    form_page: str | None
    form_prefix: str | None
    query: Any
    infer: bool
    path_values: Callable[[Context], Mapping[str, Any]] | None
    result: Callable[[Any], Any] | Literal["file", "link"] | None
    output_schema: Any


@dataclass(frozen=True, kw_only=True)
class RouteDeclaration:
    #: The view function or method, or the name of an endpoint.
    target: Callable[..., Any] | str
    name: str | None
    #: Names the route in messages, before its own name is known.
    label: str
    access: Rule
    scopes: Scopes | None
    #: In upper case.
    method: str | None
    output: Output | None
    options: RouteOptions


def declare_route(
    target: Callable[..., Any] | str,
    name: str | None,
    access: object,
    scopes: object,
    options: RouteOptions,
) -> RouteDeclaration:
    check_keys(options, RouteOptions.__annotations__, "'mcp.expose'")

    if isinstance(target, type) or not (isinstance(target, str) or callable(target)):
        raise ConfigurationError(
            f"{target!r} can't be exposed. Mark a view function or one method of a view"
            " class, or give 'expose_endpoint' an endpoint's name."
        )

    label = name or str(getattr(target, "__name__", target))
    check_tool_options("route" if name is None else name, options)
    path_values, result = options.get("path_values"), options.get("result")

    for key in ("method", "rule", "form_page", "form_prefix"):
        if not isinstance(options.get(key), str | None):
            raise ConfigurationError(f"{key!r} of {label!r} must be a string.")

    if options.get("body") is not None and options.get("form") is not None:
        raise ConfigurationError(
            f"{label!r} has both 'body' and 'form', but a request carries only one."
        )

    _check_form(label, options)

    if path_values is not None:
        check_handler(path_values, f"{label}.path_values", "ctx")

    if isinstance(result, str):
        if result not in ("file", "link") or options.get("output_schema") is not None:
            raise ConfigurationError(
                f"'result' of {label!r} must be a function, or 'file' or 'link' with"
                " no 'output_schema'."
            )
    elif result is not None:
        check_handler(result, f"{label}.result", "response")

    output = None

    if (output_schema := options.get("output_schema")) is not None:
        where = f"The output schema of {label!r}"
        output = Output(adapt(output_schema, where, for_view=True), where)

    where = f"'scopes' of {label!r}"
    return RouteDeclaration(
        target=target,
        name=name and str.__str__(name),
        label=label,
        access=check_rule(access, f"'access' of {label!r}"),
        scopes=None if scopes is None else Scopes.parse(scopes, where),
        method=(options.get("method") or "").upper() or None,
        output=output,
        options=options,
    )


def _check_form(label: str, options: RouteOptions) -> None:
    if is_form_class(options.get("body")) or is_form_class(options.get("query")):
        raise ConfigurationError(
            f"Give the WTForms class of {label!r} as 'form='. For GET it is sent as the"
            " query string."
        )

    if not isinstance(options.get("prefill"), bool | None):
        raise ConfigurationError(f"'prefill' of {label!r} must be True or False.")

    if options.get("form") is None and (
        options.get("prefill") or options.get("form_page")
    ):
        raise ConfigurationError(
            f"'prefill' and 'form_page' of {label!r} need a WTForms class or a schema"
            " as 'form='."
        )

    if not is_form_class(form := options.get("form")):
        if options.get("form_prefix"):
            raise ConfigurationError(
                f"'form_prefix' of {label!r} needs a WTForms class as 'form='."
            )

        return

    try:
        adapt(form, f"The form of {label!r}")
    except ConfigurationError:
        raise
    except RuntimeError:
        pass  # A field needs an app context. The form is read again when there is one.
