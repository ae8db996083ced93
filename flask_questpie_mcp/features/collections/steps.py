"""Read and authorize the steps of ``collections_write``, before any of them runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from werkzeug.exceptions import HTTPException

from ...data.input_errors import invalid, unknown
from ...data.mapping.entities import Entity
from ...data.writing.bulk_writes import read_expected_count
from ...data.writing.many_to_many import linkable_relations, read_ids
from ...errors import STATUS_CODES, ToolError, failure
from ...protocol.rpc_errors import RPCError
from ...release_operations import COLLECTION_OPERATIONS
from ...schema.json_values import decode_text
from ..operation import Arguments, MemberDenied
from ..tools import Tool
from .calls import check_names, normalize
from .members import Caller
from .released import ReleasedEntity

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

    @property
    def entity(self) -> Entity:
        return self.released.exposure.entity

    @property
    def verb(self) -> str:
        """The operation whose access it needs."""
        return _verb(self.operation)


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
def step_errors(index: int) -> Iterator[None]:
    """Start the message of an error in the block with its step."""

    def named(error: ToolError) -> ToolError:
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
    name, operation = (
        arguments.pop("collection", None),
        arguments.pop("operation", None),
    )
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
    needed, own = (
        caller.require(name, "list").operation.workload,
        tool.operation.workload,
    )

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
