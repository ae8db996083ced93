"""Parse the config keys that release collections, globals, routes and resources."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from .errors import ConfigurationError, suggest
from .policy import Rule, Scopes, WorkloadPolicy, check_keys, check_names, check_rule
from .release_operations import (
    OPERATIONS,
)

T = TypeVar("T")


@dataclass(frozen=True)
class Entry:
    """The released operations and fields of one collection, global or route.

    ``operations`` omits unknown operations and those set to ``False``. ``scopes`` and
    ``workload`` have only the operations for which the config sets one.
    """

    operations: Mapping[str, Rule]
    include: tuple[str, ...] | None
    exclude: tuple[str, ...]
    scopes: Mapping[str, Scopes]
    workload: Mapping[str, WorkloadPolicy | None]
    description: str | None


@dataclass(frozen=True)
class ReleaseConfig:
    """Entries and schema resources, each by kind, and warnings about them."""

    entries: Mapping[str, Mapping[str, Entry]]
    resources: Mapping[str, tuple[str, ...]]
    #: Each warning, with its fix.
    warnings: Mapping[str, str]

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> ReleaseConfig:
        warnings: dict[str, str] = {}
        entries = {kind: _read_kind(config, kind, warnings) for kind in OPERATIONS}
        listed = check_keys(
            config.get("MCP_RESOURCES") or {}, OPERATIONS, "MCP_RESOURCES"
        )
        resources = {
            kind: check_names(listed.get(kind, ()), f"MCP_RESOURCES[{kind!r}]")
            for kind in OPERATIONS
        }
        return cls(entries, resources, warnings)


def _read_kind(
    config: Mapping[str, Any], kind: str, warnings: dict[str, str]
) -> dict[str, Entry]:
    key = f"MCP_{kind.upper()}"
    value = config.get(key) or {}

    if kind == "routes" and not isinstance(value, Mapping):
        value = dict.fromkeys(check_names(value, key), ("execute",))

    if not isinstance(value, Mapping):
        raise ConfigurationError(
            f"{key} must be a dict of names to operations, such as"
            f" {{'name': [{OPERATIONS[kind][0]!r}]}}."
        )

    return {
        str.__str__(name) if isinstance(name, str) else name: _read_entry(
            entry, kind, f"{key}[{name!r}]", warnings
        )
        for name, entry in value.items()
    }


def _read_entry(
    value: object, kind: str, where: str, warnings: dict[str, str]
) -> Entry:
    known = OPERATIONS[kind]
    keys = ["operations", "scopes", "description", "workload"]

    if kind != "routes":
        keys.append("fields")

    entry = check_keys(
        value if isinstance(value, Mapping) else {"operations": value}, keys, where
    )
    rules = entry.get("operations")

    if not isinstance(rules, Mapping):
        rules = dict.fromkeys(check_names(rules, f"The operations of {where}"), True)

    for name, rule in rules.items():
        check_rule(rule, f"The rule for {name!r} in {where}")

        if name not in known:
            # 'read' is the name of a rule. The operation is 'get'.
            nearest = suggest("get" if name == "read" else name, known)
            message = (
                f"{where} names the unknown operation {name!r}, which releases"
                f" nothing.{nearest} It has: {', '.join(known)}."
            )
            warnings[message] = "Correct or remove it."

    if kind == "collections" and rules.get("aggregate") and not rules.get("list"):
        message = (
            f"{where} releases 'aggregate' without 'list', which its callers also"
            " need, since groups can show single rows."
        )
        warnings[message] = "Add 'list' to its operations."

    fields = check_keys(
        entry.get("fields", {}), ("include", "exclude"), f"{where}['fields']"
    )
    narrowed = {
        side: check_names(names, f"{where}['fields'][{side!r}]")
        for side, names in fields.items()
    }
    description = entry.get("description")

    if description is not None and not isinstance(description, str):
        raise ConfigurationError(f"{where}['description'] must be a string.")

    return Entry(
        operations={n: rules[n] for n in known if rules.get(n, False) is not False},
        include=narrowed.get("include"),
        exclude=narrowed.get("exclude", ()),
        scopes=_by_operation(entry, "scopes", known, Scopes.parse, where),
        workload=_by_operation(entry, "workload", known, WorkloadPolicy.parse, where),
        description=description and str.__str__(description),
    )


def _by_operation(
    entry: Mapping[str, Any],
    key: str,
    known: tuple[str, ...],
    parse: Callable[[object, str], T],
    where: str,
) -> dict[str, T]:
    """Read an option that is one value for every operation, or a dict of them."""
    if key not in entry:
        return {}

    value, where = entry[key], f"{where}[{key!r}]"

    if not isinstance(value, Mapping) or value.keys() & {"capabilities", "handoff"}:
        return dict.fromkeys(known, parse(value, where))

    return {
        name: parse(each, f"{where}[{name!r}]")
        for name, each in check_keys(value, known, where).items()
    }
