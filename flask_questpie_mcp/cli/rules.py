"""Runs every rule as one caller, for ``flask mcp check``.

A broken rule denies, and says why only in the log. That is read here, so that what
counts as broken is what does in a call.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator
from functools import partial
from logging.handlers import BufferingHandler

from ..auth.rules import allows, passes
from ..context import Context
from ..data.row_rules import verdict
from ..server.state import State
from ..transports.inprocess import LocalConnection
from .callers import described
from .logs import diverted
from .output import Finding
from .requests import Failed, Intercepted, look

_FIX = "Have it give True or False, or for rows a condition on the model's columns."


def broken_rules(connection: LocalConnection) -> list[Finding]:
    try:
        faults = look(connection, partial(_faults, connection.state))
    except (Failed, Intercepted) as error:
        return [Finding("error", "rule", f"No rule could be run. {error.message}")]

    return [
        Finding("error", "rule", f"{where}: {fault}", _FIX)
        for fault, where in faults.items()
    ]


def _faults(state: State, ctx: Context) -> dict[str, str]:
    """Each fault, with the first place where it shows."""
    faults: dict[str, str] = {}
    log = BufferingHandler(sys.maxsize)
    log.setLevel(logging.WARNING)

    with diverted(log):
        for where, ask in _rules(state):
            ask(ctx)

            for record in log.buffer:
                faults.setdefault(_text(record, ctx), where)

            # After a failed statement, PostgreSQL would fail the next rule's too.
            if log.buffer and (session := state.database.existing_session()):
                session.rollback()

            log.flush()

    return faults


def _rules(state: State) -> Iterator[tuple[str, Callable[[Context], object]]]:
    catalog = state.runtime.catalog

    # Released or not, since handlers reach these through 'ctx.collections'.
    for entities in catalog.registry.entities.values():
        for name, entity in entities.items():
            for action in entity.declared.access:
                yield name, partial(verdict, entity, action)

            for field, rules in entity.declared.field_access.items():
                for rule in rules.values():
                    yield f"{name}.{field}", partial(passes, rule)

    for things in (catalog.tools.values(), catalog.prompts.values(), catalog.resources):
        for thing in things:
            name, access = thing.operation.name, thing.operation.access
            yield name, partial(passes, access.release_rule)
            yield name, partial(allows, access.rule)

    for name, provider in state.declared.providers.items():
        yield name, partial(allows, provider.access.rule)


def _text(record: logging.LogRecord, ctx: Context) -> str:
    text = record.getMessage().replace(f" (correlation id {ctx.correlation_id})", "")
    error = record.exc_info[1] if record.exc_info else None
    return text if error is None else f"{text} {described(error)}"
