"""``flask mcp check``, and the checks that only read the config and the catalog.

A check is a function that takes the endpoint and yields findings, and is listed in
``STATIC_CHECKS``. Those that look for arguments which a tool lacks guess from the app's
code, so they warn only where a call could hardly work.
"""

from __future__ import annotations

import ast
import inspect
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import click

from ..auth.rule_lint import definitions_of
from ..auth.tenants import SAMPLE_TENANT
from ..collections.calls import runs_members
from ..collections.entities import Entity
from ..collections.fields import model_field
from ..collections.released import ReleasedEntity
from ..compat import signature
from ..concurrency import is_patched
from ..config import BUDGETS, LATE_CONFIG_FIX
from ..context import Context
from ..db.drivers import BLOCKING_DRIVER, BLOCKING_DRIVER_FIX, blocks_gevent
from ..errors import LOGGER_NAME, ConfigurationError
from ..handlers.signatures import handler_layers, has_wrapper, without_decorators
from ..protocol.messages import encode
from ..protocol.revisions import MODERN_VERSIONS, adapt_result
from ..release import COLLECTION_OPERATIONS, OPERATIONS, SHARED_TOOLS
from ..routes.frameworks import can_infer, declared_schemas
from ..routes.urls import View, find_view
from ..schema import Input
from ..schema.nodes import portability_problems
from ..server.endpoint import Endpoint, StreamLimits
from ..server.listings import tool_list
from ..subrequest import call_in_context
from .check_live import REQUEST_CHECKS, check_rules, unfiltered_without_caller
from .scaffold_views import view_inputs
from .support import (
    CallerOptions,
    Finding,
    caller_options,
    exit_on_findings,
    format_findings,
    format_json,
    format_table,
    json_option,
    load_endpoint,
    looks_secret,
    pluralize,
    result_writer,
    strict_option,
)

_LARGEST_TOOLS_SHOWN = 5
_RULES_NOT_RUN = "The rules were not run. Pass --user ID to run them as that user.\n"


@click.command()
@strict_option
@json_option
@caller_options
def check(caller: CallerOptions, strict: bool, as_json: bool) -> None:
    """Check the setup and show the effective limits.

    Specify a caller to also run every rule as that caller.

    The JSON has limits, catalog and findings. Each finding has level, check, message
    and fix, which is null if the message includes it. The 'driver' finding is a warning
    only under gevent, as in 'python -m gevent.monkey --module flask mcp check'.
    """
    with result_writer() as write:
        limits = catalog = None

        try:
            endpoint = _load_quietly()
        except ConfigurationError as error:
            findings = [Finding("error", "setup", str(error))]
        else:
            limits, catalog = _limits(endpoint), _catalog(endpoint)
            findings = [
                _of_sample_tenant(each) if endpoint.settings.has_tenant else each
                for find in (*STATIC_CHECKS, *REQUEST_CHECKS)
                for each in find(endpoint)
            ]
            findings += _oversized(catalog, endpoint.settings.max_catalog_bytes)

            if caller.arguments():
                findings += check_rules(caller.connect(endpoint, can_stream=False))

            findings.sort(key=lambda finding: finding.level != "error")

        if as_json:
            found = [asdict(finding) for finding in findings]
            write(
                format_json({"limits": limits, "catalog": catalog, "findings": found})
            )
        else:
            if limits and catalog:
                write(_summary(limits, catalog))

                if not caller.arguments():
                    write(_RULES_NOT_RUN)

            write(format_findings(findings))

    exit_on_findings(findings, strict)


def _of_sample_tenant(finding: Finding) -> Finding:
    """A hook that refuses a made-up tenant may let the real ones through."""
    if finding.check != "hook":
        return finding

    return Finding(
        "warning",
        "hook",
        f"For the made-up tenant {SAMPLE_TENANT!r}: {finding.message}",
        "Where request.blueprint == 'mcp', let the request through, or anyone can tell"
        " which tenants exist. The endpoint itself refuses whoever isn't in the"
        " tenant.",
    )


def _load_quietly() -> Endpoint:
    """Build the catalog, without logging the warnings that become findings."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING

    endpoint = load_endpoint()
    logger = logging.getLogger(LOGGER_NAME)
    logger.addFilter(is_error)

    try:
        endpoint.resolve()
    finally:
        logger.removeFilter(is_error)

    return endpoint


def _limits(endpoint: Endpoint) -> dict[str, Any]:
    concurrency = endpoint.concurrency
    limits = {
        name: getattr(endpoint.settings, name) for name in (*BUDGETS, "rate_limit")
    }
    limits["max_concurrency"] = concurrency.process
    limits["max_concurrency_per_principal"] = concurrency.per_principal
    streams = StreamLimits.resolve(endpoint.settings)
    limits["max_streams"] = streams.process
    limits["max_streams_per_principal"] = streams.per_principal
    named = {f"MCP_{name.upper()}": value for name, value in limits.items()}
    return named | {"database_pool": concurrency.pool}


def _catalog(endpoint: Endpoint) -> dict[str, Any]:
    """Measure the catalog for a caller who can see every tool."""
    catalog = endpoint.catalog
    tools = [t for t in catalog.tools.values() if t.operation.access.rule is not False]
    result = tool_list(tool.encoded for tool in tools)
    info = endpoint.settings.server_info
    tools.sort(key=lambda tool: -len(tool.encoded))
    return {
        "tools": len(tools),
        "resources": len(catalog.resources),
        "prompts": len(catalog.prompts),
        "bytes": len(
            encode(adapt_result(result, "tools/list", MODERN_VERSIONS[-1], info))
        ),
        "largest": {
            tool.name: len(tool.encoded) for tool in tools[:_LARGEST_TOOLS_SHOWN]
        },
    }


def _oversized(catalog: dict[str, Any], limit: int) -> list[Finding]:
    if catalog["bytes"] < limit:
        return []

    message = (
        f"The list of all tools takes {catalog['bytes']:,} bytes, and must be under"
        f" {limit:,} (MCP_MAX_CATALOG_BYTES). Listing them all would fail."
    )
    fix = f"Release fewer, or shorten the largest: {', '.join(catalog['largest'])}."
    return [Finding("error", "catalog", message, fix)]


def _summary(limits: dict[str, Any], catalog: dict[str, Any]) -> str:
    rows = [(key, "none" if value is None else value) for key, value in limits.items()]
    counts = (pluralize(catalog[f"{n}s"], n) for n in ("tool", "resource", "prompt"))
    parts = [
        format_table([("LIMIT", "VALUE"), *rows]),
        f"{', '.join(counts)}. The list of tools takes {catalog['bytes']:,} bytes.",
    ]

    if catalog["largest"]:
        parts.insert(
            1, format_table([("LARGEST TOOLS", "BYTES"), *catalog["largest"].items()])
        )

    return "\n\n".join(parts) + "\n"


_ARGS_NAME = re.compile(r"^_|(^|_)(kw)?(arg|param)|^(data|inputs?|payload)$", re.I)
_CTX_NAME = re.compile(r"^_|ctx|cxt|context|^(cx?|call|caller|mcp|req|request)$", re.I)


def route_arguments(endpoint: Endpoint) -> Iterator[Finding]:
    for declared in endpoint.declared.routes:
        options: Mapping[str, Any] = declared.options

        if any(options.get(k) is not None for k in ("infer", "query", "body", "form")):
            continue

        if (view := find_view(endpoint.app, declared)) is None:
            continue

        if can_infer(endpoint.app, view):
            yield Finding(
                "warning",
                "infer",
                f"The view of {declared.label!r} has arguments that its tool lacks.",
                "Pass infer=True to use them, or infer=False to leave them out.",
            )
        elif (
            view.method != "GET"
            and (form := _needed_form(endpoint, view))
            and not declared_schemas(view.function)
        ):
            yield Finding(
                # An app that converts the response may want only a part of the view.
                "warning" if options.get("result") is None else "ok",
                "form",
                f"The view of {declared.label!r} validates {form.__name__}, whose"
                " fields its tool lacks.",
                f"Pass form={form.__name__}, or infer=False to send no fields.",
            )


def _needed_form(endpoint: Endpoint, view: View) -> Any:
    """Return a form that the view validates, and that an empty request would fail."""
    found = view_inputs(endpoint.app, view)

    if found.names.isdisjoint(("validate_on_submit", "validate")):
        return None

    return next(filter(_has_required_field, found.forms), None)


def _has_required_field(form: Any) -> bool:
    from ..routes.forms.wtforms_fields import unbound_fields  # WTForms is optional.

    for _, field in unbound_fields(form):
        # They are a field's second argument.
        validators = field.kwargs.get("validators") or next(iter(field.args[1:]), None)

        for each in validators if isinstance(validators, list | tuple) else ():
            if "required" in getattr(each, "field_flags", ()):
                return True

    return False


def unannotated_parameters(endpoint: Endpoint) -> Iterator[Finding]:
    empty = Input(None, "An empty schema").json_schema
    tools = endpoint.declared.tools.values()
    prompts = endpoint.declared.prompts.values()
    operations = [
        *(("tool", t.operation) for t in tools if t.definition["inputSchema"] == empty),
        *(
            ("prompt", p.operation)
            for p in prompts
            if not p.definition.get("arguments")
        ),
    ]

    for kind, operation in operations:
        if names := _meant_as_arguments(operation.handler):
            yield Finding(
                "warning",
                "signature",
                f"The {kind} {operation.name!r} has no arguments. Its parameters"
                f" ({', '.join(names)}) have no annotations, so they get (args, ctx).",
                "Annotate them to make them arguments, or name them (args, ctx).",
            )


def _meant_as_arguments(handler: Any) -> list[str]:
    """Return the first two parameters, if nothing suggests ``args`` and ``ctx``."""
    *_, function = handler_layers(handler)

    if not inspect.isfunction(function):
        return []

    if has_wrapper(visible := without_decorators(handler)):
        return []

    parameters = signature(visible, follow_wrapped=False).parameters.values()
    names = [
        each.name
        for each in list(parameters)[:2]
        if each.annotation is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD
    ]

    if len(names) < 2 or _ARGS_NAME.search(names[0]) or _CTX_NAME.search(names[1]):
        return []

    used = {
        ast.unparse(node)
        for tree in definitions_of(function.__code__)
        for node in ast.walk(tree)
        if isinstance(node, ast.Name | ast.Attribute)
    }

    if any(f"{names[1]}.{attribute}" in used for attribute in dir(Context)):
        return []

    # With no schema 'args' is always empty, so a sound handler has no use for it.
    return names if names[0] in used else []


Check = Callable[[Endpoint], Iterator[Finding]]

_MANY_TOOLS = 60


def unknown_names(endpoint: Endpoint) -> Iterator[Finding]:
    release = endpoint.settings.release

    for message in endpoint.catalog.warnings:
        yield Finding("error", "release", message, "Correct the name, or declare it.")

    for message, fix in release.warnings.items():
        yield Finding("error", "release", message, fix)

    # Only a warning, since another extension may have the same prefix.
    for message in endpoint.settings.warnings:
        if message not in release.warnings:
            yield Finding("warning", "config", message, "Correct or remove it.")


def late_config(endpoint: Endpoint) -> Iterator[Finding]:
    app = endpoint.app

    for message in endpoint.settings.late_changes(app.config, app.name):
        yield Finding("error", "config", message, LATE_CONFIG_FIX)


def unreleased(endpoint: Endpoint) -> Iterator[Finding]:
    # Such a collection is needed for its read rule, with tools or without.
    referred = {
        ("collections", target.name)
        for entity in endpoint.catalog.registry.all_entities()
        for reference in entity.references
        for target, _ in reference.targets
        if reference.set_by and target is not entity
    }

    for kind, names in endpoint.catalog.declared.items():
        entries = endpoint.settings.release.entries[kind]

        for name in names:
            if (kind, name) in referred:
                continue

            if name not in entries or not entries[name].operations:
                first = [OPERATIONS[kind][0]]
                entry = repr(name) if kind == "routes" else f"{name!r}: {first}"
                yield Finding(
                    "warning",
                    "unreleased",
                    f"The {kind[:-1]} {name!r} is declared, but has no tools.",
                    f"If agents should have them, add {entry} to MCP_{kind.upper()}.",
                )


def denied_operations(endpoint: Endpoint) -> Iterator[Finding]:
    for entity, released in _released(endpoint):
        denied = [v for v, access in released.access.items() if access.rule is False]

        if rules := {COLLECTION_OPERATIONS[verb].rule for verb in denied}:
            yield Finding(
                "warning",
                "access",
                f"{entity.name!r} releases {', '.join(denied)}, which its 'access'"
                " denies to every caller.",
                f"Give 'access' a rule for {', '.join(map(repr, sorted(rules)))}.",
            )


def unwritable_required_columns(endpoint: Endpoint) -> Iterator[Finding]:
    for entity, released in _released(endpoint):
        declared, fields = entity.declared, released.exposure.fields

        if "create" not in released.access or declared.assign or declared.before_write:
            continue

        given = [field.attribute for field in fields.values() if field.write_rule]

        for key in entity.mapper.column_attrs.keys():
            with suppress(ConfigurationError):  # A type with no JSON form.
                if (
                    key not in given
                    and model_field(declared, entity.mapper, key).required
                ):
                    yield Finding(
                        "warning",
                        "create",
                        f"{entity.name!r} releases create, but its column {key!r} needs"
                        " a value and is not writable.",
                        f"Fill it with assign=lambda ctx: {{{key!r}: ...}}, or if"
                        " callers may choose it, add it to 'writable'.",
                    )


def undeclared_references(endpoint: Endpoint) -> Iterator[Finding]:
    for entity in endpoint.catalog.registry.all_entities():
        for reference in entity.references:
            if not reference.targets:
                names = " and ".join(map(repr, sorted(reference.set_by)))
                yield Finding(
                    "warning",
                    "foreign-key",
                    f"{entity.name!r} refuses values for {names}, since the table that"
                    " they refer to has no collection.",
                    reference.how_to_declare,
                )


def secret_fields(endpoint: Endpoint) -> Iterator[Finding]:
    for entity, released in _released(endpoint):
        for name, field in released.exposure.fields.items():
            has_rule = "read" in entity.declared.field_access.get(name, ())
            reachable = field.read_rule or field.write_rule

            if field.kind.write_only:
                continue

            if reachable and looks_secret(name) and not has_rule:
                yield Finding(
                    "warning",
                    "secret",
                    f"{entity.name!r} releases the field {name!r}, which looks secret.",
                    "Remove it from 'fields', or add a read rule:"
                    f" field_access={{{name!r}: {{'read': rule}}}}.",
                )


def unknown_types(endpoint: Endpoint) -> Iterator[Finding]:
    for entity, released in _released(endpoint):
        for name, field in released.exposure.fields.items():
            if field.kind.assumed:
                yield Finding(
                    "warning",
                    "type",
                    f"The field {name!r} of {entity.name!r} has the type"
                    f" {type(field.sql_type).__name__}, which converts values"
                    f" to something unknown. It is treated as {field.kind.name}.",
                    "Annotate the attribute with Mapped[...], or give the type a"
                    " 'python_type' or an 'mcp_field'.",
                )


def portability(endpoint: Endpoint) -> Iterator[Finding]:
    for name, tool in endpoint.catalog.tools.items():
        for problem in portability_problems(tool.definition):
            yield Finding(
                "warning",
                "portable",
                f"{name}: {problem}",
                "Change it, since a host that refuses one tool may drop them all.",
            )


def many_tools(endpoint: Endpoint) -> Iterator[Finding]:
    tools = endpoint.catalog.tools.values()
    count = sum(tool.kind == "collection" and not runs_members(tool) for tool in tools)

    if len(tools) > _MANY_TOOLS and count > len(SHARED_TOOLS):
        yield Finding(
            "warning",
            "many-tools",
            f"The app releases {len(tools)} tools, {count} of them for collections."
            " Models choose worse among so many, and some hosts drop the rest.",
            "Set MCP_SHARED_TOOLS = True to serve every collection through"
            f" {len(SHARED_TOOLS)} tools.",
        )


def descriptions(endpoint: Endpoint) -> Iterator[Finding]:
    catalog = endpoint.catalog
    entries: list[tuple[str, str, Any]] = [
        *(("tool", name, tool) for name, tool in catalog.tools.items()),
        *(("prompt", name, prompt) for name, prompt in catalog.prompts.items()),
        *(("resource", resource.uri, resource) for resource in catalog.resources),
    ]

    for kind, name, entry in entries:
        if not (entry.definition.get("description") or "").strip():
            yield Finding(
                "warning",
                "description",
                f"The {kind} {name!r} has no description.",
                "Give its function a docstring, or pass description=.",
            )


def pool(endpoint: Endpoint) -> Iterator[Finding]:
    for message in endpoint.concurrency.warnings:
        fix = "Leave MCP_MAX_CONCURRENCY unset to keep a third of the pool free."
        yield Finding("warning", "pool", message, fix)


def driver(endpoint: Endpoint) -> Iterator[Finding]:
    engines = call_in_context(endpoint.app.app_context(), endpoint.database.engines)

    if not blocks_gevent(engines):
        return

    if is_patched():
        yield Finding("warning", "driver", BLOCKING_DRIVER, BLOCKING_DRIVER_FIX)
    else:
        # This command can't see which worker class the server will use.
        message = f"psycopg2 is fine on sync and threaded workers. {BLOCKING_DRIVER}"
        yield Finding("ok", "driver", message, BLOCKING_DRIVER_FIX)


def secret_key(endpoint: Endpoint) -> Iterator[Finding]:
    if not endpoint.app.secret_key:
        yield Finding(
            "warning",
            "secret-key",
            "The app has no secret key, which is needed to sign elicitation state and"
            " HTTP sessions.",
            "Set SECRET_KEY, to the same value in every worker.",
        )


def _released(endpoint: Endpoint) -> list[tuple[Entity, ReleasedEntity]]:
    entities = endpoint.catalog.releases.entities
    return [(entity, each) for entity, each in entities.items() if each.access]


STATIC_CHECKS: Sequence[Check] = (
    unknown_names,
    late_config,
    unreleased,
    denied_operations,
    unwritable_required_columns,
    undeclared_references,
    secret_fields,
    unknown_types,
    unfiltered_without_caller,
    route_arguments,
    unannotated_parameters,
    portability,
    many_tools,
    descriptions,
    pool,
    driver,
    secret_key,
)
