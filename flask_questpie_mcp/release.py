"""The release: the config keys that say what a deployment exposes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from .errors import ConfigurationError, suggest
from .policy import Rule, Scopes, WorkloadPolicy, check_keys, check_names, check_rule

T = TypeVar("T")

#: The operations of each kind of thing that config releases.
OPERATIONS = {
    "collections": ("list", "count", "get", "create", "update", "delete"),
    "globals": ("get", "update"),
    "routes": ("execute",),
}


def tool_name(name: str, operation: str) -> str:
    """The tool for one operation of a collection, global or route."""
    return name if operation == "execute" else f"{name}_{operation}"


def possible_tools(names: Mapping[str, Iterable[str]]) -> dict[str, str]:
    """Every tool that could be released for these names, with its kind."""
    return {
        tool_name(name, operation): kind
        for kind in names
        for name in names[kind]
        for operation in OPERATIONS[kind]
    }


@dataclass(frozen=True)
class Entry:
    """What is released of one collection, global or route.

    ``operations`` has only real operations that are not ruled out by ``False``.
    ``scopes`` and ``workload`` have the operations for which one was stated.
    """

    operations: Mapping[str, Rule]
    include: tuple[str, ...] | None
    exclude: tuple[str, ...]
    scopes: Mapping[str, Scopes]
    workload: Mapping[str, WorkloadPolicy | None]
    description: str | None


@dataclass(frozen=True)
class Release:
    """Entries and schema resources, each by kind, and the slips found in them."""

    entries: Mapping[str, Mapping[str, Entry]]
    resources: Mapping[str, tuple[str, ...]]
    warnings: tuple[str, ...]

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Release:
        warnings: list[str] = []
        entries = {kind: _read_kind(config, kind, warnings) for kind in OPERATIONS}
        listed = check_keys(
            config.get("MCP_RESOURCES") or {}, OPERATIONS, "MCP_RESOURCES"
        )
        resources = {
            kind: check_names(listed.get(kind, ()), f"MCP_RESOURCES[{kind!r}]")
            for kind in OPERATIONS
        }
        return cls(entries, resources, tuple(warnings))


def _read_kind(
    config: Mapping[str, Any], kind: str, warnings: list[str]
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
        name: _read_entry(entry, kind, f"{key}[{name!r}]", warnings)
        for name, entry in value.items()
    }


def _read_entry(value: object, kind: str, where: str, warnings: list[str]) -> Entry:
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
            # By its letters 'read' is nearest to 'create', which it surely isn't.
            nearest = suggest("get" if name == "read" else name, known)
            warnings.append(
                f"{where} names the unknown operation {name!r}, which releases"
                f" nothing.{nearest} It has: {', '.join(known)}."
            )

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
        description=description,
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
