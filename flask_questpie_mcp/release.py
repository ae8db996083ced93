"""Parse the config that says which collections, globals and routes agents get.

Code declares, config releases, and what config leaves out is not exposed. The
operations that can be released are listed here, with the names of their tools. So are
the checks of names, rules, scopes and policies that config shares with declarations.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from .compat import signature
from .context import Context
from .errors import ConfigurationError, suggest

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

    for name in NEED_LIST if kind == "collections" and not rules.get("list") else ():
        if rules.get(name):
            message = (
                f"{where} releases {name!r} without 'list', which its callers also"
                " need, since it can show single rows."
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


@dataclass(frozen=True, kw_only=True)
class CollectionOperation:
    #: The key of the collection's ``access`` that decides who may use it.
    rule: str
    #: The last part of its default scope.
    scope: str
    #: Starts the tool's description. ``{record}`` is one row, or a global.
    summary: str
    #: The arguments that it can take, in the order that they are advertised.
    arguments: tuple[str, ...]
    annotations: Mapping[str, bool]
    on_globals: bool = False

    @property
    def read_only(self) -> bool:
        return self.rule == "read"


_READS = {"readOnlyHint": True, "destructiveHint": False, "openWorldHint": False}


_ADDS = {"readOnlyHint": False, "destructiveHint": False, "openWorldHint": False}


_CHANGES = {
    "readOnlyHint": False,
    "destructiveHint": True,
    "idempotentHint": True,
    "openWorldHint": False,
}


#: To add one, add it here, and its function to the table of ``dispatch``.
COLLECTION_OPERATIONS = {
    "list": CollectionOperation(
        rule="read",
        scope="read",
        summary="List {name}, a page at a time.",
        arguments=(
            "where",
            "sort",
            "columns",
            "with",
            "limit",
            "offset",
            "cursor",
            "search",
        ),
        annotations=_READS,
    ),
    "count": CollectionOperation(
        rule="read",
        scope="read",
        summary="Count {name}.",
        arguments=("where", "search"),
        annotations=_READS,
    ),
    "aggregate": CollectionOperation(
        rule="read",
        scope="read",
        summary="Group and total {name}, for rankings, trends and duplicates.",
        arguments=(
            "where",
            "search",
            "group_by",
            "measures",
            "having",
            "sort",
            "limit",
            "offset",
        ),
        annotations=_READS,
    ),
    "get": CollectionOperation(
        rule="read",
        scope="read",
        summary="Get {record}.",
        arguments=("id", "columns", "with"),
        annotations=_READS,
        on_globals=True,
    ),
    "export": CollectionOperation(
        rule="read",
        scope="export",
        summary="Get a link to a file of all the {name} that match.",
        arguments=("where", "search", "sort", "columns", "format"),
        annotations=_READS,
    ),
    "create": CollectionOperation(
        rule="create",
        scope="write",
        summary="Create {record}.",
        arguments=("data",),
        annotations=_ADDS,
    ),
    "update": CollectionOperation(
        rule="update",
        scope="write",
        summary="Update {record}. Fields left out or null stay as they are.",
        arguments=("id", "data", "clear", "expected_version"),
        annotations=_CHANGES,
        on_globals=True,
    ),
    "delete": CollectionOperation(
        rule="delete",
        scope="delete",
        summary="Delete {record}.",
        arguments=("id", "expected_version"),
        annotations=_CHANGES,
    ),
}

#: These are only for callers who may also use ``list``.
NEED_LIST = ("aggregate", "export")


def operations_of(kind: str) -> dict[str, CollectionOperation]:
    """Return the operations of ``"collections"`` or of ``"globals"``."""
    return {
        name: operation
        for name, operation in COLLECTION_OPERATIONS.items()
        if kind == "collections" or operation.on_globals
    }


#: The operations of each kind of thing that config releases.
OPERATIONS = {
    "collections": tuple(operations_of("collections")),
    "globals": tuple(operations_of("globals")),
    "routes": ("execute",),
}


def tool_name(name: str, operation: str) -> str:
    """Return the tool's name for one operation of a collection, global or route."""
    return name if operation == "execute" else "_".join((name, operation))


def shared_tool_name(operation: str) -> str:
    """Return the name of the shared tool that runs a collection's operation."""
    is_read = COLLECTION_OPERATIONS[operation].read_only
    return tool_name("collections", operation if is_read else "write")


#: Every tool that takes a collection as an argument.
SHARED_TOOLS = {"collections_describe", *map(shared_tool_name, COLLECTION_OPERATIONS)}


def possible_tools(names: Mapping[str, Iterable[str]]) -> dict[str, str]:
    """Return every tool that could be released for these names, with its kind."""
    return {
        tool_name(name, operation): kind
        for kind in names
        for name in names[kind]
        for operation in OPERATIONS[kind]
    }


Rule = bool | Callable[[Context], Any]
#: Takes the ``ctx`` of the person on an approval page, and the principal who asks.
Approver = Callable[[Any, Any], bool]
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
        signature(function, follow_wrapped=False).bind(*parameters)
    except TypeError:
        return False
    except ValueError:
        pass  # Written in C, with no signature to read.

    return not inspect.iscoroutinefunction(function)


def check_approver(options: Mapping[str, Any], of: str) -> Approver | None:
    """Return the option ``approver``, which is valid only beside ``confirm``."""
    approver: Approver | None = options.get("approver")

    if approver is not None and not (
        options.get("confirm")
        and callable(approver)
        and takes(approver, "ctx", "requester")
    ):
        raise ConfigurationError(
            f"'approver' {of} must be a plain function of (ctx, requester), and needs"
            " 'confirm' to say what is approved."
        )

    return approver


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
