"""Putting values on an instance of a model, by way of the model's own code."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from ..errors import logger
from .kinds import base_type
from .visibility import View, invalid


def build(view: View, values: Mapping[str, Any]) -> Any:
    """A new instance. Its constructor runs, with the values that it names."""
    named = list(inspect.signature(view.entity.model.__init__).parameters.values())[1:]
    arguments = {
        each.name: values.get(each.name)
        for each in named
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        and (each.name in values or each.default is each.empty)
    }

    # A constructor that takes any keywords may well look at them.
    if any(each.kind is each.VAR_KEYWORD for each in named):
        if not _has_stock_constructor(view):
            arguments |= values

    with _refusals("data"):
        row = view.entity.model(**arguments)

    put(view, row, {k: v for k, v in values.items() if k not in arguments})
    return row


def put(view: View, row: Any, values: Mapping[str, Any]) -> None:
    names = {field.attribute: name for name, field in view.entity.fields.items()}
    writable = view.writable()

    for attribute, value in values.items():
        name = names.get(attribute)

        with _refusals(f"data.{name}" if name in writable else "data"):
            setattr(row, attribute, value)


def columns_of(view: View, row: Any) -> dict[str, Any]:
    """The row's foreign keys, to tell later which of them a write changed."""
    return {
        attribute: getattr(row, attribute)
        for reference in view.entity.references
        for attribute in reference.attributes
    }


def keep_nulls(view: View, row: Any, values: Mapping[str, Any], creating: bool) -> None:
    """Have ``None`` stored as NULL where the ORM would put a default or JSON's null."""
    mapper = view.entity.mapper

    for attribute, value in values.items():
        # The model's validator would be handed the SQL, and is better left in charge.
        if value is not None or attribute in mapper.validators:
            continue

        if attribute in mapper.column_attrs and getattr(row, attribute) is None:
            column = mapper.column_attrs[attribute].columns[0]
            defaulted = creating and (column.default or column.server_default)

            if defaulted or isinstance(base_type(column.type), sa.JSON):
                setattr(row, attribute, sa.null())


def _has_stock_constructor(view: View) -> bool:
    """Whether it only sets attributes, which :func:`put` does with better errors."""
    original = view.entity.mapper.class_manager.original_init
    return bool(original.__module__.startswith("sqlalchemy."))


@contextmanager
def _refusals(path: str) -> Iterator[None]:
    """Take the errors that ``@validates`` methods raise as the caller's mistake."""
    try:
        yield
    except (ValueError, AssertionError) as e:
        # Their text may hold anything. A 'ToolError' is how to say more.
        logger.info("A model refused %s.", path, exc_info=True)
        raise invalid(path, "The value is not allowed.") from e
