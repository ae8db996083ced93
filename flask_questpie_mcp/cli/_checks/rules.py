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
from ...auth.truth_tests import TruthTestError
from ...context import Context
from ...data.access.row_rules import InvalidFilter, link_verdict, verdict
from ...data.access.sql_conditions import UnsafeCondition
from ...errors import ConfigurationError
from ...server.state import Endpoint
from ...transports.inprocess import LocalClient
from .._findings import Finding
from .._logs import capture_warnings, log_message, redirect_log
from .._requests import RequestFailed, RequestIntercepted, run_in_context
from .rows import (
    rules_that_admit_all,
    unfiltered_queries,
    unfiltered_without_caller,
)


def check_rules(client: LocalClient) -> list[Finding]:
    try:
        findings = run_in_context(client, partial(_findings, client.endpoint))
    except (RequestFailed, RequestIntercepted) as error:
        return [Finding("error", "rule", f"No rule could be run. {error.message}")]

    reported = list(unfiltered_without_caller(client.endpoint))
    return [finding for finding in findings if finding not in reported]


def _findings(endpoint: Endpoint, ctx: Context) -> list[Finding]:
    registry = endpoint.catalog.registry
    findings = _errors(endpoint, ctx)

    # Broken rules are reported above, and a missing database by its own check.
    with redirect_log(logging.NullHandler()), suppress(ConfigurationError):
        findings += rules_that_admit_all(registry, ctx)
        findings += unfiltered_queries(registry, ctx.db_session)

    return findings


def _errors(endpoint: Endpoint, ctx: Context) -> list[Finding]:
    """Return an error for each cause, at the first place where it occurs."""
    errors: dict[str, Finding] = {}

    with capture_warnings() as log:
        for where, run in _rules(endpoint):
            run(ctx)

            for record in log.buffer:
                message = log_message(record, ctx)
                # Actions that share a row rule differ only in the name before this.
                shared = message.partition(" rule of ")[2]
                cause = shared if _refused_result(record) else message
                error = Finding("error", "rule", f"{where}: {message}", _fix(record))
                errors.setdefault(cause, error)

            # After a failed statement, PostgreSQL would fail the next rule's too.
            if log.buffer and (session := endpoint.database.existing_session()):
                session.rollback()

            log.flush()

    return list(errors.values())


def _refused_result(record: logging.LogRecord) -> UnsafeCondition | None:
    """Return what was wrong with a filter or SQL condition, if the record is of one."""
    return next((a for a in record.args or () if isinstance(a, UnsafeCondition)), None)


def _fix(record: logging.LogRecord) -> str | None:
    if isinstance(fault := _refused_result(record), InvalidFilter):
        return "Correct that part of the filter. Its keys are the model's attributes."

    if fault is not None:
        return "Correct the SQL condition, or return a filter in its place."

    if any(isinstance(each, TruthTestError) for each in record.args or ()):
        return None  # The message has it.

    if record.exc_info:
        return "Correct the rule. To deny a caller, return False instead of raising."

    return "Return True or False or, from a row rule, a filter or a SQL condition."


def _rules(endpoint: Endpoint) -> Iterator[tuple[str, Callable[[Context], object]]]:
    catalog = endpoint.catalog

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

    for name, provider in endpoint.declared.providers.items():
        yield name, partial(allows, provider.access.rule)
