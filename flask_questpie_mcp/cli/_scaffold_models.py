"""Find the app's models, and the names and imports that scaffolded code needs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import click
import sqlalchemy as sa
from flask import Flask
from sqlalchemy.orm import Mapper

from ..errors import suggest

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


@dataclass
class Namespace:
    """The names defined in the module that creates the app, and the imports to add."""

    module: str
    names: dict[str, Any]
    imports: list[str]

    @classmethod
    def of(cls, app: Flask) -> Namespace:
        module = app.import_name

        # An import name need not be a module's, so look for the app itself.
        if not _globals(module).keys() & {"create_app", "make_app"}:
            holders = (m for m in [module, *sys.modules] if _holds(m, app))
            module = next(holders, module)

        return cls(module, dict(_globals(module)), [])

    def find(self, matches: Callable[[Any], bool], near: Iterable[str]) -> str | None:
        """Name a matching value, importing it from a package in ``near`` if needed."""
        for name, value in self.names.items():
            if matches(value):
                return name

        packages = {module.partition(".")[0] for module in near}

        for module in [*near, *sys.modules]:
            if module.partition(".")[0] in packages:
                for name, value in _globals(module).items():
                    if matches(value):
                        return self._import(module, name, value)

        return None

    def _import(self, module: str, name: str, value: Any) -> str:
        alias = name

        if name in self.names:
            alias = f"{module.replace('.', '_')}_{name}"

        self.names[alias] = value
        renamed = f" as {alias}" if alias != name else ""
        self.imports.append(f"from {module} import {name}{renamed}")
        return alias


def _globals(module: str) -> dict[str, Any]:
    return getattr(sys.modules.get(module), "__dict__", {})


def _holds(module: str, app: Flask) -> bool:
    return any(value is app for value in list(_globals(module).values()))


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
