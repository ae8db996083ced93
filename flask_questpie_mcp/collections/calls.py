"""Run an operation with a model's arguments, for a single, shared or batch tool.

Start at :func:`run_tool`. Arguments are read as models send them: a null changes
nothing, and ``clear`` names the fields to empty, while in Python ``None`` sets NULL.

A shared tool or a batch has no access of its own. It runs the single tools as its
*members*, and each use of one needs all that a call of that tool would: its release,
rules, scopes and workload policy.

The page of ``MCP_VIEWS`` must guess nothing, and JSON can't tell a decimal from a
postal code, nor a top ten from a first page. So the results of ``list`` and
``aggregate`` get a description in ``_meta``, which hosts keep from the model. It is
read from the arguments by the parsers that have just accepted them, under the same
view. Hosts cache ``view.html``, so the description may gain a key, but a key must never
change its meaning.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..auth.rules import Access
from ..config import Settings
from ..context import Context, call_of
from ..errors import ToolError
from ..handlers.tools import render, structured
from ..operation import (
    Arguments,
    MemberDenied,
    Operation,
    Permission,
    Result,
    Tool,
    check_input,
    unchanged,
)
from ..release import Phase, Rule, Scopes, WorkloadPolicy
from ..schema.marshmallow import normalize_field
from ..schema.values import decode_text
from .access import CallerView
from .aggregate import AggregateTerm, parse_term
from .api import dispatch
from .errors import invalid, read_names, unknown
from .fields import Field
from .kinds import INTEGER, JSON
from .paging import split_direction
from .relations import Paths, read_with
from .released import ReleaseIndex
from .write_values import JSONText, clearable, settable

_CONTAINERS = (
    *("where", "sort", "columns", "with", "data", "clear"),
    *("group_by", "measures", "having"),
)
_NEVER_TEXT = (*_CONTAINERS, "limit", "offset", "cursor")


def normalize(given: Arguments) -> Arguments:
    """Decode objects and lists that were sent as text, and drop null arguments."""
    changed: dict[str, Any] = {}

    for name, value in given.items():
        if value is None:
            changed[name] = None
        elif isinstance(value, str) and name in _NEVER_TEXT:
            held = decode_text(value) if value.strip() else None

            if held is None or (name in _CONTAINERS and isinstance(held, dict | list)):
                changed[name] = held

    if not changed:
        return given

    return {k: v for k, v in {**given, **changed}.items() if v is not None}


def check_names(
    arguments: Arguments, known: Collection[str], required: Collection[str]
) -> None:
    for name in arguments:
        if name not in known:
            raise unknown("argument", name, known, "arguments")

    for name in required:
        if name not in arguments:
            raise invalid(name, "Missing data for required field.")


class NotedResult(dict[str, Any]):
    """A result that is JSON already. It is a dict, as a workload's handoff sees it."""

    def __init__(
        self,
        record: Mapping[str, Any],
        note: str,
        description: Description | None = None,
    ) -> None:
        super().__init__(record)
        self.note = note
        self.description = description


def render_record(value: Any, settings: Settings) -> Result:
    if not isinstance(value, NotedResult):
        return render(value, settings)

    result = structured(value, settings, value.note)

    if value.description is not None:
        result["_meta"] = {DESCRIPTION_KEY: value.description}

    return result


def run_tool(
    view: CallerView, operation: str, arguments: Arguments, settings: Settings
) -> NotedResult:
    """Run an operation, once :func:`check_names` has accepted its arguments."""
    named = named_arguments(view, operation, arguments, settings)
    record = dispatch(view, operation, **named)

    if operation == "aggregate" and record["more"]:
        # A limit that the caller set needs no hint.
        if str(arguments.get("limit")) != str(size := len(record["groups"])):
            view.notes.append(
                f"There are more groups. Add {size} to 'offset' for the next page, or"
                " narrow 'where' or 'having'."
            )

    describe = DESCRIBERS.get(operation) if settings.views else None
    description = describe(view, arguments) if describe else None
    return NotedResult(record, " ".join(view.notes), description)


def named_arguments(
    view: CallerView, operation: str, arguments: Arguments, settings: Settings
) -> dict[str, Any]:
    """Return a tool's arguments as :func:`dispatch` takes them."""
    named = dict(arguments)

    if "with" in named:
        named["with_"] = named.pop("with")

    if operation == "create":
        named["data"], _ = _data(view, arguments, settings)
    elif operation == "update":
        named["data"] = _changes(view, arguments, settings)
        named.pop("clear", None)

    return named


def _changes(view: CallerView, arguments: Arguments, settings: Settings) -> Arguments:
    """Return an update's values. Only ``clear`` sets a field to null."""
    data, nulls = _data(view, arguments, settings)
    fields = settable(view.entity, view.writable(), creating=False)
    nullable = [name for name, field in fields.items() if clearable(field)]

    for name in read_names(arguments.get("clear"), "clear"):
        if name not in fields and name not in view.readable:
            raise unknown("field", name, nullable, "clear")

        if name not in nullable:
            raise invalid("clear", f"The field {name!r} can't be cleared.")

        if data.get(name) is not None:
            raise invalid("clear", f"The field {name!r} has a value in 'data' too.")

        data[name] = None

    if left := [name for name in nulls if name not in data]:
        view.notes.append(
            f"Left as they were, since null changes nothing: {', '.join(left)}. To set"
            " a field to null, name it in 'clear'."
        )

    return data


def _data(
    view: CallerView, arguments: Arguments, settings: Settings
) -> tuple[dict[str, Any], list[str]]:
    """Return the values to write, and the fields that were sent as null."""
    given = arguments.get("data", {})

    if not isinstance(given, Mapping):
        raise invalid("data", "Must be an object.")

    # Only now is it known which fields this caller has, and so which hold JSON.
    known = {**view.readable, **view.writable()}
    data = {
        name: _decode(known[name], value)
        if name in known and isinstance(value, str)
        else value
        for name, value in given.items()
    }

    if any(data[name] is not given[name] for name in data):
        plain = {n: v.value if isinstance(v, JSONText) else v for n, v in data.items()}
        check_input({**arguments, "data": plain}, settings)

    nulls = [name for name, value in data.items() if value is None and name in known]
    return {name: value for name, value in data.items() if name not in nulls}, nulls


def _decode(field: Field, text: str) -> Any:
    """Models often send an object or a list as the text of its JSON."""
    if field.kind.name == JSON.name and field.json_schema.get("type") != "string":
        if isinstance(held := decode_text(text), dict | list):
            return JSONText(text, held)

    own = field.parser is None or field.parsed_by_kind
    return normalize_field(field.kind.parser if own else field.parser, text)


def runs_members(tool: Tool) -> bool:
    """Whether the tool takes a collection as an argument."""
    return tool.kind == "collection" and tool.entity is None


def members_for(releases: ReleaseIndex, verbs: Collection[str]) -> list[Tool]:
    """Return the single tools for these operations that some caller may use."""
    return [
        tool
        for tools in releases.tools.values()
        for verb, tool in tools.items()
        if verb in verbs and tool.operation.access.rule is not False
    ]


def shared_tool(
    releases: ReleaseIndex,
    verb: str,
    *,
    members: Sequence[Tool],
    definition: dict[str, Any],
    handler: Callable[[Caller, Arguments], Any],
    normalize: Callable[[Arguments], Arguments] = unchanged,
) -> Tool:
    """Build a tool that any caller may use who may use one of its members."""
    # It needs no capability, since each member needs its own.
    for_workloads = any(tool.operation.workload for tool in members)
    operation = Operation(
        name=definition["name"],
        access=_SharedAccess(releases=releases, members=members),
        normalize=normalize,
        handler=lambda arguments, ctx: handler(Caller(releases, ctx), arguments),
        render=render_record,
        read_only=verb != "write",
        workload=WorkloadPolicy(()) if for_workloads else None,
    )
    return Tool(
        operation=operation,
        definition=definition,
        kind="collection",
        verb=verb,
        gives_link=verb == "export",
    )


@dataclass(frozen=True, kw_only=True)
class _SharedAccess(Access):
    releases: ReleaseIndex
    members: Sequence[Tool]
    rule: Rule = True
    scopes: Scopes = field(default_factory=Scopes)

    def rules_allow(self, ctx: Context) -> bool:
        """Leave scopes to the member, so that an HTTP client learns which it needs."""
        if ctx.transport != "http" or ctx.principal is None:
            return self.allows(ctx)

        offered = ctx._flags.select(self.members)
        return any(tool.operation.access.rules_allow(ctx) for tool in offered)

    def allows(self, ctx: Context) -> bool:
        return any(map(Caller(self.releases, ctx).can_use, self.members))


class Caller:
    """The members that one caller may use. Each is asked about once in each phase."""

    def __init__(self, releases: ReleaseIndex, ctx: Context) -> None:
        self.releases = releases
        self.ctx = ctx
        self._permissions: dict[tuple[str, Phase], Permission] = {}

    def can_use(self, tool: Tool | None) -> bool:
        return self._authorize(tool, "discovery").granted

    def operations(self, name: str) -> list[str]:
        tools = self.releases.tools.get(name, {})
        return [verb for verb, tool in tools.items() if self.can_use(tool)]

    def collections(self, verbs: Iterable[str]) -> list[str]:
        """Return the collections on which the caller may use any of these."""
        return [
            name
            for name, tools in self.releases.tools.items()
            if any(self.can_use(tools.get(verb)) for verb in verbs)
        ]

    def require(self, name: object, verb: str) -> Tool:
        """Authorize one member. A hidden one fails exactly as a missing one does."""
        if not isinstance(name, str):
            raise invalid("collection", "Give the name of a collection.")

        tool = self.releases.tools.get(name, {}).get(verb)
        permission = self._authorize(tool, "call")

        if tool is not None and permission.granted:
            return tool

        if allowed := [each for each in self.operations(name) if each != verb]:
            error = ToolError(
                f"You can't {verb} {name}. Its operations are: {', '.join(allowed)}.",
                "access_denied",
            )
        else:
            known = [each for each in self.collections([verb]) if each != name]
            error = unknown("collection", name, known, "collection")

        raise MemberDenied(error, permission.missing_scopes)

    def invoke(self, tool: Tool, handler: Callable[..., Any], arguments: Any) -> Any:
        """Call ``handler`` as a member that :meth:`require` has returned."""
        return self._authorize(tool, "call").invoke(handler, arguments, self.ctx)

    def _authorize(self, tool: Tool | None, phase: Phase) -> Permission:
        if tool is None or not self.ctx._flags.offers(tool.name):
            return Permission()

        if (key := (tool.name, phase)) not in self._permissions:
            call, access = call_of(self.ctx), tool.operation.access
            self._permissions[key] = call.authorize(access, self.ctx, tool, phase)

        return self._permissions[key]


DESCRIPTION_KEY = "questpie/view"

Description = dict[str, Any]


def describe_list(view: CallerView, arguments: Arguments) -> Description:
    paths = Paths(view)
    columns = [_field(field) for field in paths.columns(arguments.get("columns"))]

    for relation, target in read_with(view, arguments.get("with")):
        related = [_field(field) for field in target.readable.values()]
        columns.append({"name": relation.name, "type": "relation", "columns": related})

    return _describe(
        view, arguments, columns, lambda name: _field(paths.field(name, "sort"))
    )


def describe_aggregate(view: CallerView, arguments: Arguments) -> Description:
    paths = Paths(view, in_terms=True)
    names = [
        *read_names(arguments.get("group_by"), "group_by"),
        *(read_names(arguments.get("measures"), "measures") or ["count()"]),
    ]
    terms = {name: parse_term(paths, name, "", "") for name in names}
    spelling = {term: name for name, term in terms.items()}

    def sorted_by(name: str) -> Description:
        term = parse_term(paths, name, "", "")
        return _term(spelling.get(term, name), term)

    columns = [_term(name, term) for name, term in terms.items()]
    page_size = view.exposure.page_size
    limit = INTEGER.read(arguments.get("limit") or page_size, "limit")
    return _describe(view, arguments, columns, sorted_by) | {
        # Whether the caller wanted so few, as against as many as it could get.
        "limited": limit < page_size,
        "having": bool(arguments.get("having")),
    }


DESCRIBERS: Mapping[str, Callable[[CallerView, Arguments], Description]] = {
    "list": describe_list,
    "aggregate": describe_aggregate,
}


def _describe(
    view: CallerView,
    arguments: Arguments,
    columns: list[Description],
    sorted_by: Callable[[str], Description],
) -> Description:
    sort = map(split_direction, read_names(arguments.get("sort"), "sort"))
    offset = INTEGER.read(arguments.get("offset") or 0, "offset")
    return {
        "collection": view.entity.name,
        "columns": columns,
        "sort": [sorted_by(name) | {"descending": down} for name, down in sort],
        # A cursor doesn't say how many rows came before.
        "offset": None if arguments.get("cursor") else offset,
    }


def _field(field: Field) -> Description:
    """A schema may show a field as anything, so such a field has no type."""
    if field.masked:
        return {"name": field.name}

    choices = field.kind.json_schema.get("enum")
    described = {"name": field.name, "type": field.kind.name}
    return described | {"choices": choices} if choices else described


def _term(name: str, term: AggregateTerm) -> Description:
    if term.function is None or (term.function in ("min", "max") and not term.operator):
        described = _field(term.fields[0])
    else:
        described = {"type": "number" if term.is_measure else "period"}

    return described | {
        "name": name,
        "measure": term.is_measure,
        "function": term.function,
        "fields": [field.name for field in term.fields],
        "operator": term.operator,
    }
