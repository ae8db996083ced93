"""The optional keywords that several declarations share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypedDict

from ..context import Context
from ..policy import Rule


class EntityKeywords(TypedDict, total=False):
    fields: Collection[str] | None
    schema: Any
    writable: Collection[str]
    assign: Callable[[Context], Mapping[str, Any]] | None
    field_access: Mapping[str, Mapping[str, Rule]] | None
    relations: Mapping[str, str] | None
    before_write: Callable[[Any, str, Context], object] | None
    after_commit: Callable[[Any, str, Context], object] | None
    description: str | None
