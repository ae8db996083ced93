"""The collections and globals of one app, resolved against their models."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from ..context import Context
from ..settings import Settings
from .access.visibility import CallerView, Exposure
from .collection_options import Declaration
from .mapping.entities import Entity, StatementCache, resolve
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
