"""Record each call for operators, as a diagnostic, a span and an audit record.

None of them holds arguments or results. Spans follow OpenTelemetry's semantic
conventions for MCP.

Under ``MCP_AUDIT``, each call that may change data gets a row, with the keys of the
records that it wrote. A success is recorded in the call's own transaction, so that both
are stored or neither. A failure is recorded after its rollback. ``files`` records the
downloads, which change nothing.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, fields
from datetime import datetime
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal

import sqlalchemy as sa

from ..context import Transport
from ..db.tables import DAY, Tables, as_datetime, audit, digest, now
from ..db.transaction import unguarded
from ..errors import logger
from ..protocol.messages import InputRequired, Reply
from .call import CONNECTION_ID_CLAIM, Call, error_code

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span, Tracer


@dataclass(frozen=True)
class Diagnostic:
    """The outcome of one call.

    :param correlation_id: The same as in the call's error and log records.
    :param request_id: The JSON-RPC id, as the client sent it.
    :param transport: ``"http"``, ``"stdio"`` or ``"workload"``.
    :param operation: The name of the tool, prompt or resource, or else the method.
    :param duration_ms: The time until the reply.
    :param outcome: ``"ok"``, ``"error"`` or ``"input_required"``.
    :param code: The public error code, or ``None``.
    :param principal_id: The caller's id, or ``None``.
    :param client_id: The caller's OAuth client, or ``None``.
    """

    correlation_id: str
    request_id: str | int | None
    transport: Transport
    operation: str
    duration_ms: float
    outcome: Literal["ok", "error", "input_required"]
    code: str | None
    principal_id: str | None = None
    client_id: str | None = None


Sink = Callable[[Diagnostic], object]


def report(call: Call, reply: Reply, seconds: float) -> None:
    """Send a call's diagnostic to each of the app's sinks."""
    diagnostic = Diagnostic(
        call.correlation_id,
        call.request_id,
        call.transport,
        call.operation,
        seconds * 1000,
        reply.outcome,
        reply.code,
        call.principal.id if call.principal else None,
        call.principal.client_id if call.principal else None,
    )

    for sink in call.endpoint.declared.sinks:
        try:
            sink(diagnostic)
        except Exception:
            logger.exception(
                "A diagnostic sink failed (correlation id %s).", call.correlation_id
            )


_TARGETS = {"tools/call": "gen_ai.tool.name", "prompts/get": "gen_ai.prompt.name"}
_NETWORKS = {"http": "tcp", "stdio": "pipe"}


def start_span(call: Call) -> Span | None:
    """Start a call's span, unless the app has set up no tracer."""
    from opentelemetry import trace

    provider = trace.get_tracer_provider()

    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return None

    version = call.message.version
    return _tracer().start_span(
        call.method,
        context=_remote_parent(call),
        kind=trace.SpanKind.SERVER,
        attributes={"mcp.method.name": call.method, "mcp.protocol.version": version},
    )


def _remote_parent(call: Call) -> Context | None:
    """Return the caller's trace, or ``None`` to continue the current one.

    It is only the span's parent and is never attached, so the caller's baggage doesn't
    spread to other spans.
    """
    from opentelemetry import propagate, trace
    from opentelemetry.trace.propagation import tracecontext

    def has_span(context: Context | None) -> bool:
        return trace.get_current_span(context).get_span_context().is_valid

    meta, header = call.message.meta, call.client.header
    carrier = {
        key: meta[key]
        for key in ("traceparent", "tracestate")
        if isinstance(meta.get(key), str)
    }
    parent = tracecontext.TraceContextTextMapPropagator().extract(carrier)

    # FlaskInstrumentor reads the headers in a hook, which runs inside this span.
    if header is not None and not has_span(parent) and not has_span(None):
        names = propagate.get_global_textmap().fields
        parent = propagate.extract({n: value for n in names if (value := header(n))})

    return parent if has_span(parent) else None


def use_span(span: Span) -> AbstractContextManager[Span]:
    """Make the span the current one. No exception is recorded on it."""
    from opentelemetry import trace

    return trace.use_span(span, record_exception=False, set_status_on_exception=False)


def end_span(span: Span, call: Call, reply: Reply) -> None:
    from opentelemetry.trace import StatusCode

    method, rpc_code = call.method, reply.rpc_code
    attributes = {
        "questpie.correlation_id": call.correlation_id,
        "jsonrpc.request.id": str(call.request_id),
    }

    if call.transport in _NETWORKS:
        attributes["network.transport"] = _NETWORKS[call.transport]

    if method == "tools/call":
        attributes["gen_ai.operation.name"] = "execute_tool"

    if method in _TARGETS and call.operation != method:
        attributes[_TARGETS[method]] = call.operation
        span.update_name(f"{method} {call.operation}")

    if reply.code is not None:
        attributes["questpie.error.code"] = reply.code
        attributes["error.type"] = "tool_error" if rpc_code is None else str(rpc_code)
        span.set_status(StatusCode.ERROR, reply.code)

    if rpc_code is not None:
        attributes["rpc.response.status_code"] = str(rpc_code)

    span.set_attributes(attributes)
    span.end()


@cache
def _tracer() -> Tracer:
    from opentelemetry import trace

    return trace.get_tracer("flask_questpie_mcp")


UNFINISHED = "unfinished"
_ID = re.compile(r"[0-9a-f]{1,64}")


@contextmanager
def record(call: Call, *, dry_run: bool) -> Iterator[None]:
    """Record a success in the block's transaction, or a failure after its rollback.

    :param dry_run: Record only a failure. The real run follows, with its own record.
    """
    record_id = call.audit_id or secrets.token_hex(16)

    if not dry_run:
        call.before_commit.append(partial(_record_success, record_id))

    try:
        yield
    except InputRequired:
        # The handler will run again, so this run counts only if it stored something.
        if call.signal.may_have_committed:
            _record_failure(record_id, call, "input_required")

        raise
    except BaseException as error:
        _record_failure(record_id, call, error_code(error))
        raise


def record_now(call: Call, connection: sa.Connection, outcome: str) -> None:
    """Record a read that hands out a file, or a task's run before it starts.

    A later record of a call with an ``audit_id`` replaces an unfinished one.
    """
    _insert(call.audit_id or secrets.token_hex(16), call, connection, outcome)


def discard_start(call: Call, connection: sa.Connection) -> None:
    """Delete a call's unfinished record, unless it has been replaced."""
    unfinished = (audit.c.id == call.audit_id) & (audit.c.outcome == UNFINISHED)
    connection.execute(audit.delete().where(unfinished))


def _record_success(record_id: str, call: Call, result: object) -> None:
    with call.endpoint.tables.join_or_begin(audit) as connection:
        _insert(record_id, call, connection, "ok")


def _record_failure(record_id: str, call: Call, outcome: str) -> None:
    try:
        with unguarded(), call.endpoint.tables.begin(audit) as connection:
            _insert(record_id, call, connection, outcome)
    except Exception:
        logger.exception(
            "A failed call was not audited (correlation id %s).", call.correlation_id
        )


def _insert(
    record_id: str, call: Call, connection: sa.Connection, outcome: str
) -> None:
    principal, writes = call.principal, dict[str, list[Any]]()
    tenant = principal.tenant if principal else None
    id = principal.claims.get(CONNECTION_ID_CLAIM) if principal else None
    may_have_committed = outcome != "ok" and call.signal.may_have_committed

    if outcome == "ok" or may_have_committed:
        for name, key in call.writes:
            writes.setdefault(name, []).append(key)

    # With several binds, an "ok" may have been committed before one of them failed.
    if outcome != UNFINISHED and (call.audit_id or may_have_committed):
        is_own = audit.c.id == record_id

        # Read first. Deleting a missing row locks its gap on MySQL, and two calls that
        # each then insert into that gap deadlock.
        if connection.scalar(sa.select(audit.c.id).where(is_own)):
            connection.execute(audit.delete().where(is_own))

    call.endpoint.tables.insert(
        connection,
        audit,
        id=record_id,
        expires_at=now() + call.endpoint.settings.audit_days * DAY,
        principal_key=principal and digest(principal.id),
        principal_id=principal and principal.id,
        client_id=principal and principal.client_id,
        tenant_key=tenant and digest(tenant),
        tenant=tenant,
        connection_id=id if isinstance(id, str) and _ID.fullmatch(id) else None,
        tool=call.operation,
        outcome=outcome,
        may_have_committed=may_have_committed or outcome == UNFINISHED,
        correlation_id=call.correlation_id,
        writes=writes,
        approved_by=call.approval.by if call.approval else None,
    )


@dataclass(frozen=True)
class AuditRecord:
    id: str
    time: datetime
    principal_id: str | None
    tenant: str | None
    client_id: str | None
    connection_id: str | None
    tool: str
    outcome: str
    may_have_committed: bool
    correlation_id: str
    writes: dict[str, list[Any]]
    approved_by: str | None


def read_audit(
    tables: Tables,
    principal_id: str | None = None,
    limit: int | None = None,
    *conditions: sa.ColumnElement[bool],
    tenant: str | None = None,
    connection_id: str | None = None,
    before: str | None = None,
    only_known: bool = False,
) -> list[AuditRecord]:
    """Return this app's records that match all that is given, newest first.

    :param before: A matching record's id. Nothing is older than any other id.
    :param only_known: Leave out the records of format 1, which name no app.
    """
    if not all(each is None or _ID.fullmatch(each) for each in (connection_id, before)):
        return []

    columns = audit.c
    where = [tables.may_own(audit), columns.expires_at > now(), *conditions]

    for column, text in (
        (columns.principal_key, principal_id),
        (columns.tenant_key, tenant),
    ):
        if text is not None:
            where.append(column == digest(text))

    if connection_id is not None:
        where.append(columns.connection_id == connection_id)

    if only_known:
        where.append(columns.app_key.is_not(None))

    names = [each.name for each in fields(AuditRecord) if each.name != "time"]
    time = columns.created_at

    with tables.begin(audit) as connection:
        if before is not None:
            last = connection.scalar(
                sa.select(time).where(columns.id == before, *where)
            )

            if last is None:
                return []

            where += [time <= last, (time < last) | (columns.id < before)]

        newest = audit.select().where(*where).order_by(time.desc(), columns.id.desc())
        return [
            AuditRecord(
                time=as_datetime(row.created_at), **{n: getattr(row, n) for n in names}
            )
            for row in connection.execute(newest.limit(limit))
        ]


def has_other_apps(tables: Tables) -> bool:
    """Whether another app has left records."""
    # One at a time, so that each is read from an end of the index.
    ends = [sa.select(end(audit.c.app_key)) for end in (sa.func.min, sa.func.max)]

    with tables.begin(audit) as connection:
        return any(connection.scalar(end) not in (None, tables.app_key) for end in ends)
