"""Find the app's models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click
import sqlalchemy as sa
from sqlalchemy.orm import Mapper

from ...errors import suggest

NO_MODELS = (
    "Loading the app imported no SQLAlchemy model. If it has any, import them where the"
    " app is created."
)


def find_models(names: Sequence[str]) -> list[type[Any]]:
    """Return the models with these class or table names, or all if none are given."""
    models = sorted(_mapped_classes(), key=lambda m: (m.__module__, m.__name__))

    if names and not models:
        raise click.ClickException(NO_MODELS)

    chosen = [] if names else models

    for name in names:
        matches = [model for model in models if name.lower() in _aliases(model)]

        if not matches:
            known = [model.__name__ for model in models]
            raise click.ClickException(
                f"There is no model {name!r}.{suggest(name, known)} The app has:"
                f" {', '.join(known)}."
            )

        chosen += matches

    return list(dict.fromkeys(chosen))


def table_of(model: type[Any]) -> str | None:
    """Return the name of the model's table, unless it shares its parent's."""
    mapper = sa.inspect(model)
    table = mapper.local_table
    return table.name if isinstance(table, sa.Table) and not mapper.single else None


def _aliases(model: type[Any]) -> set[str]:
    name = model.__name__
    names = (name, f"{model.__module__}.{name}", table_of(model) or name)
    return {each.lower() for each in names}


def _mapped_classes() -> list[type[Any]]:
    """SQLAlchemy has no public list of its registries, so inspect every class."""
    seen: dict[int, type[Any]] = {}
    pending: list[type[Any]] = [object]

    while pending:
        for child in type.__subclasses__(pending.pop()):
            if id(child) not in seen:
                seen[id(child)] = child
                pending.append(child)

    return [
        each
        for each in seen.values()
        if "__mapper__" in vars(each)
        and isinstance(sa.inspect(each, raiseerr=False), Mapper)
    ]
