"""The collections and globals of one app, resolved against their models."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from ..context import Context
from ..settings import Settings
from .declarations import Declaration
from .entities import Entity, resolve
from .handles import Collection, Global, Handles
from .relation_discovery import link
from .visibility import Exposure, View


class Registry:
    def __init__(self, declarations: Iterable[Declaration], settings: Settings) -> None:
        #: By kind, then by name.
        self.entities: dict[str, dict[str, Entity]] = {"collections": {}, "globals": {}}
        self._whole: dict[Entity, Exposure] = {}

        for declared in declarations:
            entity = self.entities[declared.kind][declared.name] = resolve(declared)
            self._whole[entity] = Exposure(
                entity,
                entity.fields,
                entity.relations,
                settings.max_page_size,
                settings.max_value_nodes,
            )

        for entity in self._whole:
            link(entity, self.entities["collections"])

    def collections(self, ctx: Context) -> Handles[Collection]:
        known = self.entities["collections"]
        return Handles(known, lambda n: Collection(partial(self._view, known[n], ctx)))

    def globals(self, ctx: Context) -> Handles[Global]:
        known = self.entities["globals"]
        return Handles(known, lambda n: Global(partial(self._view, known[n], ctx)))

    def _view(self, entity: Entity, ctx: Context) -> View:
        return View(self._whole[entity], ctx, lambda other, *_: self._whole[other])
