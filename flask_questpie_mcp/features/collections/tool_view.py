"""What a generated tool's definition is built from."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ...data.mapping.entities import Entity
from ...data.mapping.fields import Field
from .released import ReleasedEntity


@dataclass(frozen=True)
class ToolView:
    """The fields, relations and operations to show: all, or one caller's."""

    released: ReleasedEntity
    readable: Mapping[str, Field]
    writable: Mapping[str, Field]
    relations: Collection[str]
    verbs: Collection[str]
    #: The collection that each relation leads to, for those that a path may follow.
    paths: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: What each foreign key points to.
    references: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def entity(self) -> Entity:
        return self.released.exposure.entity
