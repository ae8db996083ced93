"""Let a call through only once a person has agreed to its change.

The change is found anew on every run, inside the call's transaction, and an answer
counts only for an equal one. A client that can be asked gets a form. Otherwise the call
is rolled back and fails with a link, so nothing is held while a person reads.

An approval is used by one UPDATE in the call's transaction, which a failure undoes.
Three kinds of call have no such transaction: a route, whose view has a session of its
own, one that is always rolled back, as the start of a task is, and any in an app with
no database. They use it in a transaction of its own, and give it back if they fail with
nothing stored. So a process that dies can lose an approval, but never repeat one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from ..auth.rules import passes
from ..context import Context, Principal, identity_of, owner_of
from ..db.app_session import use_primary
from ..db.tables import approvals
from ..errors import ToolError, logger
from ..protocol.messages import InputRequired, Reply
from ..release import Approver
from ..schema.jsonschema import JSONSchema
from ..schema.values import to_json
from ..server.call import CONNECTION_ID_CLAIM, Approved, Call
from ..server.endpoint import Endpoint
from ..subrequest import call_in_context
from . import rows
from .change import Change, as_text, digest_of, of_arguments
from .rows import Approval, Request

if TYPE_CHECKING:
    from ..collections.batch import Step

_FORM = {
    "type": "object",
    "properties": {"confirm": {"type": "boolean", "title": "Make this change"}},
    "required": ["confirm"],
}
_NOT_CONFIRMED = (
    "The user did not confirm this, so nothing was changed. Don't retry unless they"
    " ask."
)


def require(call: Call, steps: Sequence[Step]) -> dict[int, list[Any]]:
    """Raise unless the call is approved. Return the ids that each ``where`` showed.

    :param steps: A collection's writes. Any other tool is shown by its arguments.
    """
    assert call.tool is not None

    if call.approval is not None:  # A task, whose first request was approved.
        if call.approval.id is not None:
            _give_back_on_failure(call, call.approval.id, ("error",))

        return {}

    change, matches = of_arguments(call.tool, {} if steps else call.arguments), {}

    if steps:
        from .preview import Preview

        preview = Preview(steps, call.context, is_batch=call.tool.entity is None)
        change, matches = preview.change(change.title), preview.matches

    _require(call, _request(call, steps, change), change)
    return matches


def url_of(endpoint: Endpoint, tenant: str | None, id: str) -> str:
    settings = endpoint.settings.at(tenant)
    return f"{settings.root_url}{settings.url_path.rstrip('/')}/approvals/{id}"


def approvers_of(
    endpoint: Endpoint, tool: str, collections: Sequence[tuple[str, str]]
) -> list[Approver | None]:
    """Return the rules that a person must all pass. ``None`` admits the requester."""
    catalog = endpoint.catalog

    if not collections:
        return [catalog.tools[tool].operation.approver]

    entities = catalog.registry.entities
    return [entities[kind][name].declared.approver for kind, name in collections]


def admits(approver: Approver | None, ctx: Context, requester: Principal) -> bool:
    if approver is None:
        return ctx.principal is not None and ctx.principal.id == requester.id

    def rule(ctx: Context) -> Any:
        return approver(ctx, requester)

    rule.__qualname__ = getattr(approver, "__qualname__", "approver")
    return passes(rule, ctx)


def _request(call: Call, steps: Sequence[Step], change: Change) -> Request:
    asking = [step.entity.declared for step in steps if step.needs_confirmation]
    collections = sorted({(str(each.kind), each.name) for each in asking})
    approvers = approvers_of(call.endpoint, call.operation, collections)

    if None in approvers and (caller := call.principal) is not None:
        if not all(admits(each, call.context, caller) for each in approvers):
            raise ToolError(
                "These steps need the approval of different people. Send each"
                " collection's steps in a call of its own.",
                "invalid_input",
            )

    return Request(
        call.operation,
        change.title,
        change.totals,
        collections,
        any(approvers),
        change.fingerprint,
    )


def _require(call: Call, request: Request, change: Change) -> None:
    endpoint, caller = call.endpoint, call.principal
    no_page, no_form = _why_no_page(call), "It can be given only in the app."

    if caller is not None and no_page is None:
        key = _call_key(call, caller)

        with endpoint.tables.join_or_begin(approvals) as connection:
            found = rows.read(endpoint, connection, approvals.c.call_key == key)

        if found and found[0].answers(request) and _stands(call, found[0]):
            return _apply(call, found[0])

    if not request.has_approver:
        if (reason := _ask(call, request, change)) is None:
            call.approval = Approved()
            return None

        no_form = reason

    if caller is None or no_page is not None:
        if no_form == _NOT_CONFIRMED:
            raise ToolError(no_form)

        raise ToolError(
            f"This needs a person's approval, so nothing was changed. {no_form}"
            f" {no_page} Don't retry. Tell the user to make the change themselves."
        )

    id = rows.add(endpoint, key, caller, request, change)
    raise _waiting(call, id, request, was_asked=no_form == _NOT_CONFIRMED)


def _call_key(call: Call, caller: Principal) -> str:
    # A connection that is revoked and made again starts with no approvals.
    owner = [*owner_of(caller), caller.claims.get(CONNECTION_ID_CLAIM)]
    named = to_json([owner, call.operation, dict(call.arguments)])
    return call.endpoint.tables.key(digest_of(named))


def _why_no_page(call: Call) -> str | None:
    settings, callers = call.endpoint.settings, call.endpoint.callers

    if not (settings.sign_in and settings.http):
        return "The app has no page for approvals, which needs MCP_SIGN_IN."

    # A JWT's subject may be the id of another of the app's own users.
    if call.principal is None or (
        identity_of(call.context).load_user is None and callers.anonymous().load_user
    ):
        return "Only one of the app's own users can get a link to approve it."

    return None


def _ask(call: Call, request: Request, change: Change) -> str | None:
    """Ask in the client's form. Return why there is no answer, or ``None`` for yes."""
    client, form = call.client, JSONSchema(_FORM)

    if not (call.message.modern or (client.can_stream and client.can_wait)):
        return "This client can't be asked, since its request can't be kept open."

    try:
        answer = call.context.ask(
            "confirm", as_text(change), form, about=request.fingerprint
        )
    except ToolError as error:
        return error.message

    # A host that runs unattended dismisses or declines a form that nobody has seen.
    if answer.action != "accept":
        return _NOT_CONFIRMED

    if answer.data["confirm"] is not True:
        raise ToolError(_NOT_CONFIRMED)

    return None


def _stands(call: Call, approval: Approval) -> bool:
    """Withdraw an approval whose approver could no longer give it.

    The check ends the call's transaction, with its locks and all that the hooks set up
    in it. So if the approval stands, the call begins again.
    """
    needs_check = approval.status == rows.APPROVED and approval.request.has_approver

    if not needs_check or call.checked_approval == approval.id:
        return True

    service = call.endpoint.declared.approvals

    if service is not None and service.may_still_approve(call, approval):
        call.checked_approval, call.runs_again = approval.id, True
        raise InputRequired({}, {})

    call.signal.check()  # A rule that the deadline broke has denied nothing.
    logger.warning(
        "%r may no longer approve %s, so it asks again (correlation id %s).",
        approval.decided_by,
        call.operation,
        call.correlation_id,
    )

    with call.endpoint.tables.begin_apart(approvals) as connection:
        rows.move(connection, approval.id, rows.APPROVED, rows.OUTDATED)

    return False


def _apply(call: Call, approval: Approval) -> None:
    if approval.status == rows.WAITING:
        raise _waiting(call, approval.id, approval.request)

    if approval.status == rows.DECLINED:
        raise ToolError(
            "This change was declined on its approval page, so nothing was changed."
            " Don't retry it, or make it another way. Tell the user.",
            "access_denied",
        )

    assert call.tool is not None
    database = call.endpoint.database

    if call.guard.read_only:
        # Last, since the rollback ends whatever the app's hooks set up for the handler.
        call.before_commit.insert(0, lambda call, _: _use_apart(call, approval))
    elif call.tool.kind == "route" or database.default_engine() is None:
        _use_apart(call, approval)
    else:
        _use(call, approval)


def _use(call: Call, approval: Approval) -> None:
    tables = call.endpoint.tables
    use_primary(call.endpoint.database.session())

    with tables.join_or_begin(approvals) as connection:
        _take(call, connection, approval)

    def take_again(*args: object) -> None:
        """A handler that rolled back and went on has undone the first."""
        user = sa.select(approvals.c.used_by).where(approvals.c.id == approval.id)

        with tables.join_or_begin(approvals) as connection:
            if connection.scalar(user) != call.correlation_id:
                _take(call, connection, approval)

    call.before_commit.append(take_again)


def _use_apart(call: Call, approval: Approval) -> None:
    callbacks = call.guard.callbacks.copy()

    with call.endpoint.tables.begin_apart(approvals) as connection:
        _take(call, connection, approval)

    call.guard.callbacks[:] = callbacks  # The rollback withdrew them.
    _give_back_on_failure(call, approval.id, ("error", "input_required"))


def _take(call: Call, connection: sa.Connection, approval: Approval) -> None:
    user = call.correlation_id

    if not rows.move(connection, approval.id, rows.APPROVED, rows.USED, used_by=user):
        raise ToolError(
            "Another call has just used this approval, so this one changed nothing."
            " Check the result before you retry.",
            "conflict",
        )

    call.approval = Approved(approval.id, approval.decided_by)


def _give_back_on_failure(call: Call, id: str, outcomes: Sequence[str]) -> None:
    endpoint = call.endpoint

    def move_back() -> None:
        with endpoint.tables.begin(approvals) as connection:
            rows.move(connection, id, rows.USED, rows.APPROVED, used_by=None)

    def give_back() -> None:
        reply = call.outcome

        if call.signal.may_have_committed or (
            isinstance(reply, Reply) and reply.outcome not in outcomes
        ):
            return

        try:
            # No app context is left when the work has ended.
            call_in_context(endpoint.app.app_context(), move_back)
        except Exception:
            logger.exception(
                "An approval was not given back (correlation id %s).",
                call.correlation_id,
            )

    call.cleanups.append(give_back)


def _waiting(
    call: Call, id: str, request: Request, *, was_asked: bool = False
) -> ToolError:
    url = url_of(call.endpoint, call.context.tenant, id)
    who = "a person who may approve it" if request.has_approver else "they"
    show = (
        "The user did not confirm it in the client. If they said no, stop. If they were"
        " not asked, show them"
        if was_asked
        else "Show the user"
    )
    error = ToolError(
        f"This needs a person's approval, and nothing has been changed yet. {show} this"
        f" link, where {who} can review the change:\n\n{url}\n\nDon't open it"
        " yourself, and don't make the change another way. When the user says that it"
        " is approved, send this same call again, with the same arguments.",
        "approval_required",
    )
    error.url = url
    return error
