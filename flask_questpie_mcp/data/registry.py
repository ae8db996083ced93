"""The collections and globals of one app, resolved against their models."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial

import sqlalchemy as sa

from ..context import Context
from ..errors import ConfigurationError
from ..settings import Settings
from .access.visibility import CallerView, Exposure
from .collection_options import Declaration
from .columns.value_kinds import AWARE_UTC_DATETIME, LOCAL_DATETIME
from .db.timestamps import database_time, default_offsets
from .mapping.entities import Entity, StatementCache, resolve
from .mapping.fields import Field
from .mapping.relation_discovery import link
from .python_api import Collection, Global, Handles


class Registry:
    def __init__(self, declarations: Iterable[Declaration], settings: Settings) -> None:
        #: By kind, then by name.
        self.entities: dict[str, dict[str, Entity]] = {"collections": {}, "globals": {}}
        self._whole: dict[Entity, Exposure] = {}
        self._max_write_rows = settings.max_write_rows
        statements = StatementCache()

        for declared in declarations:
            entity = replace(resolve(declared), statements=statements)
            self.entities[declared.kind][declared.name] = entity
            self._whole[entity] = Exposure(
                entity,
                entity.fields,
                entity.relations,
                settings.max_page_size,
                settings.max_value_nodes,
            )

        link(self._whole, self.entities["collections"])

    def all_entities(self) -> list[Entity]:
        """Return the collections, then the globals."""
        return [entity for kind in self.entities.values() for entity in kind.values()]

    def check_clocks(
        self, zone: dt.tzinfo | None, engines: Iterable[sa.Engine]
    ) -> Iterator[str]:
        """Yield a warning for each column whose default is not on its supposed clock.

        :param zone: ``MCP_TIMEZONE``. If that is not set, such a column is an error.
        """
        clocks = {each.dialect: cache(partial(database_time, each)) for each in engines}

        for entity in self.all_entities():
            if (dialect := entity.declared.dialect) in clocks:
                for field in filter(_has_supposed_clock, entity.fields.values()):
                    where = f"The field {field.name!r} of {entity.declared}"
                    found = default_offsets(field.column, dialect.name, clocks[dialect])
                    yield from _clock_problems(where, field.kind.in_utc, zone, {*found})

    def collections(self, ctx: Context) -> Handles[Collection]:
        known = self.entities["collections"]
        limit = self._max_write_rows
        return Handles(
            known, lambda n: Collection(partial(self._view, known[n], ctx), limit)
        )

    def globals(self, ctx: Context) -> Handles[Global]:
        known = self.entities["globals"]
        return Handles(known, lambda n: Global(partial(self._view, known[n], ctx)))

    def _view(self, entity: Entity, ctx: Context) -> CallerView:
        return CallerView(
            self._whole[entity], ctx, lambda other, *_: self._whole[other]
        )


def _has_supposed_clock(field: Field) -> bool:
    """Whether it stores naive times, and neither its type nor its info says whose."""
    return (
        field.kind in (LOCAL_DATETIME, AWARE_UTC_DATETIME)
        and field.column is not None
        and "mcp_utc" not in field.column.info
        and not isinstance(field.column.type, sa.TypeDecorator)
    )


def _clock_problems(
    where: str, in_utc: bool, zone: dt.tzinfo | None, offsets: set[dt.timedelta]
) -> Iterator[str]:
    supposed = dt.timezone.utc if in_utc or zone is None else zone

    for offset in offsets - {dt.datetime.now(supposed).utcoffset()}:
        problem = f"{where} has a default in {dt.timezone(offset)}, not in {supposed}."

        if zone is None:
            raise ConfigurationError(
                f"{problem} Set MCP_TIMEZONE to the zone of the app's naive times, such"
                " as 'Europe/Rome'."
            )

        info = {"mcp_utc": not offset}
        yield f"{problem} Correct MCP_TIMEZONE, or give the column info={info}."
