"""Finds out whether a view committed a write, or keeps it from committing one."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, Engine, event

_WRITE = re.compile(
    r"(\s|--.*\n|/\*(?s:.*?)\*/)*"
    r"(WITH\b(?s:.*)\)\s*|WITH\b(?s:.*)\(\s*)?"
    r"(INSERT|UPDATE|DELETE|REPLACE(?!\s*\()|MERGE|CALL|CREATE|DROP|ALTER|TRUNCATE)\b",
    re.I,
)

_current: ContextVar[WriteWatch | None] = ContextVar("write_watch", default=None)


@dataclass
class WriteWatch:
    #: Whether commits are turned into rollbacks.
    discard: bool = False
    #: While this is false, as in the app's hooks, nothing is counted or discarded.
    active: bool = False
    stored: bool = False
    #: Whether each connection has written: in its transaction, then in each savepoint.
    levels: dict[Connection, list[bool]] = field(default_factory=dict)


@contextmanager
def watching(watch: WriteWatch) -> Iterator[None]:
    token = _current.set(watch)

    try:
        yield
    finally:
        watch.active = False
        _current.reset(token)


def discards_commits() -> bool:
    return (watch := _active_watch()) is not None and watch.discard


def listen() -> None:
    event.listen(Engine, "after_cursor_execute", _after_statement)
    event.listen(Engine, "savepoint", _begin_savepoint)
    event.listen(Engine, "release_savepoint", _release_savepoint)
    event.listen(Engine, "rollback_savepoint", _roll_back_savepoint)

    for suffix in ("", "_twophase"):
        event.listen(Engine, f"commit{suffix}", _commit)
        event.listen(Engine, f"rollback{suffix}", _roll_back)


def _active_watch() -> WriteWatch | None:
    watch = _current.get()
    return watch if watch is not None and watch.active else None


def _levels(connection: Connection) -> list[bool]:
    watch = _active_watch()
    return [False] if watch is None else watch.levels.setdefault(connection, [False])


def _after_statement(
    connection: Connection, cursor: Any, sql: str, *args: object
) -> None:
    # With RETURNING, SQLite counts the rows only as they are fetched.
    if (
        _active_watch()
        and _WRITE.match(sql)
        and (cursor.rowcount or cursor.description)
    ):
        _levels(connection)[-1] = True


def _begin_savepoint(connection: Connection, *args: object) -> None:
    _levels(connection).append(False)


def _release_savepoint(connection: Connection, *args: object) -> None:
    levels = _levels(connection)
    levels[-2:] = [any(levels[-2:])]


def _roll_back_savepoint(connection: Connection, *args: object) -> None:
    levels = _levels(connection)
    levels[:] = levels[:-1] or [False]


def _commit(connection: Connection, *args: object) -> None:
    if (watch := _active_watch()) is not None:
        watch.stored |= any(watch.levels.pop(connection, ())) and not watch.discard


def _roll_back(connection: Connection, *args: object) -> None:
    if (watch := _active_watch()) is not None:
        watch.levels.pop(connection, None)
