"""The names and imports that scaffolded code needs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from flask import Flask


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
