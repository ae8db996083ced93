"""Run the steps of ``collections_write``, so that all of them are stored or none.

Every step is read and authorized as its single tool would be, and the user is asked
about them, before any of them runs. They then run in order, in the call's transaction,
which a hook's commit can't end early. ``{"step": n}`` is replaced with the key of the
row that an earlier step created.

With an ``idempotency_key``, a repeat of the same steps gets the first result and writes
nothing. Of two calls that race with one key, the second waits for the first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

from sqlalchemy.orm import Session
from werkzeug.exceptions import HTTPException

from ..context import Context, call_of
from ..db.app_session import deferring_commits, use_primary
from ..db.tables import IdempotencyKey, Tables
from ..errors import STATUS_CODES, ToolError, failure
from ..operation import Arguments, MemberDenied, Tool, without_none
from ..protocol.errors import RPCError
from ..release import COLLECTION_OPERATIONS
from ..schema.values import decode_text
from .access import CallerView
from .api import dispatch
from .calls import Caller, NotedResult, check_names, named_arguments, normalize
from .entities import Entity
from .errors import invalid, unknown
from .fields import Field
from .filters import LOGIC
from .kinds import INTEGER, JSON
from .records import Record, id_of, key_record, read_id
from .released import ReleasedEntity
from .write import write_set
from .write_locks import lock_ahead
from .write_many import (
    check_row_count,
    linkable_relations,
    read_expected_count,
    read_ids,
)
from .write_references import check_ahead

WRITES = tuple(n for n, each in COLLECTION_OPERATIONS.items() if not each.read_only)
LINKS = ("link", "unlink")

_LINK_ARGUMENTS = ("id", "relation", "ids")
_BULK_ARGUMENTS = ("where", "expected_count")


@dataclass(frozen=True)
class Step:
    """One write that a tool is about to make."""

    index: int
    released: ReleasedEntity
    operation: str
    arguments: Arguments
    #: How many rows it writes.
    count: int = 1
    #: The ids that its ``where`` matched when a person was shown it.
    matches: list[Any] | None = None

    @property
    def entity(self) -> Entity:
        return self.released.exposure.entity

    @property
    def verb(self) -> str:
        """The operation whose access it needs."""
        return _verb(self.operation)

    @property
    def needs_confirmation(self) -> bool:
        listed = self.entity.declared.confirm
        return self.count > 0 and (self.operation in listed or self.verb in listed)


def _verb(operation: str) -> str:
    return "update" if operation in LINKS else operation


def normalize_step(given: Any) -> Any:
    """Decode a step, and its arguments as the single tool would."""
    if not isinstance(step := decode_text(given), dict):
        return given

    step = normalize(step)
    return step | {"ids": decode_text(step["ids"])} if "ids" in step else step


def read_steps(given: Any, caller: Caller) -> list[Step]:
    """Return the steps, each one authorized."""
    is_batch = caller.releases.settings.batch_writes

    if not isinstance(given, list) or not given:
        raise invalid("steps", "Must be a list of at least one step.")

    if len(given) > 1 and not is_batch:
        raise invalid("steps", "Give one step in each call.")

    steps, denials = [], []

    for index, each in enumerate(given):
        try:
            with step_errors(index):
                steps.append(_read_step(index, each, caller, is_batch))
        except MemberDenied as denied:
            if not denied.scopes:
                raise

            denials.append(denied)

    # Name all the scopes at once, so that the user is asked to grant them only once.
    if denials:
        scopes = dict.fromkeys(scope for each in denials for scope in each.scopes)
        raise MemberDenied(denials[0], tuple(scopes))

    return steps


@contextmanager
def step_errors(step: int | Callable[[], int]) -> Iterator[None]:
    """Start the message of an error in the block with its step."""

    def named(error: ToolError) -> ToolError:
        index = step() if callable(step) else step
        return ToolError(
            f"Step {index} (steps[{index}]) failed, so nothing was stored."
            f" {error.message}",
            error.code,
        )

    try:
        yield
    except RPCError:
        raise
    except MemberDenied as error:
        raise MemberDenied(named(error), error.scopes) from error
    except ToolError as error:
        raise named(error) from error
    except HTTPException as error:
        if error.code not in STATUS_CODES:
            raise

        raise named(failure(STATUS_CODES[error.code])) from error


def _read_step(index: int, given: Any, caller: Caller, is_batch: bool) -> Step:
    if not isinstance(given, Mapping):
        raise ToolError(
            "A step is an object with 'collection' and 'operation'.", "invalid_input"
        )

    arguments = dict(given)
    name = arguments.pop("collection", None)
    operation = arguments.pop("operation", None)
    operations = WRITES + LINKS if is_batch else WRITES

    if operation is None:
        raise invalid("operation", f"Missing. Use one of: {', '.join(operations)}.")

    if operation not in operations:
        raise unknown("operation", operation, operations, "operation")

    tool = caller.require(name, _verb(operation))
    released = caller.releases.named(name)
    known, required = _argument_names(tool, operation, is_batch)
    # Some hosts make a model fill in every property of the schema.
    arguments = {
        key: value
        for key, value in arguments.items()
        if value not in ("", [], {})
        or key in required
        or (key == "where" and "id" not in arguments and key in known)
    }
    count = 1

    if "where" in arguments and "where" in known:
        if arguments.pop("id", "") != "":
            raise invalid("id", "Give 'id' or 'where', not both.")

        _require_list(caller, name, tool)
        count, required = read_expected_count(arguments.get("expected_count")), []
    elif "where" in known and str(arguments.pop("expected_count", 1)) != "1":
        raise invalid("expected_count", "Goes with 'where', in place of 'id'.")

    if is_batch and operation not in LINKS:
        _explain_misuse(caller, released, operation, arguments)

    check_names(arguments, known, required)

    if operation in LINKS:
        arguments["ids"] = read_ids(arguments["ids"])

        # It would run the update's hooks, with nothing for the user to confirm.
        if not (count := len(arguments["ids"])):
            raise invalid("ids", "Give at least one key.")

    return Step(index, released, operation, arguments, count)


def _explain_misuse(
    caller: Caller, released: ReleasedEntity, operation: str, arguments: Arguments
) -> None:
    """Point two common first attempts to the step that does what they mean."""
    if "ids" in arguments and operation != "create":
        raise invalid(
            "ids",
            f"To {operation} several records, give a step for each, or 'where' with"
            " 'expected_count'.",
        )

    data, entity = arguments.get("data"), released.exposure.entity

    for name in entity.declared.linkable if isinstance(data, Mapping) else ():
        if name in arguments["data"]:
            view = caller.releases.view(released, operation, caller.ctx)

            if "update" in caller.operations(entity.name):
                if name in linkable_relations(view):
                    raise invalid(f"data.{name}", "Use a 'link' or an 'unlink' step.")


def _require_list(caller: Caller, name: str, tool: Tool) -> None:
    """A count of matches is a read, so it needs all that ``list`` needs."""
    needed = caller.require(name, "list").operation.workload
    own = tool.operation.workload

    if caller.ctx.transport == "workload" and needed and own:
        if needed.handoff not in (None, own.handoff):
            raise ToolError(f"where: You can't use it with {name}.", "access_denied")


def _argument_names(
    tool: Tool, operation: str, is_batch: bool
) -> tuple[list[str], list[str]]:
    """Return the names that a step takes, and those that it requires."""
    if operation in LINKS:
        return list(_LINK_ARGUMENTS), list(_LINK_ARGUMENTS)

    schema = tool.definition["inputSchema"]
    known = [
        name
        for name in COLLECTION_OPERATIONS[operation].arguments
        if name in schema["properties"] or name == "clear"
    ]

    if is_batch and "id" in known:
        known += _BULK_ARGUMENTS

    return known, list(schema.get("required", ()))


#: The collection and the record of each row created so far, by step.
Created = Mapping[int, tuple[Entity, Record]]


def resolve_references(
    view: CallerView, given: Arguments, created: Created
) -> Arguments:
    entity, arguments = view.entity, dict(given)

    if "id" in given:
        arguments["id"] = _id(entity, given["id"], "id", created)

    if "ids" in given:
        if relation := linkable_relations(view).get(str(given["relation"])):
            arguments["ids"] = [
                _id(relation.target, each, f"ids[{index}]", created)
                for index, each in enumerate(given["ids"])
            ]

    if isinstance(data := given.get("data"), Mapping):
        fields = {**view.readable, **view.writable()}
        arguments["data"] = {
            name: _value(entity, fields.get(name), value, f"data.{name}", created)
            for name, value in data.items()
        }

    if "where" in given:
        arguments["where"] = _where(view, None, given["where"], created)

    return arguments


def _id(entity: Entity, given: Any, path: str, created: Created) -> Any:
    key = {field.name: field for field in entity.key}

    if len(key) == 1:
        return _value(entity, entity.key[0], given, path, created)

    if not isinstance(parts := decode_text(given), Mapping):
        return given

    if step_number(parts) is not None:
        parts = dict.fromkeys(key, parts)

    return {
        name: _value(entity, key.get(name), part, path, created)
        for name, part in parts.items()
    }


def _where(view: CallerView, field: Field | None, given: Any, created: Created) -> Any:
    """Walk a filter. ``field`` is set below a field's name, among its operands."""
    if field is not None and step_number(given) is not None:
        return _value(view.entity, field, given, f"where.{field.name}", created)

    if isinstance(given, list):
        return [_where(view, field, each, created) for each in given]

    if not isinstance(given, Mapping):
        return given

    return {
        name: _where(view, field or view.readable.get(name), each, created)
        if field or name in view.readable or name in LOGIC
        else each
        for name, each in given.items()
    }


def _value(
    entity: Entity, field: Field | None, given: Any, path: str, created: Created
) -> Any:
    if field is None or (number := step_number(given)) is None:
        return given

    sources = _referred_fields(entity, field)

    # In a JSON or a text column, it is an ordinary value.
    if not sources and (field.kind.name == JSON.name or isinstance(given, str)):
        return given

    if number not in created:
        earlier = ", ".join(map(str, list(created)[:20]))
        raise invalid(
            path,
            f"Step {number} is not an earlier 'create'. Steps count from 0."
            + (f" Use one of: {earlier}." if earlier else ""),
        )

    origin, record = created[number]

    for target, referred in sources:
        if origin.mapper.isa(target.mapper) or (
            target.mapper.isa(origin.mapper) and referred in target.key
        ):
            if (name := origin.field_for(referred.attribute).name) in record:
                return record[name]

    raise invalid(
        path, f"Step {number} creates a record of {origin.name}, whose key doesn't fit."
    )


def _referred_fields(entity: Entity, field: Field) -> list[tuple[Entity, Field]]:
    """Return the fields whose values this key or foreign key can hold."""
    own = [(entity, field)] if field in entity.key else []
    return own + [
        (target, fields[reference.attributes.index(field.attribute)])
        for reference in entity.references
        if field.attribute in reference.attributes
        for target, fields in reference.targets
    ]


def step_number(given: Any) -> int | None:
    if isinstance(given, str) and given.lstrip()[:1] == "{":
        given = decode_text(given)

    if not isinstance(given, Mapping) or given.keys() != {"step"}:
        return None

    number = decode_text(given["step"])
    return number if type(number) is int else None


def confirm(steps: Sequence[Step], ctx: Context) -> Sequence[Step]:
    """Raise unless the steps need no approval or have it. Return them, as shown.

    Every write by a tool comes here first. A single tool's call is one step.
    """
    if not any(step.needs_confirmation for step in steps):
        return steps

    matches = call_of(ctx).confirm(steps)
    return [replace(step, matches=matches.get(step.index)) for step in steps]


def _check_matches(step: Step, created: Created, keys: Sequence[Any]) -> None:
    """Refuse a row that the person didn't see, unless the batch itself created it."""
    entity = step.entity
    own = [id_of(entity, record) for each, record in created.values() if each is entity]
    found = (id_of(entity, key_record(entity, key)) for key in keys)

    if [id for id in found if id not in own] != step.matches:
        raise ToolError(
            "'where' now matches other records than the user was shown. If an earlier"
            " step changes which match, send this one in a call of its own.",
            "conflict",
        )


MAX_KEY_LENGTH = 255


def normalize_batch(given: Arguments) -> Arguments:
    """Decode steps that were sent as text or alone, and drop empty arguments."""
    arguments = {name: each for name, each in given.items() if each not in (None, "")}

    if "steps" not in arguments and "operation" in arguments:
        key = arguments.pop("idempotency_key", None)
        arguments = without_none(steps=arguments, idempotency_key=key)

    steps = decode_text(arguments.get("steps"))

    if isinstance(steps, dict | list):
        steps = [steps] if isinstance(steps, dict) else steps
        arguments["steps"] = list(map(normalize_step, steps))

    return given if arguments == given else arguments


def run_batch(tables: Tables, caller: Caller, arguments: Arguments) -> Record:
    ctx, settings = caller.ctx, caller.releases.settings
    known = ["steps", "idempotency_key"] if settings.batch_writes else ["steps"]
    check_names(arguments, known, ["steps"])
    steps = read_steps(arguments["steps"], caller)
    check_row_count(sum(max(step.count, 1) for step in steps), settings.max_write_rows)
    use_primary(ctx.db_session)
    key = _read_key(arguments.get("idempotency_key"), steps, tables, ctx)

    if key is not None and (first := key.claim()) is not None:
        return first | {"replayed": True}

    result = _run_steps(confirm(steps, ctx), caller)

    if key is not None:
        key.save(result)

    return result


def _read_key(
    given: Any, steps: Sequence[Step], tables: Tables, ctx: Context
) -> IdempotencyKey | None:
    path = "idempotency_key"

    if given is None:
        return None

    if type(given) not in (str, int) or len(str(given)) > MAX_KEY_LENGTH:
        raise invalid(path, f"Must be text of up to {MAX_KEY_LENGTH} characters.")

    if ctx.principal is None and ctx.access_mode != "system":
        raise invalid(path, "Only a signed-in caller can use one. Leave it out.")

    for step in steps:
        bind = ctx.db_session.get_bind(step.entity.mapper)

        if bind.engine.pool is not tables.engine.pool:
            raise invalid(
                path,
                f"It can't be used with {step.entity.name}, which is in another"
                " database. Leave it out.",
            )

    request = [[s.entity.name, s.operation, s.arguments] for s in steps]
    return IdempotencyKey(tables, ctx, str(given), request)


class _Progress(dict[int, tuple[Entity, Record]]):
    """What the steps so far have done. As a mapping, it is :data:`Created`."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        #: The step that is running.
        self.index = 0
        #: If it shares a set with its neighbours, the view that began the set.
        self.shared: CallerView | None = None
        self.records: dict[int, Record] = {}
        self.notes: dict[int, str] = {}

    def __getitem__(self, index: int) -> tuple[Entity, Record]:
        if self.shared is not None and not self.records[index]:
            self.shared.writes.store_waiting()

        return super().__getitem__(index)


def _run_steps(steps: Sequence[Step], caller: Caller) -> Record:
    progress = _Progress(caller.ctx.db_session)
    is_referred = any(
        field.attribute not in {each.attribute for each in target.key}
        for entity in {step.entity for step in steps}
        for reference in entity.references
        for target, fields in reference.targets
        for field in fields
    )

    for _, alike in groupby(steps, partial(_kind, caller.ctx)):
        first, *others = run = list(alike)
        progress.index = first.index

        with step_errors(lambda: progress.index):
            if others:
                _run_as_set(run, caller, progress, is_referred)
            else:
                _run_step(first, caller, progress)

        _refresh(progress.session)

    results = [_summarize(step, progress.records[step.index]) for step in steps]
    notes = (f"Step {index}: {note}" for index, note in progress.notes.items() if note)
    return NotedResult({"results": results}, "\n".join(notes))


def _kind(ctx: Context, step: Step) -> object:
    """Neighbouring steps of one kind are written as a set."""
    # All of a workload's step must run inside its handoff.
    if (
        step.operation in LINKS
        or "where" in step.arguments
        or ctx.transport == "workload"
    ):
        return step.index

    return step.entity, step.operation


def _refresh(session: Session) -> None:
    """As in a call of its own, the next step's hooks must see what was written."""
    session.flush()
    session.expire_all()


def _run_as_set(
    steps: Sequence[Step], caller: Caller, progress: _Progress, is_referred: bool
) -> None:
    """:param is_referred: Whether a step may refer to a field that is not a key."""
    first = steps[0]
    view = caller.releases.view(first.released, first.verb, caller.ctx)

    def write_all() -> None:
        for step in steps:  # This may be the second try.
            progress.pop(step.index, None)

        for step in steps:
            progress.index = step.index
            _run_step(step, caller, progress)

            if not view.writes.may_wait:
                _refresh(view.session)

    # The database may store any other key in a form of its own.
    is_known = all(field.kind.name == INTEGER.name for field in first.entity.key)
    read_back = first.operation == "create" and (is_referred or not is_known)
    look_ahead = partial(_look_ahead, steps[1:], progress)
    progress.shared = view
    write_set(view, len(steps), write_all, look_ahead, read_back=read_back)
    progress.shared = None


def _look_ahead(steps: Sequence[Step], created: Created, view: CallerView) -> None:
    """Lock the steps' rows, and check their foreign keys. Skip invalid values."""
    entity, action, keys = view.entity, steps[0].operation, []
    fields = {field.attribute: field for field in view.writable().values()}

    if action != "create":
        for step in steps:
            with suppress(ToolError):
                given = _id(entity, step.arguments["id"], "id", created)
                keys.append(read_id(entity, given))

        lock_ahead(view, keys, action)

    def value(step: Step, attribute: str) -> Any:
        field = fields[attribute]
        given = _value(entity, field, step.arguments["data"][field.name], "", created)
        return field.operand(given, "")

    for reference in entity.references:
        found = set()

        for step in steps:
            with suppress(ToolError, KeyError, TypeError):
                found.add(tuple(value(step, each) for each in reference.attributes))

        if found:
            check_ahead(view, reference, [*found])


def _run_step(step: Step, caller: Caller, progress: _Progress) -> None:
    releases, records = caller.releases, list[Record]()

    def handler(given: Arguments, ctx: Context) -> Record:
        view = releases.view(step.released, step.verb, ctx)

        if progress.shared is not None:
            view.write_with(progress.shared)
            view.writes.join(view, step.operation)

        arguments = resolve_references(view, given, progress)

        if step.matches is not None:
            view.check_matches = partial(_check_matches, step, progress)

        named = named_arguments(view, step.operation, arguments, releases.settings)
        records.append(dispatch(view, step.operation, **named))
        progress.notes[step.index] = " ".join(view.notes)
        return records[0]

    # A hook that commits must not store the steps so far.
    with deferring_commits(progress.session):
        tool = releases.tools[step.entity.name][step.verb]
        caller.invoke(tool, handler, step.arguments)

    # A workload's handoff may return without running it.
    if not records:
        raise ToolError("The step was not run.")

    progress.records[step.index] = records[0]

    if step.operation == "create":
        progress[step.index] = step.entity, records[0]


def _summarize(step: Step, record: Record) -> Record:
    if "where" in step.arguments:
        return {"count": record["count"]}

    if step.operation == "delete":
        return {"id": record["id"]}

    return {"id": id_of(step.entity, record)}
