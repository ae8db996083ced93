"""An approval's row, and every change of its status.

``waiting`` becomes ``approved`` or ``declined`` on the page, and ``approved`` becomes
``used`` in a call. Either of the open two becomes ``outdated`` once its call would make
another change, or its approver may no longer approve it. Each step is one UPDATE that
names the status it leaves, so of any that race, one wins.

Two unique indexes keep the rest true without a lock: a call has one current row, by
``call_key``, and a waiting row holds one of its user's slots.

What it shows is encrypted, and deleted as soon as there is nothing left to decide.
"""

from __future__ import annotations

import secrets
from dataclasses import dataclass
from typing import Any

import msgspec
import sqlalchemy as sa

from ..context import Principal
from ..db.tables import DAY, VERSION, approvals, digest, now
from ..errors import ToolError, failure
from ..server.endpoint import Endpoint
from ..server.saved_requests import SavedRequest
from .change import Change

WAITING, APPROVED, DECLINED = "waiting", "approved", "declined"
USED, OUTDATED = "used", "outdated"
MAX_WAITING = 20

_columns = approvals.c
#: All but the change, which may be large.
_select = sa.select(*(each for each in _columns if each is not _columns.shown))


class Request(msgspec.Struct, frozen=True):
    """What is asked, in brief."""

    tool: str
    title: str
    totals: list[tuple[str, str, int | None]]
    #: The kind and name of each collection whose ``confirm`` applies.
    collections: list[tuple[str, str]]
    has_approver: bool
    fingerprint: str


@dataclass(frozen=True)
class Approval:
    id: str
    status: str
    created_at: int
    expires_at: int
    decided_by: str | None
    requester: Principal
    request: Request
    #: The sealed login of the person who approved it under an ``approver`` rule.
    login: str | None

    @property
    def is_expired(self) -> bool:
        return self.expires_at <= now()

    def answers(self, request: Request) -> bool:
        """Whether it stands for this request, and still has a say."""
        is_current = self.status not in (USED, OUTDATED) and not self.is_expired
        return is_current and self.request == request


def read(
    endpoint: Endpoint, connection: sa.Connection, *conditions: Any
) -> list[Approval]:
    """Return this app's approvals that meet the conditions, newest first."""
    own = _columns.app_key == endpoint.tables.app_key, _columns.version <= VERSION
    statement = _select.where(*own, *conditions).order_by(_columns.created_at.desc())
    return [
        Approval(
            row.id,
            row.status,
            row.created_at,
            row.expires_at,
            row.decided_by,
            saved.principal,
            msgspec.convert(saved.data, Request),
            saved.data.get("login"),
        )
        for row in connection.execute(statement)
        if (saved := SavedRequest.open(endpoint.app, row.id, row.request))
        and saved.principal
    ]


def read_change(
    endpoint: Endpoint, connection: sa.Connection, id: str
) -> Change | None:
    sealed = connection.scalar(sa.select(_columns.shown).where(_columns.id == id))
    saved = SavedRequest.open(endpoint.app, id, sealed) if sealed else None
    return None if saved is None else msgspec.convert(saved.data, Change)


def move(connection: sa.Connection, id: str, old: str, new: str, **values: Any) -> bool:
    """Change the status, unless the row has left the old one or has expired."""
    statement = approvals.update().where(
        _columns.id == id, _columns.status == old, _columns.expires_at > now()
    )
    changes = statement.values(status=new, slot=None, shown=None, **values)
    return connection.execute(changes).rowcount == 1


def decide(
    endpoint: Endpoint, approval: Approval, status: str, login: SavedRequest
) -> None:
    """Store a person's decision, unless another came first."""
    assert login.principal is not None
    id, values = approval.id, {"decided_by": login.principal.id}

    if status == APPROVED and approval.request.has_approver:
        data = msgspec.to_builtins(approval.request)
        data["login"] = login.seal(endpoint.app, id)
        saved = SavedRequest(principal=approval.requester, data=data)
        values["request"] = saved.seal(endpoint.app, id)

    with endpoint.tables.begin_apart(approvals) as connection:
        move(connection, id, WAITING, status, **values)


def add(
    endpoint: Endpoint, key: str, requester: Principal, request: Request, change: Change
) -> str:
    """Store a waiting approval unless its call has one, and return the id."""
    for _ in range(MAX_WAITING):
        try:
            with endpoint.tables.begin_apart(approvals) as connection:
                for found in read(endpoint, connection, _columns.call_key == key):
                    if found.answers(request):
                        return found.id

                    _retire(connection, found.id)

                return _insert(endpoint, connection, key, requester, request, change)
        except ToolError as error:
            if error.code != "conflict":  # Another call took the key or the slot first.
                raise

    raise failure("busy")


def _retire(connection: sa.Connection, id: str) -> None:
    is_open = _columns.status.in_([WAITING, APPROVED]) & (_columns.expires_at > now())
    status = sa.case((is_open, OUTDATED), else_=_columns.status)
    statement = approvals.update().where(_columns.id == id)
    connection.execute(
        statement.values(status=status, call_key=None, slot=None, shown=None)
    )


def _insert(
    endpoint: Endpoint,
    connection: sa.Connection,
    key: str,
    requester: Principal,
    request: Request,
    change: Change,
) -> str:
    id, user_key = secrets.token_hex(16), endpoint.tables.key(requester.id)
    free = set(range(MAX_WAITING))
    holders = _select.where(
        _columns.user_key == user_key,
        _columns.slot.is_not(None) | (_columns.call_key == key),
    )

    for row in connection.execute(holders).all():
        # A row that no key of the app opens any more can't be decided.
        if row.expires_at > now() and SavedRequest.open(
            endpoint.app, row.id, row.request
        ):
            free.discard(row.slot)
        else:
            _retire(connection, row.id)

    if not free:
        raise ToolError(
            f"This needs the user's approval, but {MAX_WAITING} requests are waiting"
            " already, which is the limit. Nothing was changed. Ask the user to approve"
            " or decline those on their connections page first.",
            "busy",
        )

    def seal(principal: Principal | None, data: Any) -> str:
        saved = SavedRequest(principal=principal, data=msgspec.to_builtins(data))
        return saved.seal(endpoint.app, id)

    endpoint.tables.insert(
        connection,
        approvals,
        id=id,
        expires_at=now() + DAY,
        status=WAITING,
        call_key=key,
        user_key=user_key,
        slot=min(free),
        tenant_key=requester.tenant and digest(requester.tenant),
        has_approver=request.has_approver,
        request=seal(requester, request),
        shown=seal(None, change),
    )
    return id
