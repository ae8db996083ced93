"""The operations that config can release, and the names of their tools."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass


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


_READS = {"readOnlyHint": True, "openWorldHint": False}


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
