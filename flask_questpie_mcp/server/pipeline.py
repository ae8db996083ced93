"""The steps of every call, of every kind, on every transport.

By the time a call is here it holds a process permit and has a deadline, its caller is
known, and the app's request hooks have let it through.
"""

from __future__ import annotations

from functools import partial
from math import ceil
from typing import Any

from werkzeug.exceptions import HTTPException

from ..auth.rules import holds
from ..data.db.sessions import Database
from ..data.db.transaction import Transaction
from ..errors import STATUS_CODES, ToolError, failure, logger
from ..features.budgets import check_input
from ..features.operation import Arguments, Operation
from ..schema.arguments import decode_text
from ..settings import Settings
from ..store.base import Store
from .call import Call


class Denied(ToolError):
    """The caller may not use an operation. ``scopes`` is set if they alone are why."""

    def __init__(self, scopes: tuple[str, ...] = ()) -> None:
        super().__init__("Access denied.", "access_denied")
        self.scopes = scopes


class Pipeline:
    def __init__(
        self, settings: Settings, database: Database, store: Store, per_principal: int
    ) -> None:
        self._settings = settings
        self._database = database
        self._store = store
        self._per_principal = per_principal

    def run(self, operation: Operation, arguments: Any, call: Call) -> bytes:
        """Take a call from the access check to the commit. Gives the encoded result."""
        settings, ctx, clearance = self._settings, call.context, call.clearance
        call.operation = operation.name
        self.admit(operation, call)
        self.take_permit(call)
        arguments = self._read(operation, arguments)
        call.vet(arguments)

        with Transaction(self._database, call.signal, operation.read_only) as work:
            loaded = operation.load(arguments, ctx)
            call.signal.check()

            if clearance is None:
                value = operation.handler(loaded, ctx)
            else:
                value = clearance.hand_off(partial(operation.handler, loaded, ctx))

            encoded = call.encode(operation.render(value, settings))
            operation.measure(encoded, settings)
            work.commit()

        call.succeeded = True
        return encoded

    def admit(self, operation: Operation, call: Call) -> None:
        """Apply the rules and the scopes, and have a workload's decision audited."""
        call.signal.check()
        access, ctx = operation.access, call.context

        if not access.rules_allow(ctx):
            reason, denial = "rule", Denied()
        elif not holds(access.scopes, ctx):
            reason, denial = "scopes", Denied(access.scopes.needed)
        elif call.clearance is None or call.clearance.allow():
            return
        else:
            raise Denied()

        if call.clearance is not None:
            call.clearance.deny(reason)

        raise denial

    def take_permit(self, call: Call) -> None:
        """Count the call against its caller's limits, once, until its work ends."""
        if call.has_permit:
            return

        if self._settings.rate_limit:
            wait = self._store.throttle(call.bucket)

            if wait is not None:
                raise ToolError(
                    f"Too many calls. Retry in {max(1, ceil(wait))} seconds.", "busy"
                )

        release = self._store.acquire(call.bucket, self._per_principal)

        if release is None:
            raise ToolError(
                f"You have {self._per_principal} calls running, the most allowed at"
                " once. Try again when one has ended.",
                "busy",
            )

        call.has_permit = True
        call.cleanups.append(release)

    def _read(self, operation: Operation, given: Any) -> Arguments:
        # Some languages write an empty object as an empty list.
        if given in (None, "", []):
            given = {}

        check_input(given, self._settings)

        if not isinstance(given, dict):
            given = decode_text(given)
            check_input(given, self._settings)

            if not isinstance(given, dict):
                raise ToolError("arguments: Must be an object.", "invalid_input")

        arguments = operation.normalize(given)

        if arguments is not given:
            check_input(arguments, self._settings)

        return arguments


def is_not_found(error: Exception) -> bool:
    """Whether a handler said, in either way, that there is no such thing."""
    if isinstance(error, HTTPException):
        return error.code == 404

    return isinstance(error, ToolError) and error.code == "not_found"


def public_error(error: BaseException, call: Call) -> ToolError:
    """What the caller is told of an exception. The rest goes to the log."""
    if isinstance(error, ToolError) and error.code != "internal":
        return error

    if isinstance(error, HTTPException) and error.code in STATUS_CODES:
        return failure(STATUS_CODES[error.code])

    logger.error(
        "%s failed (correlation id %s).",
        call.operation,
        call.correlation_id,
        exc_info=error,
    )
    return failure("internal")
