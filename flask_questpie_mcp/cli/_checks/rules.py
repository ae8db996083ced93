"""The part of ``flask mcp check`` that runs every rule as one caller.

A broken rule denies access and only logs the reason. Reading that log keeps this check
in step with what happens in a real call.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from ...auth.rules import allows, passes
from ...context import Context
from ...data.access.row_rules import link_verdict, verdict
from ...errors import ConfigurationError
from ...server.state import State
from ...transports.inprocess import LocalClient
from .._findings import Finding
from .._logs import capture_warnings, log_message, redirect_log
from .._requests import RequestFailed, RequestIntercepted, run_in_context
from .rows import (
    rules_that_admit_all,
    unfiltered_queries,
    unfiltered_without_caller,
)

_FIX = "Return True or False or, from a row rule, a filter or a SQL condition."


def check_rules(client: LocalClient) -> list[Finding]:
    try:
        findings = run_in_context(client, partial(_findings, client.state))
    except (RequestFailed, RequestIntercepted) as error:
        return [Finding("error", "rule", f"No rule could be run. {error.message}")]

    reported = list(unfiltered_without_caller(client.state))
    return [finding for finding in findings if finding not in reported]


def _findings(state: State, ctx: Context) -> list[Finding]:
    registry = state.runtime.catalog.registry
    findings = [
        Finding("error", "rule", f"{where}: {message}", _FIX)
        for message, where in _errors(state, ctx).items()
    ]

    # Broken rules are reported above, and a missing database by its own check.
    with redirect_log(logging.NullHandler()), suppress(ConfigurationError):
        findings += rules_that_admit_all(registry, ctx)
        findings += unfiltered_queries(registry, ctx.db_session)

    return findings


def _errors(state: State, ctx: Context) -> dict[str, str]:
    """Map each error message to the first place where it occurs."""
    errors: dict[str, str] = {}

    with capture_warnings() as log:
        for where, run in _rules(state):
            run(ctx)

            for record in log.buffer:
                errors.setdefault(log_message(record, ctx), where)

            # After a failed statement, PostgreSQL would fail the next rule's too.
            if log.buffer and (session := state.database.existing_session()):
                session.rollback()

            log.flush()

    return errors


def _rules(state: State) -> Iterator[tuple[str, Callable[[Context], object]]]:
    catalog = state.runtime.catalog

    # Include unreleased ones: handlers reach them through 'ctx.collections'.
    for entity in catalog.registry.all_entities():
        name = entity.name

        for action in entity.declared.access:
            yield name, partial(verdict, entity, action)

        for relation in entity.declared.linkable:
            yield f"{name}.{relation}", partial(link_verdict, entity, relation)

        for field, rules in entity.declared.field_access.items():
            for rule in rules.values():
                yield f"{name}.{field}", partial(passes, rule)

    for entries in (
        catalog.single_tools(),
        catalog.prompts.values(),
        catalog.resources,
    ):
        for entry in entries:
            name, access = entry.operation.name, entry.operation.access
            yield name, partial(passes, access.release_rule)
            yield name, partial(allows, access.rule)

    for name, provider in state.declared.providers.items():
        yield name, partial(allows, provider.access.rule)
