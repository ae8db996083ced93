"""The checks of ``flask mcp check`` that only read the config and the catalog."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from ...concurrency import is_patched
from ...data.db.drivers import BLOCKING_DRIVER, BLOCKING_DRIVER_FIX, blocks_gevent
from ...data.mapping.entities import Entity
from ...data.mapping.fields import model_field
from ...errors import ConfigurationError
from ...features.collections.members import runs_members
from ...features.collections.released import ReleasedEntity
from ...release_operations import OPERATIONS, SHARED_TOOLS
from ...schema.portable_profile import portability_problems
from ...server.state import Endpoint
from ...settings import LATE_CONFIG_FIX
from ...subrequest import call_in_context
from .._findings import Finding
from .._secret_names import looks_secret
from .arguments import route_arguments, unannotated_parameters
from .rows import unfiltered_without_caller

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
    for message in endpoint.settings.late_changes(
        endpoint.app.config, endpoint.app.name
    ):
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

        if denied:
            yield Finding(
                "warning",
                "access",
                f"{entity.name!r} releases {', '.join(denied)}, which its 'access'"
                " denies to every caller.",
                "Give it a rule, such as access={'read': authenticated}.",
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
